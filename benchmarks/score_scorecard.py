"""How often is a reranker's or classifier's fault named from saved scores alone?

python benchmarks/score_scorecard.py --seed N
"""

import argparse
import contextlib
import io
import itertools
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import pandas as pd
import score_faults as faults

import numdrift as nd
from numdrift.inputs.parameters import GENERATOR

DATA = Path(__file__).parents[1] / "data"
INPUTS, LONGEST = 28, 140
DTYPES = ("float32", "float16", "bfloat16")
MODELS = {
    "reranker": lambda _: faults.RERANKER,
    "classifier": lambda _: faults.CLASSIFIER,
    "multi-label": lambda folder: faults.tiny_scorer(
        folder, "bert", faults.RERANKER, num_labels=4, problem_type="multi_label_classification"
    ),
    "decoder": lambda folder: faults.tiny_scorer(
        folder, "qwen3", GENERATOR, num_labels=1, num_key_value_heads=1, head_dim=32
    ),
}


def scored(lab: nd.Lab, inputs: list[Any], dtype: str, fault: faults.Fault, expected: str) -> dict[str, Any]:
    values = faults.scores(lab.model.source.name, inputs, dtype, fault)
    with contextlib.redirect_stdout(io.StringIO()):
        finding = lab.diagnose(lab.compare(lab.capture(values, inputs, dtype=dtype))).finding
    right = [cause for cause in finding.causes if cause.id == expected]
    wrong = [cause for cause in finding.causes if cause.id != expected]
    return {
        "tried": 1,
        "defect": finding.verdict == "defect",
        "inconclusive": finding.verdict == "inconclusive",
        "named": bool(right),
        "confirmed": any(cause.evidence == "confirmed" for cause in right),
        "wrong confirmed": any(cause.evidence == "confirmed" for cause in wrong),
        "wrong suspected": any(cause.evidence == "suspected" for cause in wrong),
        "said": f"{finding.verdict}, {finding.metrics['noise_ratio']:.3g}× the floor. "
        + " | ".join(f"{cause.id} {cause.evidence}: {cause.detail}" for cause in finding.causes),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    arguments, rows = parser.parse_args(), []
    for kind in arguments.models:
        draw = random.Random(f"{arguments.seed} {kind}")
        with tempfile.TemporaryDirectory() as scratch:
            lab = nd.Lab(MODELS[kind](Path(scratch)))
            config = faults.checkpoint(lab.model.source.name)[0].config
            pool = nd.read_texts(DATA / ("pairs.jsonl" if config.num_labels == 1 else "texts.jsonl"))
            inputs = draw.sample([item for item in pool if len(str(item)) < LONGEST], INPUTS)
            cases = [("one fault", name, plant(draw, config)) for name, plant in faults.IN_CATALOGUE.items()]
            cases += [("outside the catalogue", name, plant(draw, config)) for name, plant in faults.OUTSIDE.items()]
            cases += [("healthy", "healthy", draw.choice(faults.HEALTHY)) for _ in DTYPES]
            dtypes = itertools.cycle(draw.sample(DTYPES, len(DTYPES)))
            for (group, name, fault), dtype in zip((case for case in cases if case[2]), dtypes):
                started = time.monotonic()
                rows.append({"group": group} | scored(lab, inputs, dtype, fault, name.split(" (")[0]))
                print(f"{kind}, {dtype}, {name} ({time.monotonic() - started:.0f} s): {rows[-1]['said']}", flush=True)
    print(pd.DataFrame(rows).drop(columns="said").groupby("group", sort=False).sum().to_markdown())


if __name__ == "__main__":
    main()
