"""Time and memory by size and length: python benchmarks/large_models.py [PART ...] [--through lab] [--scratch FOLDER]

The parts are `speed`, `search` and `long`, each a ratio within this run, and the name of any shape in random_models.py,
perhaps with `-fp8` behind it. The weights and the tokens are random, and stock transformers gives the logprobs. Every
run has an empty cache, and one model is on disk at a time: 16 GB for an 8B.
"""

import argparse
import gc
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from measuring import Usage, measured
from random_models import SHAPES, save_random, save_rollouts, stock_model

import numdrift as nd

HERE = Path(__file__).parent
LENGTHS = list(range(12, 36))
WRONG_BASE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500_000.0}}
THROUGH_LAB = """
import sys, numdrift as nd
lab, report = nd.Lab(sys.argv[1]), nd.Report(sys.argv[3], "rollouts")
report.add(lab.diagnose(lab.compare(lab.capture(sys.argv[2])), search_minutes=float(sys.argv[4])))
"""


class Runs:
    def __init__(self, scratch: Path, through: str) -> None:
        self.scratch, self.through, self.model = scratch, through, scratch / "model"

    def use(self, shape: str) -> None:
        shutil.rmtree(self.model, ignore_errors=True)
        save_random(shape.removesuffix("-fp8"), self.model, in_fp8=shape.endswith("-fp8"))

    def rollouts(self, *lengths: list[int], edit: Any = None, **config: Any) -> list[Path]:
        """A file for each list of lengths."""
        model = stock_model(self.model, **config)
        if edit:
            edit(model)
        paths = [Path(tempfile.mkdtemp(dir=self.scratch), "rollouts.jsonl") for _ in lengths]
        for path, own in zip(paths, lengths):
            save_rollouts(model, path, own)
        del model
        gc.collect()
        torch.cuda.empty_cache()
        return paths

    def judged(self, what: str, path: Path, minutes: float = 30) -> Usage:
        """Without any `minutes`, only the plain verdict is timed."""
        out, spec = Path(tempfile.mkdtemp(dir=self.scratch)), f"file:path={path},dtype=bfloat16,label=stock"
        command = ["-m", "numdrift", "run", "rollouts", "--model", self.model, "--engine", spec, "--out", out]
        command += ["-p", "search_minutes", minutes]
        command = ["-c", THROUGH_LAB, self.model, spec, out, minutes] if self.through == "lab" else command
        run = measured(*command, NUMDRIFT_CACHE=out / "cache")
        finding = nd.load_result(out / "rollouts.json").findings[0]
        causes = "".join(f", {cause.id} {cause.evidence}" for cause in finding.causes)
        outcome = f"{finding.verdict} at {finding.metrics['noise_ratio']:.2f} floors{causes}"
        print(f"{what}: {run.seconds:.0f} s, {run.unmapped / 1e3:.1f} GB; {outcome}", flush=True)
        return run

    def beside_bare(self, what: str, path: Path, target: float, *mode: str) -> None:
        bare = measured(HERE / "bare_rollouts.py", self.model, path, *mode)
        print(f"{what}, the bare script: {bare.seconds:.0f} s", flush=True)
        for name, minutes, most in (("the plain verdict", 0, target), ("with the test for a bias", 30, max(target, 2))):
            ours = self.judged(f"  {name}", path, minutes)
            ratios = f"{ours.seconds / bare.seconds:.2f} times its time, {ours.cpu / bare.cpu:.2f} its processor time"
            print(f"    {ratios}; the target is {most}", flush=True)


def speed(runs: Runs) -> None:
    runs.use("1.9B")
    few, many = runs.rollouts(LENGTHS, 10 * LENGTHS)
    runs.beside_bare("1.9B, 24 rollouts", few, 1.0)
    runs.beside_bare("1.9B, 240 rollouts", many, 0.5)


def search(runs: Runs) -> None:
    def shuffle_rows(model: Any) -> None:
        """A fault that no edit of the search can find."""
        weight = model.model.layers[7].mlp.up_proj.weight
        weight.data = weight.data.roll(1, 0)

    runs.use("1.9B")
    healthy = runs.judged("1.9B, healthy", *runs.rollouts(LENGTHS), minutes=0)
    faulty = runs.judged("1.9B, a fault outside the catalogue", *runs.rollouts(LENGTHS, edit=shuffle_rows))
    print(f"  the search takes {faulty.seconds / healthy.seconds - 1:.1f} times the comparison; the target is 5")


def long(runs: Runs) -> None:
    runs.use("tiny")
    runs.beside_bare("tiny, one rollout of 32,000 tokens", *runs.rollouts([32_000]), 4, "plain")


def by_size(runs: Runs, shape: str, more: list[str]) -> None:
    runs.use(shape)
    sizes = [tuple(map(int, own.split("x"))) for own in more]
    paths = runs.rollouts(LENGTHS, *([length] * count for count, length in sizes))
    for what, path in zip(["24 rollouts", *(f"{count} of {length:,} tokens" for count, length in sizes)], paths):
        runs.judged(f"{shape}, {what}", path)
    runs.judged(f"{shape}, 24 rollouts with a wrong rotary base", *runs.rollouts(LENGTHS, **WRONG_BASE))


def main() -> None:
    parts = {"speed": speed, "search": search, "long": long}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join([*parts, *SHAPES]))
    parser.add_argument("--through", choices=["command", "lab"], default="command")
    parser.add_argument("--also", nargs="*", default=[], metavar="COUNTxLENGTH", help="more rollouts for each shape")
    parser.add_argument("--scratch")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        runs = Runs(Path(scratch), arguments.through)
        for part in arguments.parts:
            parts[part](runs) if part in parts else by_size(runs, part, arguments.also)


if __name__ == "__main__":
    main()
