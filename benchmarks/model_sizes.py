"""Time and memory to name a generator's fault, by model size: python benchmarks/model_sizes.py [SIZE ...]

The weights are random, in the shapes of published models. The fault is a wrong rotary base inside real vLLM.
The models have few positions, so that only the eight bundled prompts run, and no long ones are added.
"""

import sys
import tempfile
from pathlib import Path

from generator_speed import HIDDEN_FAULT
from measuring import measured
from random_models import save_random

import numdrift as nd


def measure(size: str, folder: Path) -> None:
    save_random(size, folder / "model", positions=256)
    (folder / "sitecustomize.py").write_text(HIDDEN_FAULT)
    options = ["--model", folder / "model", "--engine", f"vllm:dtype=float32,env.PYTHONPATH={folder}"]
    options += ["-p", "new_tokens", 4, "-p", "samples", 16, "--out", folder / "report"]
    run = measured("-m", "numdrift", "run", "logprob_parity", *options, NUMDRIFT_CACHE=folder)
    finding = nd.load_result(folder / "report" / "logprob_parity.json").findings[0]
    reference, engine = (run.by_process[name] / 1e3 for name in ("huggingface.reference", "vllm.engine"))
    print(f"{size}: {run.seconds:.0f} s; {reference:.1f} GB for the reference, {engine:.1f} for vLLM")
    print(finding, flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("135M", "0.5B", "1.9B"):
        with tempfile.TemporaryDirectory() as scratch:
            measure(name, Path(scratch))
