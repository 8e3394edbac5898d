"""Speed targets, each as a ratio within one run: python benchmarks/speed.py [triage] [trace]"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from numdrift.studies.layer_trace import LayerTrace, LayerTraceParameters

MODEL = "intfloat/e5-small-v2"
TEXTS = Path(__file__).parents[1] / "data" / "texts.jsonl"
ENCODE = """
import json, sys, numpy
from sentence_transformers import SentenceTransformer
texts = [json.loads(line)["text"] for line in open(sys.argv[2], encoding="utf-8")]
numpy.save(sys.argv[3], SentenceTransformer(sys.argv[1]).encode(texts, prompt=sys.argv[4] or None))
"""


def seconds(action: Callable[[], object]) -> float:
    start = time.monotonic()
    action()
    return time.monotonic() - start


def triage(folder: Path) -> None:
    """The whole command with an empty reference cache, against a script that encodes the texts once. Target: 5."""

    def timed(*command: object) -> float:
        env = {**os.environ, "NUMDRIFT_CACHE": tempfile.mkdtemp(dir=folder)}
        arguments = [sys.executable, *map(str, command)]
        return seconds(lambda: subprocess.run(arguments, env=env, check=True, capture_output=True))

    for name, prefix in {"healthy": "", "with a prefix fault": "passage: "}.items():
        bare = timed("-c", ENCODE, MODEL, TEXTS, folder / "vectors.npy", prefix)
        engine = f"file:path={folder / 'vectors.npy'},dtype=float32"
        ours = timed(
            "-m", "numdrift", "run", "triage", "--model", MODEL, "--engine", engine, "--out", folder / "report"
        )
        print(f"triage, {name}: {ours:.1f} s against {bare:.1f} s, ratio {ours / bare:.2f}")


def trace(folder: Path) -> None:
    """A traced pass of real vLLM against an untraced one, three long texts kept, replay aside. Target: 2."""
    study = LayerTrace(LayerTraceParameters.checked({"model": MODEL, "engines": "vllm:dtype=float32", "out": folder}))
    engine, texts = study.lab.local_engine(study.specs[0]), study.texts
    keep = study.lab.reference.lengths(texts).argsort()[-3:].tolist()
    engine.embed(texts)

    def traced() -> None:
        engine.call(
            "trace", family=study.family, texts=texts, keep=keep, folder=tempfile.mkdtemp(dir=folder), plant=None
        )

    pairs = [(seconds(traced), seconds(lambda: engine.embed(texts))) for _ in range(3)]
    ours, bare = (statistics.median(side) for side in zip(*pairs))
    print(f"trace: {ours:.2f} s against {bare:.2f} s, ratio {ours / bare:.2f}")


if __name__ == "__main__":
    for benchmark in sys.argv[1:] or ["triage", "trace"]:
        with tempfile.TemporaryDirectory() as scratch:
            {"triage": triage, "trace": trace}[benchmark](Path(scratch))
