"""Speed targets, each as a ratio within one run: python benchmarks/speed.py [NAME ...]"""

from __future__ import annotations

import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from measuring import measured

from numdrift import Lab, read_texts
from numdrift.protocol.inputs import as_inputs

MODEL = "intfloat/e5-small-v2"
ROOT = Path(__file__).parents[1]
TEXTS = ROOT / "data" / "texts.jsonl"
FIRST_RELEASE = "a7aa8a9"
SMALL_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RUN = ("-m", "numdrift", "run")
ENCODE = """
import json, sys, numpy
from sentence_transformers import SentenceTransformer
texts = [json.loads(line)["text"] for line in open(sys.argv[2], encoding="utf-8")]
numpy.save(sys.argv[3], SentenceTransformer(sys.argv[1]).encode(texts, prompt=sys.argv[4] or None))
"""
COMPARE = """
import sys, numpy, numdrift
lab = numdrift.Lab(sys.argv[1])
numdrift.assert_rounding(lab.compare(lab.capture(numpy.load(sys.argv[3]), numdrift.read_texts(sys.argv[2]))))
"""


def seconds(action: Callable[[], object]) -> float:
    start = time.monotonic()
    action()
    return time.monotonic() - start


def triage(folder: Path) -> None:
    """The whole command with an empty reference cache, against a script that encodes the texts once. Target: 1.5."""

    def timed(*command: object) -> float:
        return measured(*command, NUMDRIFT_CACHE=tempfile.mkdtemp(dir=folder)).seconds

    for name, prefix in {"healthy": "", "with a prefix fault": "passage: "}.items():
        script = ("-c", ENCODE, MODEL, TEXTS, folder / "vectors.npy", prefix)
        engine = f"file:path={folder / 'vectors.npy'},dtype=float32"
        command = (*RUN, "triage", "--model", MODEL, "--engine", engine, "--out", folder / "report")
        pairs = [(timed(*script), timed(*command)) for _ in range(3)]
        bare, ours = (statistics.median(side) for side in zip(*pairs))
        print(f"triage, {name}: {ours:.1f} s against {bare:.1f} s, ratio {ours / bare:.2f}")


def compare(folder: Path) -> None:
    """A whole script that judges an array, with the reference cached, against importing torch. Target: 1."""
    script = ("-c", COMPARE, MODEL, TEXTS, folder / "vectors.npy")
    measured("-c", ENCODE, *script[2:], "")
    measured(*script, NUMDRIFT_CACHE=folder)
    pairs = [(measured(*script, NUMDRIFT_CACHE=folder).seconds, measured("-c", "import torch").seconds) for _ in "abc"]
    ours, bare = (statistics.median(side) for side in zip(*pairs))
    print(f"compare: {ours:.2f} s against {bare:.2f} s, ratio {ours / bare:.2f}")


def trace(folder: Path) -> None:
    """A traced pass of real vLLM against an untraced one, three long texts kept, replay aside. Target: 2."""
    lab, texts = Lab(MODEL, truncate=True, folder=folder), as_inputs(read_texts(TEXTS))
    engine = lab.bench.local_engine(lab.engine("vllm:dtype=float32"))
    keep = lab.reference.lengths(texts).argsort()[-3:].tolist()
    engine.embed(texts)

    def traced() -> None:
        engine.call("trace", texts=texts, keep=keep, folder=tempfile.mkdtemp(dir=folder))

    pairs = [(seconds(traced), seconds(lambda: engine.embed(texts))) for _ in range(3)]
    ours, bare = (statistics.median(side) for side in zip(*pairs))
    print(f"trace: {ours:.2f} s against {bare:.2f} s, ratio {ours / bare:.2f}")


def parity(folder: Path) -> None:
    """The default notebook against a bare script for the same vectors. Target: 1, without the script's floors."""
    bare = measured(Path(__file__).with_name("bare_parity.py"), MODEL, TEXTS)
    without_floors = bare.seconds - float(re.findall(r"floors: (\S+)", bare.output)[0])
    print(f"parity, bare script: {bare.seconds:.0f} s, or {without_floors:.0f} s without the floors")
    for name in ("first run", "second run"):
        ours = measured(*RUN, "embedding_parity", "--out", folder / name, NUMDRIFT_CACHE=folder).seconds
        print(f"parity, {name}: {ours:.0f} s, ratio {ours / bare.seconds:.2f} ({ours / without_floors:.2f})")


def scale(folder: Path) -> None:
    """1,000 against 10,000 texts. Targets: 11 times the time, and little more memory than the vectors."""
    words, generator, runs = re.findall(r"[a-z]+", TEXTS.read_text("utf-8")), random.Random(0), []
    for count in (1000, 10_000):
        file = folder / f"{count}.json"
        file.write_text(
            json.dumps([" ".join(generator.choices(words, k=generator.randint(3, 20))) for _ in range(count)])
        )
        options = ["--model", SMALL_MODEL, "--texts", file, "--engine", "vllm:dtype=float32", "--check"]
        options += ["--out", folder / str(count)]
        runs.append(measured(*RUN, "embedding_parity", *options, NUMDRIFT_CACHE=folder / f"cache-{count}"))
        print(f"scale, {count:,} texts: {runs[-1].seconds:.0f} s, {runs[-1].megabytes:.0f} MB in all processes")
    vectors = 9000 * 384 * (4 + 8) / 1e6
    print(
        f"scale: {runs[1].seconds / runs[0].seconds:.1f} times the time; {runs[1].megabytes - runs[0].megabytes:.0f} MB"
        f" more, for {vectors:.0f} MB more of vectors and truth"
    )
    for name in ("ipykernel_launcher", "huggingface.reference", "vllm.engine"):
        print(f"scale, {name}: {runs[0].by_process[name]:.0f} MB, then {runs[1].by_process[name]:.0f} MB")


def whole(folder: Path) -> None:
    """Every notebook with its defaults and an empty cache, against the first release's. Target: 0.6."""
    subprocess.run(["git", "clone", "-q", ROOT, folder / "first"], check=True)
    subprocess.run(["git", "-C", folder / "first", "checkout", "-q", FIRST_RELEASE], check=True)
    times = []
    for name, tree in {"today": ROOT, FIRST_RELEASE: folder / "first"}.items():
        cache = folder / f"cache-{name}"
        times.append(measured(*RUN, "--out", folder / name, cwd=tree, PYTHONPATH=tree, NUMDRIFT_CACHE=cache).seconds)
        print(f"whole, {name}: {times[-1]:.0f} s", flush=True)
    print(f"whole: ratio {times[0] / times[1]:.2f}")


def start(_: Path) -> None:
    for arguments in (["--help"], ["run", "-p", "sed", "1"]):
        print(f"{' '.join(arguments)}: {measured('-m', 'numdrift', *arguments, check=False).seconds:.1f} s")
    print(f"importing torch: {measured('-c', 'import torch').seconds:.1f} s")


if __name__ == "__main__":
    benchmarks = {benchmark.__name__: benchmark for benchmark in (triage, compare, trace, parity, scale, start, whole)}
    for name in sys.argv[1:] or benchmarks:
        with tempfile.TemporaryDirectory() as scratch:
            benchmarks[name](Path(scratch))
