"""Emerge's 13 known bugs, recreated in real engines: does the finding list the faulty line?

    python benchmarks/known_bug_scorecard.py [NUMBER ...] [--healthy]

A bug without a recreation counts as a miss. With --healthy, each engine also runs without its bug.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from known_bugs import BUGS, Bug, prepare

import numdrift as nd

GENERATION = {"new_tokens": 8, "samples": 16}


def is_placed(bug: Bug, with_healthy: bool) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        case = prepare(bug, Path(folder))
        lab = nd.Lab(case.model)
        try:
            finding = lab.diagnose(lab.compare(lab.capture(case.engine, case.texts, generation=GENERATION))).findings[0]
            print(f"Faulty: {', '.join(case.lines)}, in {bug.stage}\n{finding}")
            if with_healthy:
                healthy = lab.capture(case.healthy, case.texts, generation=GENERATION)
                print("Without the bug:", lab.compare(healthy).verdict)
        finally:
            lab.close()
    return any(place.rpartition("/")[2] in case.lines for place in finding.metrics.get("source", []))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("numbers", nargs="*", type=int)
    parser.add_argument("--healthy", action="store_true")
    given = parser.parse_args()
    placed = {}
    for bug in (bug for bug in BUGS if bug.number in given.numbers or not given.numbers):
        print(f"\n{bug.number}: {bug.what}", flush=True)
        placed[bug.number] = bug.recreated and is_placed(bug, given.healthy)
        print(f"{bug.number}: {'placed' if placed[bug.number] else 'missed'}", flush=True)
    print(f"\n{sum(placed.values())} of {len(placed)} placed")


if __name__ == "__main__":
    main()
