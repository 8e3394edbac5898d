"""Which rows a sampler path gets wrong, and why."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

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
from numdrift.measure.statistics import Tally
from numdrift.measure.verdict import Limits
from numdrift.protocol.sampling import FilterCase, FilterOutcome
from numdrift.records.results import Cause
from numdrift.records.sampler_captures import FilterTrial
from numdrift.records.sentences import Public, Sentence, paragraph, say
from numdrift.records.wording import count, listing
from numdrift.samplers.grid import LAYOUTS_IN_WORDS

RULED_OUT = "samples tokens that the settings rule out"
ALTERED = "returns values that are not the row's own"
PROBLEMS_IN_WORDS = {
    TOO_MANY: say("keeps tokens that it should drop"),
    TOO_FEW: say("drops tokens that it should keep"),
    EMPTIED: say("drops every token"),
    BEST_LOST: say("drops the most likely token"),
    OUT_OF_ORDER: say("keeps less likely tokens than it drops"),
    RULED_OUT: say("samples tokens that it should have dropped"),
    ALTERED: say("changes the values of the logits"),
}
COUNT_PROBLEMS = (TOO_MANY, TOO_FEW, EMPTIED, RULED_OUT)
LARGEST_HIDDEN_K = 1024  # that is looked for as a filter's unstated default
HIDDEN_K_GUESSES = 5
OFFSET_REMEDY = say(
    "Give the kernel the view's own start and strides, or pass `logits.clone(memory_format=torch.contiguous_format)`."
    " `.contiguous()` does not help: it returns a view with a storage offset unchanged."
)
Rule = Callable[[FilterCase, int], ExactFilter]


class WrongRow(NamedTuple):
    case: FilterCase
    row: int
    problem: str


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
        """The wrong rows that come out otherwise on a contiguous copy."""
        hurt = []
        for row, (strided, plain) in enumerate(zip(self.rows, self.plain)):
            if self.trial.outcome.draws is not None:  # two runs draw different tokens anyway
                differs = plain.state != "wrong"
            else:
                differs = (strided.kept, strided.problem) != (plain.kept, plain.problem)
            if strided.state == "wrong" and differs:
                hurt.append(row)
        return hurt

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
    faulty = [item for item in judged if item.has_layout_fault]
    if not faulty:
        return []
    hurt = [item for item in faulty if item.hurt_by_layout]
    wrong_rows = sum(len(item.hurt_by_layout) for item in hurt)
    cured_rows = sum(item.plain[row].state != "wrong" for item in hurt for row in item.hurt_by_layout)
    stray_writes = sum(item.trial.outcome.stray_writes for item in faulty)
    sentences = []
    if wrong_rows:
        layouts = dict.fromkeys(LAYOUTS_IN_WORDS[item.trial.case.layout] for item in hurt)
        sentences.append(
            say(
                "The filter gets {wrong} wrong when the logits are {layouts}. With a contiguous copy of the same"
                " values, {cured} of them are right.",
                wrong=count(wrong_rows, "row"),
                layouts=say(", or ").join(layouts),
                cured=say("all") if cured_rows == wrong_rows else say("{:,}", cured_rows),
            )
        )
    if stray_writes:
        sentences.append(say("The filter overwrote {} in the memory around the logits.", count(stray_writes, "value")))
    found = cause("layout", "confirmed" if cured_rows or stray_writes else "suspected", paragraph(*sentences))
    if any(item.trial.case.geometry.offset for item in hurt):
        return [replace(found, remedy=OFFSET_REMEDY)]
    return [found]


def _top_p_first(case: FilterCase, row: int) -> ExactFilter:
    return ExactFilter(case.logits[row], *case.settings_of(row), p_first=True)


def _with_hidden_k(hidden: int, also_when_off: bool, case: FilterCase, row: int) -> ExactFilter:
    """A default for k in requests that have none, and perhaps also in rows that turn top-k off."""
    stated, p = case.settings_of(row)
    is_defaulted = case.k is None or (also_when_off and not stated)
    return ExactFilter(case.logits[row], hidden if is_defaulted else stated, p)


def _likely_hidden_ks(judged: list[JudgedTrial]) -> list[int]:
    """Each row that had no k and keeps too few tokens votes for every k that would give its count."""
    votes: Counter[int] = Counter()
    for item in judged:
        for row, verdict in enumerate(item.plain):
            stated_k, _ = item.trial.case.settings_of(row)
            if verdict.problem == TOO_FEW and stated_k is None:
                exact = as_stated(item.trial.case, row)
                mass_by_k = exact.sums[1 : LARGEST_HIDDEN_K + 1]
                kept_by_k = np.searchsorted(exact.sums, (exact.p or 1) * mass_by_k).clip(1)
                votes.update((np.flatnonzero(kept_by_k == verdict.kept) + 1).tolist())
    return [k for k, _ in votes.most_common(HIDDEN_K_GUESSES)]


def _rules(judged: list[JudgedTrial]) -> Iterator[tuple[str, Sentence, Rule]]:
    """Other filters that the path might implement: the cause, what the filter does, and its rule."""
    yield "filter-order", say("applies top-p before top-k"), _top_p_first
    for k in _likely_hidden_ks(judged):
        for also_when_off in (False, True):
            yield "defaults", say("applies top-k {} when no k is given", k), partial(_with_hidden_k, k, also_when_off)


def _fits(judged: list[JudgedTrial], rule: Rule) -> bool:
    worst_first = sorted(judged, key=lambda item: item.state != "wrong")  # a wrong rule then fails at once
    return all(
        verdict.state != "wrong"
        for item in worst_first
        for verdict in judge_rows(item.trial.case, item.plain_outcome, item.edge, rule)
    )


def filter_causes(judged: list[JudgedTrial]) -> list[Cause]:
    """For rows that are wrong in a contiguous layout too."""
    wrong = [
        WrongRow(item.trial.case, row, verdict.problem)
        for item in judged
        for row, verdict in enumerate(item.plain)
        if verdict.state == "wrong"
    ]
    if not any(each.problem in COUNT_PROBLEMS for each in wrong):
        return []
    for name, action, rule in _rules(judged):
        if _fits(judged, rule):
            detail = say(
                "The filter {}. An exact filter that does the same agrees with it on every tested row, including the"
                " {}.",
                action,
                count(len(wrong), "wrong row"),
            )
            explained_cases = {each.case for each in wrong}
            return [cause(name, "confirmed" if len(explained_cases) > 1 else "suspected", detail)]
    return [_miscount_cause(wrong, {item.trial.case.temperature for item in judged})]


def _miscount_cause(wrong: list[WrongRow], tested_temperatures: set[float]) -> Cause:
    groups: defaultdict[tuple[Sentence, str], list[FilterCase]] = defaultdict(list)
    for case, row, problem in wrong:
        if problem in COUNT_PROBLEMS:
            filters = say(" combined with ").join(map(Public, active_filters(case, row)))
            groups[filters or say("the filter, even when turned off,"), problem].append(case)
    detail = paragraph(
        *(_miscount_in_words(*kind, cases, tested_temperatures) for kind, cases in groups.items()),
        say(
            "Memory layout plays no part. Applying top-p before top-k, or a hidden default for k, does not explain it."
        ),
    )
    # Tokens out of order mean that something else is broken, and the wrong counts may be only its symptom.
    is_in_order = all(each.problem in (TOO_MANY, TOO_FEW, EMPTIED) for each in wrong)
    return cause("filter-mass", "confirmed" if is_in_order else "suspected", detail)


def _miscount_in_words(
    filters: Sentence, problem: str, cases: list[FilterCase], tested_temperatures: set[float]
) -> Sentence:
    """`cases` has an entry for each wrong row."""
    temperatures = [say("{:g}", value) for value in sorted({case.temperature for case in cases})]
    if len(temperatures) == 1:
        when = say("temperature {}", temperatures[0])
    elif len(temperatures) == len(tested_temperatures):
        when = say("every tested temperature")
    else:
        when = say("temperatures {}", listing(temperatures))
    return say("At {}, {} {} ({}).", when, filters, PROBLEMS_IN_WORDS[problem], count(len(cases), "row"))


def ties_cause(judged: list[JudgedTrial]) -> list[Cause]:
    tied = sum(row.state == "ties" for item in judged for row in item.plain)
    if not tied:
        return []
    detail = say(
        "In {}, several tokens at the cut-off are equally likely, and the filter chooses among them differently from"
        " the exact filter.",
        count(tied, "row"),
    )
    return [cause("ties", "confirmed", detail)]
