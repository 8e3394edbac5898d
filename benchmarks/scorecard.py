"""How often does triage name a planted fault from saved vectors alone, and how often is it wrong?

python benchmarks/scorecard.py --seed 1 --out scores.jsonl     run, appending one line per case
python benchmarks/scorecard.py --real --out scores.jsonl       the same with real engines
python benchmarks/scorecard.py --report scores.jsonl           print the tables
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import faults
import numpy as np
import pandas as pd
import planted
import real_cases
import scorecard_models

from numdrift import Lab, read_texts

DTYPES = ("float32", "float16", "bfloat16")
TEXTS_PER_CASE = 28
HEALTHY = [{}, {"batch_size": 4}, {"batch_size": 8, "sort": True}, {"attention": "eager", "batch_size": 3}]
# One of each of these makes no sense, or cannot be told from a single fault.
CLASHES = [
    {"state", "order"},
    {"state", "dimensions"},
    {"pooling", "running-sum"},
    {"padding", "running-sum"},
    {"precision", "running-sum"},
]

Case = tuple[str, list[str], str, str, list[faults.Fault]]  # group, names, model, dtype, faults


def draw_cases(rng: random.Random, models: list[str], arguments: argparse.Namespace, folder: Path) -> Iterator[Case]:
    def drawn(group: str, names: list[str], table: dict[str, faults.Draw], turn: int) -> Iterator[Case]:
        for attempt in range(len(models) * len(DTYPES)):
            model, dtype = models[(turn + attempt) % len(models)], rng.choice(DTYPES)
            parts = [table[name](rng, model, dtype) for name in names]
            keys = [key for part in parts for key in part or {}]
            if all(parts) and len(keys) == len(set(keys)):
                yield group, names, model, dtype, [part for part in parts if part]
                return

    for index, name in enumerate(faults.IN_CATALOGUE):
        for turn in range(arguments.singles):
            yield from drawn("single", [name], faults.IN_CATALOGUE, index + turn + arguments.seed)
    for _ in range(arguments.singles):
        yield "single", ["overflow"], scorecard_models.overflowing_decoder(rng, folder), "float16", [{}]
    for turn in range(arguments.pairs):
        names = rng.sample([name for name in faults.IN_CATALOGUE if "(" not in name], 2)
        if set(names) not in CLASHES:
            yield from drawn("pair", names, faults.IN_CATALOGUE, turn)
    for index, name in enumerate(faults.OUTSIDE):
        for turn in range(arguments.outside):
            yield from drawn("outside", [name], faults.OUTSIDE, index + turn + arguments.seed)
    for turn in range(arguments.healthy):
        yield "healthy", [], models[turn % len(models)], DTYPES[turn // len(models) % 3], [rng.choice(HEALTHY)]


def triage(model: str, texts: list[str], engine: Any) -> dict[str, Any]:
    started = time.monotonic()
    with contextlib.redirect_stdout(io.StringIO()):
        lab = Lab(model, "embeddings")
        finding = lab.diagnose(lab.compare(lab.capture(engine, texts))).finding
    return {
        "verdict": finding.verdict,
        "noise_ratio": finding.metrics.get("noise_ratio"),
        **{kind: [c.id for c in finding.causes if c.evidence == kind] for kind in ("confirmed", "suspected")},
        "summary": finding.summary,
        "details": [cause.detail for cause in finding.causes],
        "seconds": round(time.monotonic() - started, 1),
    }


def run_case(case: Case, texts: list[str], folder: Path) -> dict[str, Any]:
    group, names, model, dtype, parts = case
    vectors = planted.embed(model, texts, dtype, {key: value for part in parts for key, value in part.items()})
    visible = names if np.isnan(vectors).any() else []
    if names and not visible:
        # A fault stands above the floor if taking it away moves some text by more than the defect limit allows.
        truth = planted.embed(model, texts, "float32", {})
        floor = 1e-6 if dtype == "float32" else np.quantile(_errors(planted.embed(model, texts, dtype, {}), truth), 0.9)
        for name, part in zip(names, parts):
            rest = {key: value for other in parts if other is not part for key, value in other.items()}
            if (
                not _errors(vectors, planted.embed(model, texts, dtype, rest)).max()
                <= (10 if dtype == "float32" else 3.5) * floor
            ):
                visible.append(name)
    np.save(folder / "vectors.npy", vectors)
    outcome = triage(model, texts, {"kind": "file", "path": folder / "vectors.npy", "dtype": dtype})
    shown = [{key: value if not callable(value) else "..." for key, value in part.items()} for part in parts]
    return {
        "group": group,
        "planted": names,
        "visible": visible,
        "model": Path(model).name,
        "dtype": dtype,
        **outcome,
        "faults": shown,
    }


def score_real(case: real_cases.RealCase, folder: Path) -> dict[str, Any]:
    np.save(folder / "vectors.npy", case.vectors)
    engine = {"kind": "file", "path": folder / "vectors.npy", "dtype": case.dtype}
    row = {
        "group": "misconfigured" if case.causes else "healthy engine",
        "planted": case.causes,
        "visible": case.causes,
    }
    row |= {"model": Path(case.model).name, "dtype": case.dtype, "faults": case.engine}
    return row | triage(case.model, case.texts, engine)


def _errors(vectors: np.ndarray, truth: np.ndarray) -> np.ndarray:
    if vectors.shape != truth.shape:
        return np.array([np.inf])
    return np.linalg.norm(vectors - truth, axis=1) / np.linalg.norm(truth, axis=1)


def scored(row: dict[str, Any]) -> dict[str, Any]:
    planted_ids, visible = ({name.split(" (")[0] for name in row[key]} for key in ("planted", "visible"))
    expected = set() if row["group"].endswith("outside") else planted_ids
    if "norm epsilon" in planted_ids and "_eps`" in "".join(row["details"]):  # no list has it, but the config does
        expected = {"config"}
    judged = bool(visible) or not planted_ids
    return {
        "cases": 1,
        "above floor": int(bool(visible)),
        "called defect": int(judged and row["verdict"] == "defect"),
        "inconclusive": int(judged and row["verdict"] == "inconclusive"),
        "named": int(bool(visible) and visible <= {*row["confirmed"], *row["suspected"]}),
        "confirmed": int(bool(visible) and visible <= set(row["confirmed"])),
        "wrong confirmed": int(not set(row["confirmed"]) <= expected),
        "wrong suspected": int(not set(row["suspected"]) <= expected),
    }


def report(paths: list[Path]) -> None:
    rows = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
    table = pd.DataFrame([{"group": row["group"], **scored(row)} for row in rows])
    print(table.groupby("group", sort=False).sum().to_markdown(), "\n")
    healthy = pd.DataFrame([row for row in rows if not row["planted"]], columns=["group", "dtype", "noise_ratio"])
    print(
        healthy.groupby(["group", "dtype"], as_index=False)["noise_ratio"]
        .agg(["count", "min", "max"])
        .round(2)
        .to_markdown(index=False)
    )
    for row in rows:
        score = scored(row)
        under = set(row["planted"]) - set(row["visible"])
        missed = score["above floor"] and not score["named"] and not row["group"].endswith("outside")
        labels = (
            ["WRONG"] * score["wrong confirmed"]
            + ["false lead"] * score["wrong suspected"]
            + ["missed"] * bool(missed)
            + [f"under the floor: {', '.join(under)}"] * bool(under)
        )
        if labels:
            print(
                f"- {'; '.join(labels)}: {' + '.join(row['planted'])} ({row['model']}, {row['dtype']}) gave"
                f" {row['verdict']}, confirmed {row['confirmed']}, suspected {row['suspected']}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("scores.jsonl"))
    parser.add_argument("--report", type=Path, nargs="+")
    parser.add_argument("--real", action="store_true", help="real engines in place of planted faults")
    for name, default in {"singles": 3, "pairs": 24, "outside": 2, "healthy": 27}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    if arguments.report:
        return report(arguments.report)
    rng, models = random.Random(arguments.seed), scorecard_models.models()
    pool = [text for text in read_texts(Path(__file__).parents[1] / "data" / "texts.jsonl") if len(text) < 400]
    texts = {model: rng.sample(pool, TEXTS_PER_CASE) for model in models}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if arguments.real:
            rows = (score_real(case, folder) for case in real_cases.cases(models, texts, folder))
        else:
            cases = sorted(draw_cases(rng, models, arguments, folder), key=lambda case: case[2])
            rows = (run_case(case, texts.get(case[2], texts[models[-1]]), folder) for case in cases)
        for row in rows:
            with arguments.out.open("a") as file:
                print(json.dumps(row), file=file)
    report([arguments.out])


if __name__ == "__main__":
    main()
