"""Which rows a sampler path gets wrong, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from numdrift.causes.catalogue import cause
from numdrift.measure.filters import (
    BEST_LOST,
    EDGE,
    EMPTIED,
    OUT_OF_ORDER,
    STATES,
    TOO_FEW,
    TOO_MANY,
    ExactFilter,
    RowVerdict,
)
from numdrift.measure.frequencies import Tally
from numdrift.measure.verdict import Limits
from numdrift.protocol.sampling import FilterCase, FilterOutcome
from numdrift.records.results import Cause
from numdrift.records.sampler_captures import FilterTrial
from numdrift.records.wording import count, listing
from numdrift.samplers.grid import LAYOUTS_IN_WORDS

RULED_OUT, ALTERED = "samples tokens that the settings rule out", "returns values that are not the row's own"
PROBLEMS_IN_WORDS = {
    TOO_MANY: "keeps tokens that it should drop",
    TOO_FEW: "drops tokens that it should keep",
    EMPTIED: "drops every token",
    BEST_LOST: "drops the most likely token",
    OUT_OF_ORDER: "keeps less likely tokens than it drops",
    RULED_OUT: "samples tokens that it should have dropped",
    ALTERED: "changes the values of the logits",
}
COUNT_PROBLEMS = (TOO_MANY, TOO_FEW, EMPTIED, RULED_OUT)
MOST_IMPLICIT_K = 1025
OFFSET_REMEDY = (
    "Give the kernel the view's own start and strides, or pass `logits.clone(memory_format=torch.contiguous_format)`."
    " `.contiguous()` does not help: it returns a view with a storage offset unchanged."
)
Rule = Callable[[FilterCase, int], ExactFilter]


def as_stated(case: FilterCase, row: int) -> ExactFilter:
    return ExactFilter(case.logits[row], *case.settings_of(row))


def judge_rows(
    case: FilterCase, outcome: FilterOutcome, edge: Limits = EDGE, rule: Rule = as_stated
) -> list[RowVerdict]:
    """Empty if the path raised. For sampled tokens, this checks only that each is allowed."""
    if outcome.error:
        return []
    verdicts = []
    for row in range(case.rows):
        exact = rule(case, row)
        if outcome.kept is not None:
            verdict = exact.judge(outcome.kept[row], edge, rounds_mass=case.p is not None)
        else:
            assert outcome.draws is not None
            drawn = np.unique(outcome.draws[:, row])
            allowed = np.isin(drawn, exact.order[: exact.bounds(edge.defect)[1]]).all()
            state, problem = ("edge", "") if allowed else ("wrong", RULED_OUT)
            verdict = RowVerdict(state, problem, len(drawn), exact.count)
        if row in outcome.altered_rows:
            verdict = replace(verdict, state="wrong", problem=ALTERED)
        verdicts.append(verdict)
    return verdicts


@dataclass
class JudgedTrial:
    """A trial, row by row. Faults that come from the memory layout are kept apart from the others."""

    trial: FilterTrial
    edge: Limits = EDGE

    @cached_property
    def rows(self) -> list[RowVerdict]:
        return judge_rows(self.trial.case, self.trial.outcome, self.edge)

    @property
    def plain_outcome(self) -> FilterOutcome:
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
        """The first row for each kind of failure. Each kind is shrunk separately."""
        found = {}
        if self.has_layout_fault:
            found["layout"] = self.hurt_by_layout[0] if self.hurt_by_layout else 0
        for row, verdict in enumerate(self.plain):
            if verdict.state == "wrong":
                filters = active_filters(self.trial.case, row)
                name = f"{filters[0]} alone" if len(filters) == 1 else " with ".join(filters)
                found.setdefault(f"{verdict.problem} under {name or 'no filter'}", row)
        return found


def active_filters(case: FilterCase, row: int) -> list[str]:
    return [name for name, value in zip(("top-k", "top-p"), case.settings_of(row)) if value is not None]


def tally_of(judged: list[JudgedTrial]) -> Tally:
    tally = Tally()
    for item in judged:
        case, draws = item.trial.case, item.plain_outcome.draws
        if draws is None:
            continue
        for row in range(case.rows):
            exact = as_stated(case, row)
            ranks = np.full(case.vocabulary + 1, case.vocabulary)
            ranks[exact.order] = np.arange(len(exact.order))
            drawn = np.clip(draws[:, row], -1, case.vocabulary)
            tally.add(exact.weights, ranks[drawn], *exact.bounds(item.edge.defect))
    return tally


def layout_cause(judged: list[JudgedTrial]) -> list[Cause]:
    hit = [item for item in judged if item.has_layout_fault]
    if not hit:
        return []
    rows, strays = sum(len(item.hurt_by_layout) for item in hit), sum(item.trial.outcome.stray_writes for item in hit)
    cured = sum(item.plain[row].state != "wrong" for item in hit for row in item.hurt_by_layout)
    sentences = []
    if rows:
        layouts = dict.fromkeys(LAYOUTS_IN_WORDS[item.trial.case.layout] for item in hit if item.hurt_by_layout)
        sentences.append(
            f"The filter gets {count(rows, 'row')} wrong when the logits are {', or '.join(layouts)}. With a contiguous"
            f" copy of the same values, {'all' if cured == rows else f'{cured:,}'} of them are right."
        )
    if strays:
        sentences.append(f"The filter overwrote {count(strays, 'value')} in the memory around the logits.")
    found = cause("layout", "confirmed" if cured or strays else "suspected", " ".join(sentences))
    offset_hurts = any(item.hurt_by_layout and item.trial.case.geometry[0] for item in hit)
    return [replace(found, remedy=OFFSET_REMEDY) if offset_hurts else found]


def _rules(judged: list[JudgedTrial]) -> list[tuple[str, str, Rule]]:
    """Other filters that the path might implement: the cause, what the filter does, and its rule."""

    def p_first(case: FilterCase, row: int) -> ExactFilter:
        return ExactFilter(case.logits[row], *case.settings_of(row), p_first=True)

    def implicit(k: int, also_when_off: bool) -> Rule:
        def rule(case: FilterCase, row: int) -> ExactFilter:
            stated, p = case.settings_of(row)
            return ExactFilter(case.logits[row], k if case.k is None or (also_when_off and not stated) else stated, p)

        return rule

    # Each row that had no k and keeps too few votes for every k that would give its count.
    votes: Counter[int] = Counter()
    for item in judged:
        for row, verdict in enumerate(item.plain):
            if verdict.problem == TOO_FEW and item.trial.case.settings_of(row)[0] is None:
                exact = as_stated(item.trial.case, row)
                counts = np.searchsorted(exact.sums, (exact.p or 1) * exact.sums[1:MOST_IMPLICIT_K]).clip(1)
                votes.update((np.flatnonzero(counts == verdict.kept) + 1).tolist())
    guesses = [k for k, _ in votes.most_common(5)]
    return [("filter-order", "applies top-p before top-k", p_first)] + [
        ("defaults", f"applies top-k {k} when no k is given", implicit(k, also_when_off))
        for k in guesses
        for also_when_off in (False, True)
    ]


def _fits(judged: list[JudgedTrial], rule: Rule) -> bool:
    worst_first = sorted(judged, key=lambda item: item.state != "wrong")  # a wrong rule then fails at once
    return all(
        verdict.state != "wrong"
        for item in worst_first
        for verdict in judge_rows(item.trial.case, item.plain_outcome, item.edge, rule)
    )


def filter_causes(judged: list[JudgedTrial]) -> list[Cause]:
    """For rows that are wrong in a contiguous layout too."""
    wrong = [(item.trial.case, row, v) for item in judged for row, v in enumerate(item.plain) if v.state == "wrong"]
    miscounted = [(case, row, verdict) for case, row, verdict in wrong if verdict.problem in COUNT_PROBLEMS]
    if not miscounted:
        return []
    for name, action, rule in _rules(judged):
        if _fits(judged, rule):
            detail = (
                f"The filter {action}. An exact filter that does the same agrees with it on every tested row,"
                f" including the {count(len(wrong), 'wrong row')}."
            )
            return [cause(name, "confirmed" if len({id(case) for case, _, _ in wrong}) > 1 else "suspected", detail)]
    groups: dict[tuple[str, str], list[FilterCase]] = {}
    for case, row, verdict in miscounted:
        filters = " combined with ".join(active_filters(case, row)) or "the filter, even when turned off,"
        groups.setdefault((filters, verdict.problem), []).append(case)
    tested = {item.trial.case.temperature for item in judged}
    sentences = [_miscount_in_words(filters, problem, cases, tested) for (filters, problem), cases in groups.items()]
    sentences.append(
        "Memory layout plays no part. Applying top-p before top-k, or a hidden default for k, does not explain it."
    )
    # Tokens out of order mean that something else is broken, and the wrong counts may be only its symptom.
    in_order = len(miscounted) == len(wrong) and all(verdict.problem != RULED_OUT for _, _, verdict in wrong)
    return [cause("filter-mass", "confirmed" if in_order else "suspected", " ".join(sentences))]


def _miscount_in_words(filters: str, problem: str, cases: list[FilterCase], tested_temperatures: set[float]) -> str:
    """`cases` has an entry for each wrong row."""
    temperatures = sorted({case.temperature for case in cases})
    when = f"{'temperatures' if len(temperatures) > 1 else 'temperature'} {listing([f'{t:g}' for t in temperatures])}"
    if len(temperatures) == len(tested_temperatures) > 1:
        when = "every tested temperature"
    return f"At {when}, {filters} {PROBLEMS_IN_WORDS[problem]} ({count(len(cases), 'row')})."


def ties_cause(judged: list[JudgedTrial]) -> list[Cause]:
    tied = sum(row.state == "ties" for item in judged for row in item.plain)
    if not tied:
        return []
    detail = (
        f"In {count(tied, 'row')}, several tokens at the cut-off are equally likely, and the filter chooses among them"
        " differently from the exact filter."
    )
    return [cause("ties", "confirmed", detail)]


from numdrift.samplers.judging import JudgedTrial as Judged  # noqa: E402, F401  # MOVED
