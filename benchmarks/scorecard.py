"""How often does numdrift name a planted fault from saved outputs alone, and how often is it wrong?

python benchmarks/scorecard.py embeddings --seed 1                       plant faults and judge them
python benchmarks/scorecard.py logprobs --seed 1 --record cases.jsonl    and keep the outputs and the outcomes
python benchmarks/scorecard.py --judge cases.jsonl                       judge those outputs again
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import embedding_cases
import logprob_cases
import pandas as pd
import score_cases
import transformers
from scorecard_cases import HEALTHY, CaseSelection, RecordedCase, judge, load_recording, save_recording, score
from scorecard_models import Models

SCORECARDS = {
    "embeddings": embedding_cases.planted_cases,
    "logprobs": logprob_cases.planted_cases,
    "scores": score_cases.planted_cases,
    "real-engines": embedding_cases.real_cases,
}


def judged_cases(arguments: argparse.Namespace, models: Models) -> Iterator[RecordedCase]:
    if arguments.judge:
        for recorded in load_recording(arguments.judge):
            yield replace(recorded, outcome=recorded.judge_again(models))
        return
    selection = CaseSelection(arguments.every, arguments.models)
    for case in SCORECARDS[arguments.scorecard](arguments.seed, models, selection):
        yield RecordedCase(case, judge(case, models), models.digest(case.model))


def print_scores(title: str, judged: list[RecordedCase]) -> None:
    scores = pd.DataFrame([{"group": entry.case.group, **score(entry.case, entry.outcome)} for entry in judged])
    print(f"\n{title}\n\n{scores.groupby('group').sum().to_markdown()}")


def print_healthy_ratios(judged: list[RecordedCase]) -> None:
    rows = [(entry.case.dtype, entry.outcome.noise_ratio) for entry in judged if entry.case.group == HEALTHY]
    ratios = pd.DataFrame(rows, columns=["dtype", "ratio"]).groupby("dtype")["ratio"].agg(["count", "min", "max"])
    print(f"\nNoise ratios of the healthy cases\n\n{ratios.round(2).to_markdown()}\n")


def print_mistakes(judged: list[RecordedCase]) -> None:
    for entry in judged:
        scores = score(entry.case, entry.outcome)
        mistakes = [column for column in ("wrong confirmed", "wrong suspected") if scores[column]]
        if any(fault.ids and fault.is_visible for fault in entry.case.faults) and not scores["named"]:
            mistakes.append("missed")
        if entry.case.group == HEALTHY and scores["defect"]:
            mistakes.append("false alarm")
        if mistakes:
            print(f"- {', '.join(mistakes)}: {entry.case}: {entry.outcome}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("scorecard", nargs="?", choices=SCORECARDS)
    source.add_argument("--judge", type=Path, metavar="FILE", help="the cases of a recording")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only one case in N of each group")
    parser.add_argument("--models", nargs="+", default=[], metavar="NAME", help="only models whose name holds this")
    parser.add_argument("--record", type=Path, metavar="FILE", help="keep the cases and outcomes in this .jsonl file")
    arguments = parser.parse_args()
    if arguments.every < 1:
        parser.error("--every must be at least 1")
    transformers.utils.logging.set_verbosity(transformers.utils.logging.CRITICAL)
    judged = []
    with tempfile.TemporaryDirectory() as scratch:
        for entry in judged_cases(arguments, Models(Path(scratch))):
            print(f"{entry.case}: {entry.outcome}", flush=True)
            judged.append(entry)
    if not judged:
        parser.error("no model of this scorecard has such a name; leave out --models to see them")
    if arguments.judge:
        print_scores("As recorded", load_recording(arguments.judge))
    print_scores("Now", judged)
    print_healthy_ratios(judged)
    print_mistakes(judged)
    if arguments.record:
        save_recording(arguments.record, judged)


if __name__ == "__main__":
    main()
