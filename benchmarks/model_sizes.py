"""Time and memory to name a generator's fault, by model size: python benchmarks/model_sizes.py [SIZE ...]

The weights are random, in the shapes of published models. The fault is a wrong rotary base inside real vLLM.
The models have few positions, so that only the eight bundled prompts run, and no long ones are added.
"""

import sys
import tempfile
from pathlib import Path

from generator_speed import HIDDEN_FAULT, MODEL
from measuring import measured

import numdrift as nd

# Hidden size, MLP size, layers, heads, key-value heads and vocabulary, as in SmolLM2 and Qwen2.5
SHAPES = {"135M": (576, 1536, 30, 9, 3, 49152), "0.5B": (896, 4864, 24, 14, 2, 151936)}
SHAPES["1.5B"] = (1536, 8960, 28, 12, 2, 151936)
MAKE = """
import sys, transformers
folder, tokenizer, *shape = sys.argv[1:]
names = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size".split()
sizes = dict(zip(names, map(int, shape)))
transformers.set_seed(0)
config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True, max_position_embeddings=64)
model = transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16")
model.save_pretrained(folder)
transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
print("parameters:", model.num_parameters())
"""


def measure(size: str, folder: Path) -> None:
    parameters = int(measured("-c", MAKE, folder / "model", MODEL, *SHAPES[size]).output.rpartition("parameters:")[2])
    (folder / "sitecustomize.py").write_text(HIDDEN_FAULT)
    options = ["--model", folder / "model", "--engine", f"vllm:dtype=float32,env.PYTHONPATH={folder}"]
    options += ["-p", "new_tokens", 4, "-p", "samples", 16, "--out", folder / "report"]
    run = measured("-m", "numdrift", "run", "logprob_parity", *options, NUMDRIFT_CACHE=folder)
    finding = nd.load_result(folder / "report" / "logprob_parity.json").findings[0]
    reference, engine = (run.by_process[name] / 1e3 for name in ("huggingface.reference", "vllm.engine"))
    print(f"{parameters / 1e9:.2f}B: {run.seconds:.0f} s; {reference:.1f} GB for the reference, {engine:.1f} for vLLM")
    print(finding, flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or SHAPES:
        with tempfile.TemporaryDirectory() as scratch:
            measure(name, Path(scratch))
