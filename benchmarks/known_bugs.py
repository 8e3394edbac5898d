"""Engines with a known bug put back. Patched copies are imported in place of the installed files."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
import transformers
from known_bug_cases import BUGS, TEXT_TOKENS, Bug
from tiny_checkpoints import COMMON, tokenizer, with_config

__all__ = ["BUGS", "Bug", "Prepared", "prepare"]

SENTENCES = [
    "The ferry left the harbour an hour late, because fog hid the channel markers.",
    "Knead the dough for ten minutes, then let it rise under a damp cloth overnight.",
    "def median(values): return sorted(values)[len(values) // 2]  # odd lengths only",
    "In 1887 the town had 4,312 inhabitants, two mills, and a single paved street.",
    "Why does ice float on water, when most solids sink in their own liquid form?",
    "Dear Ms. Okafor, thank you for your letter of 3 May about the leaking roof.",
    "Der Zug nach Hamburg kommt heute etwa zwanzig Minuten nach der Zeit auf Gleis 7.",
    "SELECT name, COUNT(*) FROM orders GROUP BY name HAVING COUNT(*) > 5 ORDER BY 2;",
]
SPECS = {"vllm": "vllm:dtype=float32,enforce_eager=true,enable_prefix_caching=false", "hf": "hf:dtype=float32"}
INTERNLM2_NAMES = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}
SITECUSTOMIZE = """\
import importlib.util
import sys
from pathlib import Path


class PatchedFiles:
    @staticmethod
    def find_spec(name, path=None, target=None):
        file = Path(__file__).parent / "source" / (name.replace(".", "/") + ".py")
        return importlib.util.spec_from_file_location(name, file) if file.is_file() else None


sys.meta_path.insert(0, PatchedFiles)
"""


@dataclass(frozen=True)
class Prepared:
    model: str
    engine: str
    healthy: str
    texts: list[str]
    lines: list[str]


def file_of(module: str) -> Path:
    return Path(module.replace(".", "/") + ".py")


def line_of(fragment: str, source: str) -> int:
    if source.count(fragment) != 1:
        raise ValueError(f"{fragment!r} occurs {source.count(fragment)} times. The patches are for vLLM 0.32.")
    return source[: source.index(fragment)].count("\n") + 1


def patched_source(bug: Bug, module: str) -> str:
    """With the installed file's line numbers."""
    package = importlib.util.find_spec(module.partition(".")[0])
    assert package and package.origin
    source = (Path(package.origin).parents[1] / file_of(module)).read_text()
    for (target, old), new in bug.patches.items():
        if target == module:
            assert line_of(old, source) and old.count("\n") == new.count("\n")
            source = source.replace(old, new)
    return source


def save_patches(bug: Bug, folder: Path) -> None:
    for module in {module for module, _ in bug.patches}:
        file = folder / "source" / file_of(module)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(patched_source(bug, module))
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)


def save_model(bug: Bug, folder: Path) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(bug.family, **COMMON | bug.settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms and biases start all alike
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)


def save_as_internlm2(llama: Path, folder: Path) -> str:
    """InternLM2 is Llama under other names, with one matrix in which each key and value follow their queries."""
    config = transformers.AutoConfig.from_pretrained(llama)
    tensors = safetensors.torch.load_file(llama / "model.safetensors")
    for layer in (f"model.layers.{number}" for number in range(config.num_hidden_layers)):
        parts = [tensors.pop(f"{layer}.self_attn.{part}_proj.weight") for part in "qkv"]
        groups = [part.unflatten(0, (config.num_key_value_heads, -1)) for part in parts]
        tensors[f"{layer}.attention.wqkv.weight"] = torch.cat(groups, 1).flatten(0, 1)
    for old, new in INTERNLM2_NAMES.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    with_config(llama, folder, architectures=["InternLM2ForCausalLM"])
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def prepare(bug: Bug, folder: Path) -> Prepared:
    if not bug.recreated:
        raise ValueError(f"{bug.number} has no recreation")
    folder = Path(folder).resolve() / str(bug.number)
    save_model(bug, folder / "model")
    save_patches(bug, folder / "patched")
    healthy = SPECS[bug.kind] + bug.options
    if bug.as_internlm2:
        healthy += f",model={save_as_internlm2(folder / 'model', folder / 'converted')}"
    return Prepared(
        model=str(folder / "model"),
        engine=f"{healthy},env.PYTHONPATH={folder / 'patched'}",
        healthy=healthy,
        texts=[sentence[:TEXT_TOKENS] for sentence in SENTENCES],  # a token for each byte
        lines=[f"{file_of(module).name}:{line_of(text, patched_source(bug, module))}" for module, text in bug.places],
    )
