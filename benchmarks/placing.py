"""What placing a fault costs beside the comparison, and the memory of a trace: python benchmarks/placing.py [SHAPE]

The engine loads a copy of the checkpoint in which one matrix has its rows shifted. It is vLLM on SmolLM2-135M, or
transformers on a shape of random_models.py.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path
from unittest import mock

import safetensors.torch
from huggingface_hub import snapshot_download
from known_bugs import SENTENCES
from measuring import measured
from random_models import SHAPES, save_random

import numdrift as nd
from numdrift.causes.explanation import Explanation
from numdrift.compare.logprobs import searching

SHIFTED = "model.layers.7.mlp.up_proj.weight"
TRACE = """
import sys, numdrift as nd, numdrift.experiments as experiments
lab, given = nd.Lab(sys.argv[1]), (sys.argv[2], sys.argv[3:])
"""


def with_a_fault(model: Path, copy: Path) -> Path:
    shutil.copytree(model, copy, copy_function=lambda old, new: Path(new).symlink_to(old))
    for file in copy.glob("*.safetensors"):
        if SHIFTED in safetensors.safe_open(file, "pt").keys():  # noqa: SIM118
            tensors = safetensors.torch.load_file(file)
            file.unlink()
            safetensors.torch.save_file(tensors | {SHIFTED: tensors[SHIFTED].roll(1, 0)}, file, {"format": "pt"})
    return copy


def timed(model: Path, engine: str) -> None:
    lab, start = nd.Lab(model), time.monotonic()
    compared = lab.compare(lab.capture(engine, SENTENCES, generation={"samples": 16}))
    verdict, middle = compared.verdict, time.monotonic()
    with mock.patch.object(searching, "explain_logprobs", return_value=Explanation("bfloat16", 0)):  # no search
        look = searching.find_causes(compared, lab.bench).look
    comparing, placing = middle - start, time.monotonic() - middle
    print(f"{verdict} in {comparing:.0f} s, and {look.placement and look.placement.stage} in {placing:.0f} s more")
    print(f"  placing takes {placing / comparing:.2f} times the comparison; the target is 1.5")
    lab.close()


def memory(model: Path, engine: str) -> None:
    alone, traced = (
        measured("-c", TRACE + call, model, engine, *SENTENCES).unmapped / 1e3
        for call in ("lab.capture(*given, generation={'samples': 16})", "experiments.trace_layers(lab, *given).finding")
    )
    print(f"a trace of 3 texts: {traced:.1f} GB, of which {alone:.1f} are the engine's; the target is 4 beside it")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", nargs="?", choices=list(SHAPES))
    shape = parser.parse_args().shape
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict("os.environ", NUMDRIFT_CACHE=f"{scratch}/cache"):
        if shape:
            model = save_random(shape, Path(scratch, "model"))
        else:
            model = Path(
                snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])
            )
        engine = f"{'hf' if shape else 'vllm'}:dtype=bfloat16,model={with_a_fault(model, Path(scratch, 'faulty'))}"
        timed(model, engine)
        memory(model, engine)


if __name__ == "__main__":
    main()
