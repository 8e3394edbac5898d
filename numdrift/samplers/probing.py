"""Run a live engine's sampler paths on the test cases, and shrink those that fail."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from numdrift.engines.local import Sampler
from numdrift.measure.verdict import Limits
from numdrift.protocol.sampling import FilterCase
from numdrift.records.sampler_captures import FilterTrial, PathRecord
from numdrift.samplers.judging import JudgedTrial

MOST_SHRINKING_RUNS = 40  # for one failure
MOST_FAILURES = 4  # kinds of failure that are shrunk, for one path
PICTURE_ROWS = 8
PICTURE_COLUMNS = 24


@dataclass
class Prober:
    sampler: Sampler
    path: str
    edge: Limits

    def attempt(self, role: str, case: FilterCase) -> JudgedTrial:
        trial = FilterTrial(role, case, self.sampler.run(self.path, case))
        judged = JudgedTrial(trial, self.edge)
        if case.layout != "contiguous" and judged.state in ("wrong", "layout", "raised"):
            return JudgedTrial(replace(trial, copied=self.sampler.run(self.path, case, copy=True)), self.edge)
        return judged

    def record(self, how: str, grid: list[FilterCase]) -> PathRecord:
        judged = [self.attempt("grid", case) for case in grid]
        examples: dict[str, JudgedTrial] = {}  # by kind of failure
        for item in sorted(judged, key=lambda item: (not item.hurt_by_layout, item.trial.case.logits.size)):
            for failure in item.failures():
                examples.setdefault(failure, item)
        trials = [item.trial for item in judged]
        trials += [self.shrunk(failure, examples[failure]) for failure in list(examples)[:MOST_FAILURES]]
        if "layout" in examples and examples["layout"].trial.outcome.kept is not None:
            faulty = [item.trial.case for item in judged if item.has_layout_fault]
            trials += self.memory(min(faulty, key=lambda case: (case.layout != "padded rows", -case.rows)))
        return PathRecord(self.path, how, trials)

    def shrunk(self, failure: str, smallest: JudgedTrial) -> FilterTrial:
        """The smallest case found that fails in the same way."""
        candidates = _smaller(smallest, failure)
        for _ in range(MOST_SHRINKING_RUNS):
            case = next(candidates, None)
            if case is None:
                break
            attempt = self.attempt("smallest", case)
            # Stray writes alone are a layout fault too, but a lesser one than wrong rows.
            is_milder = failure == "layout" and smallest.hurt_by_layout and not attempt.hurt_by_layout
            if failure in attempt.failures() and not is_milder:
                smallest, candidates = attempt, _smaller(attempt, failure)
        return replace(smallest.trial, role="smallest")

    def memory(self, failing: FilterCase) -> list[FilterTrial]:
        """Which cells each row used: on a matrix small enough to draw, if the fault shows there too."""
        small = failing.part([row % failing.rows for row in range(PICTURE_ROWS)], slice(PICTURE_COLUMNS))
        small = replace(small, logits=np.nan_to_num(small.logits, neginf=0), padding=4)
        for case in (small, failing):
            outcome = self.sampler.run(self.path, case)
            if outcome.error:
                continue
            used = self.sampler.touched(self.path, case)
            if (used & ~case.own_cells(used.shape[1])).any():
                return [FilterTrial("memory", case, outcome, used=used)]
        return []


def _smaller(failing: JudgedTrial, failure: str) -> Iterator[FilterCase]:
    """Simpler cases, those that remove most first: a plain layout, fewer rows, fewer tokens, rounder logits."""
    case, row = failing.trial.case, failing.failures()[failure]
    rows = list(range(case.rows))
    if failure != "layout" and case.layout != "contiguous":
        yield replace(case, layout="contiguous")
    subsets = ([row], [0, row], rows[: row + 1], rows[: case.rows // 2], rows[:-1])
    for some in dict.fromkeys(map(tuple, subsets)):
        if 0 < len(some) < case.rows:
            yield case.part(list(some))
    best_first = np.argsort(-case.logits[row], kind="stable")
    for factor in (16, 4, 2, 1.25):
        size = int(case.vocabulary / factor)
        if size >= 3:
            spread = best_first[np.linspace(0, case.vocabulary - 1, size).astype(int)]
            for columns in (best_first[:size], spread):
                part = case.part(rows, np.sort(columns))
                if np.isfinite(part.logits).any(1).all():
                    yield _with_k_active(case, part)
    for decimals in (0, 2):
        if not np.array_equal(rounded := case.logits.round(decimals), case.logits):
            yield replace(case, logits=rounded)


def _with_k_active(whole: FilterCase, part: FilterCase) -> FilterCase:
    """A smaller vocabulary must not turn top-k off."""
    if not whole.k:
        return part
    largest_active = part.vocabulary // 2 + 1
    return replace(part, k=[part.vocabulary if k >= whole.vocabulary else min(k, largest_active) for k in whole.k])
