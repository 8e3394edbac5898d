"""Faults planted in transformers' generators, by code that shares nothing with numdrift's replay."""

import json
import random
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

SOURCE = " ".join(path.read_text("utf-8") for path in Path(__file__).parents[1].glob("numdrift/**/*.py"))


class Planted(NamedTuple):
    model: Any
    what: str
    causes: tuple[str, ...]  # any of these ids is right; none for a fault outside the catalogue
    named: str = ""  # the finding must hold this word too


def load(folder: Path | str, dtype: str) -> Any:
    loader = transformers.AutoModelForCausalLM
    return loader.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    ).eval()


@torch.no_grad()
def logprobs(model: Any, sequences: list[list[int]]) -> list[list[float]]:
    rows = [torch.tensor([ids]) for ids in sequences]
    return [
        model(ids).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist() for ids in rows
    ]


def _places(config: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    nested = [place for value in config.values() if isinstance(value, dict) for place in _places(value)]
    return [(config, name) for name, value in config.items() if isinstance(value, (bool, int, float))] + nested


def config_field(folder: Path, dtype: str, draw: random.Random) -> Planted | None:
    """Any number or switch of config.json that changes the output, and that numdrift's source does not name."""
    probe, copy = [list(range(5, 65))], folder.with_name("planted")
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    healthy = torch.tensor(logprobs(load(folder, "float32"), probe))
    text = (folder / "config.json").read_text()
    for number in draw.sample(range(total := len(_places(json.loads(text)))), total):
        config = json.loads(text)
        owner, name = _places(config)[number]
        if re.search(rf"\b{name}\b", SOURCE):
            continue
        own, factor = owner[name], draw.choice([1, -1]) * draw.uniform(0.3, 3 if "eps" not in name else 8)
        if isinstance(own, bool):
            owner[name] = not own
        else:
            owner[name] = max(1, round(own * 2**factor)) if isinstance(own, int) else float(f"{own * 2**factor:.3g}")
        (copy / "config.json").write_text(json.dumps(config))
        try:
            _, report = transformers.AutoModelForCausalLM.from_pretrained(copy, output_loading_info=True)
            if (
                report["missing_keys"]
                or (torch.tensor(logprobs(load(copy, "float32"), probe)) - healthy).abs().max() < 1e-4
            ):
                continue
        except Exception:
            continue
        return Planted(load(copy, dtype), f"{name} {own} to {owner[name]}", ("config",), name)
    return None


def _layers(model: Any) -> list[Any]:
    return list(getattr(model.base_model, "layers", None) or model.base_model.h)


def skipped_norm(folder: Path, dtype: str, draw: random.Random) -> Planted | None:
    model = load(folder, dtype)
    names = [name for name, module in _layers(model)[-1].named_modules() if "Norm" in type(module).__name__]
    name = draw.choice(names)
    for layer in _layers(model):
        layer.set_submodule(name, torch.nn.Identity())
    return Planted(model, f"no {name}", ("missing-module",), name)


def unloaded_vector(folder: Path, dtype: str, draw: random.Random) -> Planted | None:
    model = load(folder, dtype)
    name, tensor = draw.choice([(n, p) for n, p in model.base_model.named_parameters() if p.ndim == 1])
    value = int(name.endswith("weight") and "gemma" not in model.config.model_type)  # Gemma's norms start at 0
    tensor.data.fill_(value)
    return Planted(model, f"{name} stays {value}", ("weights",), name)


def logit_scale(folder: Path, dtype: str, draw: random.Random) -> Planted | None:
    model, temperature = load(folder, dtype), round(draw.uniform(0.5, 0.9), 2)
    model.register_forward_hook(lambda _, __, output: output.__setitem__("logits", output.logits / temperature))
    return Planted(model, f"logits over {temperature}", ("logit-scale", "logprob-mode"))


def doubled_mlp(folder: Path, dtype: str, draw: random.Random) -> Planted | None:
    model = load(folder, dtype)
    for layer in _layers(model):
        layer.mlp.register_forward_hook(lambda _, __, output: output + output)
    return Planted(model, "the MLP is added twice", ("missing-module", "weights"), "mlp")


def int8_weights(folder: Path, dtype: str, draw: random.Random) -> Planted | None:
    model = load(folder, dtype)
    matrices = [m.weight for layer in _layers(model) for m in layer.modules() if isinstance(m, torch.nn.Linear)]
    for weight in matrices:
        step = weight.float().abs().amax(1, keepdim=True) / 127
        weight.data = ((weight.float() / step).round() * step).to(weight.dtype)
    has_others = len(matrices) < sum(p.ndim == 2 for layer in _layers(model) for p in layer.parameters())
    return None if has_others else Planted(model, "int8 weights", ("quantization",))


def fp8_cache(folder: Path, dtype: str, draw: random.Random) -> Planted | None:
    model, narrow = load(folder, dtype), draw.choice([torch.float8_e4m3fn, torch.float8_e5m2])

    class Cache(transformers.DynamicCache):
        def update(self, keys: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
            return super().update(keys.to(narrow).to(keys), values.to(narrow).to(values), *args, **kwargs)

    model.register_forward_pre_hook(
        lambda _, given, named: (given, named | {"past_key_values": Cache()}), with_kwargs=True
    )
    return Planted(model, f"a cache in {narrow}", ("kv-cache",))


def other_rotary_layout(folder: Path, dtype: str, draw: random.Random) -> Planted | None:
    """As when a converter forgets to permute the rows of the query and key weights."""
    model = load(folder, dtype)
    attention = [getattr(layer, "self_attn", None) for layer in _layers(model)]
    if not hasattr(attention[0], "k_proj") or hasattr(attention[0], "k_norm"):
        return None
    for own in attention:
        for tensor in (*own.q_proj.parameters(), *own.k_proj.parameters()):
            tensor.data = tensor.unflatten(0, (-1, own.head_dim // 2, 2)).transpose(1, 2).reshape(tensor.shape)
    return Planted(model, "interleaved rotary pairs", ("position-ids",))


def lost_context(folder: Path, dtype: str, draw: random.Random) -> Planted | None:
    model, size = load(folder, dtype), draw.choice([16, 24, 32])
    if getattr(model.config, "sliding_window", None):
        return None
    whole = model.base_model.forward

    def by_chunks(input_ids: Any = None, **_: Any) -> Any:
        positions = torch.arange(input_ids.shape[1])[None]
        parts = [whole(ids, position_ids=at) for ids, at in zip(input_ids.split(size, 1), positions.split(size, 1))]
        parts[0].last_hidden_state = torch.cat([part.last_hidden_state for part in parts], 1)
        return parts[0]

    model.base_model.forward = by_chunks
    return Planted(model, f"chunks of {size} lose their context", ("kv-cache",))


def shifted_logits(folder: Path, dtype: str, draw: random.Random) -> Planted | None:
    model, shift = load(folder, dtype), draw.choice([-1, 1])
    model.register_forward_hook(lambda _, __, output: output.__setitem__("logits", output.logits.roll(shift, 1)))
    return Planted(model, f"logits rolled by {shift}", ("alignment",))


def scaled_experts(folder: Path, dtype: str, draw: random.Random) -> Planted | None:
    model, factor = load(folder, dtype), round(draw.choice([draw.uniform(0.3, 0.7), draw.uniform(1.4, 2.5)]), 2)
    experts = [module for name, module in model.named_modules() if name.endswith(".experts")]
    for module in experts:
        module.down_proj.data *= factor
    return Planted(model, f"experts times {factor}", ("routing",), "experts") if experts else None


def noisy_matrix(folder: Path, dtype: str, draw: random.Random) -> Planted | None:
    model = load(folder, dtype)
    name, tensor = draw.choice([(n, p) for n, p in _layers(model)[0].named_parameters() if p.ndim == 2])
    tensor.data += draw.uniform(0.1, 0.6) * tensor.std() * torch.randn_like(tensor)
    return Planted(model, f"noise on {name}", ())


def lost_rows(folder: Path, dtype: str, draw: random.Random) -> Planted | None:
    model = load(folder, dtype)
    name, tensor = draw.choice([(n, p) for n, p in _layers(model)[-1].named_parameters() if p.ndim == 2])
    tensor.data[: len(tensor) // 3] = 0
    return Planted(model, f"a third of {name} is lost", ())


def one_layer_scaled(folder: Path, dtype: str, draw: random.Random) -> Planted | None:
    """Close to the catalogue's faults of every layer, and so the likeliest to be taken for one."""
    model, factor = load(folder, dtype), round(draw.uniform(1.2, 2), 2)
    draw.choice(_layers(model)).mlp.register_forward_hook(lambda _, __, output: output * factor)
    return Planted(model, f"one layer's MLP times {factor}", ())


def healthy(folder: Path, dtype: str, draw: random.Random) -> Planted | None:
    return Planted(load(folder, dtype), "healthy", ())


Plant = Callable[[Path, str, random.Random], Planted | None]
OTHER_FAULTS: tuple[Plant, ...] = (
    skipped_norm,
    unloaded_vector,
    logit_scale,
    doubled_mlp,
    int8_weights,
    fp8_cache,
    other_rotary_layout,
    lost_context,
    shifted_logits,
    scaled_experts,
)
OUTSIDE: tuple[Plant, ...] = (noisy_matrix, lost_rows, one_layer_scaled)
