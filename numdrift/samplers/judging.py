"""What is wrong with a sampler path's kept sets, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from numdrift.causes.catalogue import cause
from numdrift.measure.filters import EDGE, STATES, ExactFilter, RowVerdict
from numdrift.measure.frequencies import Tally
from numdrift.measure.verdict import Limits
from numdrift.protocol.sampling import Case, Outcome
from numdrift.records.results import Cause
from numdrift.records.sampler_captures import Trial
from numdrift.records.wording import count, listing

SIZE_PROBLEMS = ("keeps too many", "keeps too few")
RULED_OUT = "samples tokens that the settings rule out"
MOST_IMPLICIT_K = 1025
OFFSET_REMEDY = (
    "Give the kernel the view's own start and strides, or pass `logits.clone(memory_format=torch.contiguous_format)`."
    " `.contiguous()` does not help: it returns a view with a storage offset unchanged."
)
Rule = Callable[[Case, int], ExactFilter]


def as_stated(case: Case, row: int) -> ExactFilter:
    return ExactFilter(case.logits[row], *case.settings_of(row))


def judge_rows(case: Case, outcome: Outcome, edge: Limits = EDGE, rule: Rule = as_stated) -> list[RowVerdict]:
    """Empty if the path raised. Sampled tokens are judged here by their support alone."""
    verdicts = []
    for row in range(0 if outcome.error else case.rows):
        exact = rule(case, row)
        if outcome.kept is not None:
            verdict = exact.judge(outcome.kept[row], edge, rounds_mass=case.p is not None)
        else:
            assert outcome.draws is not None
            drawn = np.unique(outcome.draws[:, row])
            allowed = np.isin(drawn, exact.order[: exact.bounds(edge.defect)[1]]).all()
            verdict = RowVerdict(*(("edge", "") if allowed else ("wrong", RULED_OUT)), len(drawn), exact.count)
        if row in outcome.altered_rows:
            verdict = replace(verdict, state="wrong", problem="returns values that are not the row's own")
        verdicts.append(verdict)
    return verdicts


@dataclass
class Judged:
    """A trial, row by row, with what the layout did told apart from what the path does anyway."""

    trial: Trial
    edge: Limits = EDGE

    @cached_property
    def rows(self) -> list[RowVerdict]:
        return judge_rows(self.trial.case, self.trial.outcome, self.edge)

    @property
    def plain_outcome(self) -> Outcome:
        return self.trial.copied or self.trial.outcome

    @cached_property
    def plain(self) -> list[RowVerdict]:
        """The rows as the path treats them when they are contiguous."""
        return judge_rows(self.trial.case, self.plain_outcome, self.edge) if self.trial.copied else self.rows

    @cached_property
    def hurt_by_layout(self) -> list[int]:
        pairs = enumerate(zip(self.rows, self.plain))
        if self.trial.outcome.draws is not None:
            return [row for row, (strided, plain) in pairs if strided.state == "wrong" != plain.state]
        return [
            row
            for row, (strided, plain) in pairs
            if strided.state == "wrong" and (strided.kept, strided.problem) != (plain.kept, plain.problem)
        ]

    @property
    def has_layout_fault(self) -> bool:
        return bool(self.hurt_by_layout or self.trial.outcome.stray_writes)

    @property
    def state(self) -> str:
        if self.has_layout_fault:
            return "layout"
        if self.trial.outcome.error and not any(row.state == "wrong" for row in self.plain):
            return "raised"
        return max((row.state for row in self.plain), key=STATES.index)

    def failures(self) -> dict[str, int]:
        """A row for each kind of failure. The names tell which failures are worth shrinking apart."""
        found = {"layout": self.hurt_by_layout[0] if self.hurt_by_layout else 0} if self.has_layout_fault else {}
        for row, verdict in enumerate(self.plain):
            if verdict.state == "wrong":
                found.setdefault(f"{verdict.problem} under {active_filters(self.trial.case, row)}", row)
        return found


def active_filters(case: Case, row: int) -> str:
    names = [name for name, value in zip(("top-k", "top-p"), case.settings_of(row)) if value is not None]
    return " with ".join(names) + " alone" * (len(names) == 1) or "no filter"


def tally_of(judged: list[Judged]) -> Tally:
    tally = Tally()
    for item in judged:
        case, draws = item.trial.case, item.plain_outcome.draws
        for row in range(case.rows if draws is not None else 0):
            exact = as_stated(case, row)
            ranks = np.full(case.vocabulary + 1, case.vocabulary)
            ranks[exact.order] = np.arange(len(exact.order))
            drawn = np.clip(draws[:, row], -1, case.vocabulary)  # type: ignore[index]
            tally.add(exact.weights, ranks[drawn], *exact.bounds(item.edge.defect))
    return tally


def layout_cause(judged: list[Judged]) -> list[Cause]:
    hit = [item for item in judged if item.has_layout_fault]
    if not hit:
        return []
    layouts = listing(list(dict.fromkeys(item.trial.case.layout for item in hit)))
    rows, strays = sum(len(item.hurt_by_layout) for item in hit), sum(item.trial.outcome.stray_writes for item in hit)
    cured = sum(item.plain[row].state != "wrong" for item in hit for row in item.hurt_by_layout)
    parts = [f"{count(rows, 'row')} came out wrong, and a contiguous copy of the same values cures {cured:,}"] * (
        rows > 0
    )
    parts += [f"{count(strays, 'cell')} outside the matrix changed"] * (strays > 0)
    proven = cured > 0 or strays > 0
    found = cause("layout", "confirmed" if proven else "suspected", f"With {layouts}, {'; '.join(parts)}.")
    offset_hurts = any(item.hurt_by_layout and item.trial.case.geometry[0] for item in hit)
    return [replace(found, remedy=OFFSET_REMEDY) if offset_hurts else found]


def _rules(judged: list[Judged]) -> list[tuple[str, str, Rule]]:
    """Other filters that the path might really be: cause, what it does, and the rule."""

    def p_first(case: Case, row: int) -> ExactFilter:
        return ExactFilter(case.logits[row], *case.settings_of(row), p_first=True)

    def implicit(k: int, also_when_off: bool) -> Rule:
        def rule(case: Case, row: int) -> ExactFilter:
            stated, p = case.settings_of(row)
            return ExactFilter(case.logits[row], k if case.k is None or (also_when_off and not stated) else stated, p)

        return rule

    # Each row that had no k and keeps too few votes for every k that would give its count.
    votes: Counter[int] = Counter()
    for item in judged:
        for row, verdict in enumerate(item.plain):
            if verdict.problem == "keeps too few" and item.trial.case.settings_of(row)[0] is None:
                exact = as_stated(item.trial.case, row)
                counts = np.searchsorted(exact.sums, (exact.p or 1) * exact.sums[1:MOST_IMPLICIT_K]).clip(1)
                votes.update((np.flatnonzero(counts == verdict.kept) + 1).tolist())
    guesses = [k for k, _ in votes.most_common(5)]
    return [("filter-order", "takes top-p over the whole vocabulary, before top-k", p_first)] + [
        ("defaults", f"applies top-k = {k} where no k is given", implicit(k, also_when_off))
        for k in guesses
        for also_when_off in (False, True)
    ]


def _fits(judged: list[Judged], rule: Rule) -> bool:
    worst_first = sorted(judged, key=lambda item: item.state != "wrong")  # a false rule then fails at once
    return all(
        verdict.state != "wrong"
        for item in worst_first
        for verdict in judge_rows(item.trial.case, item.plain_outcome, item.edge, rule)
    )


def filter_causes(judged: list[Judged]) -> list[Cause]:
    """For rows that are wrong in a contiguous layout too."""
    wrong = [(item.trial.case, row, v) for item in judged for row, v in enumerate(item.plain) if v.state == "wrong"]
    sized = [entry for entry in wrong if entry[2].problem in (*SIZE_PROBLEMS, "empties the row", RULED_OUT)]
    if not sized:
        return []
    for name, action, rule in _rules(judged):
        if _fits(judged, rule):
            detail = f"A filter that {action} reproduces every row, the {len(wrong):,} wrong ones included."
            return [cause(name, "confirmed" if len({id(case) for case, _, _ in wrong}) > 1 else "suspected", detail)]
    groups: dict[str, list[Case]] = {}
    for case, row, verdict in sized:
        groups.setdefault(f"{verdict.problem} under {active_filters(case, row)}", []).append(case)
    parts = [
        f"{name} in {count(len(cases), 'row')} (logits: {listing(sorted({case.kind for case in cases}))}; "
        f"temperature {listing([f'{t:g}' for t in sorted({case.temperature for case in cases})])})"
        for name, cases in groups.items()
    ]
    # Tokens out of order mean that something else is broken, of which the sizes may be only a symptom.
    in_order = len(sized) == len(wrong) and all(verdict.problem != RULED_OUT for _, _, verdict in wrong)
    detail = f"In a contiguous layout too, it {'; '.join(parts)}. No other filter order or implicit top-k fits."
    return [cause("filter-mass", "confirmed" if in_order else "suspected", detail)]


def ties_cause(judged: list[Judged]) -> list[Cause]:
    tied = sum(row.state == "ties" for item in judged for row in item.plain)
    detail = (
        f"In {count(tied, 'row')} the kept set differs from the reference's only by how a tie at the edge is broken."
    )
    return [cause("ties", "confirmed", detail)] if tied else []
