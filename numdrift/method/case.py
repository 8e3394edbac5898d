"""An output under investigation, and the screens on which edits are tried."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from numdrift.method.calibration import Cost
from numdrift.method.edits import Edit, Hypothesis, Number, with_edit
from numdrift.method.fit import Component, Entries, Fit, Output
from numdrift.method.numbers import fitted, may_fit
from numdrift.method.probe import Probe
from numdrift.records.progress import paced

Kind = TypeVar("Kind", bound=Output)

FINALISTS = 8
SHORTLIST = 12
SCAN_POINTS = 7
REPLAYED_AT_ONCE = 32


@dataclass(frozen=True)
class Suspects:
    """What the engine is known or feared to have in place of the reference's."""

    config: dict[str, Any] = field(default_factory=dict)
    checkpoints: tuple[tuple[str, ...], ...] = ()  # name and revision
    adapters: tuple[str, ...] = ()  # folders
    prompts: tuple[str, ...] = ()
    rewirings: tuple[dict[str, Any], ...] = ()  # that fit the first wrong stage of a trace
    is_own_code: bool = False
    cached: tuple[tuple[int, ...], ...] = ()  # by row, how many tokens may have come from a prefix cache


@dataclass(frozen=True)
class Family:
    """Proposes edits, or numbers to fit, for any kind of output whose model has the components that it `needs`."""

    propose: Callable[[Screen[Any]], Iterable[Edit | Number]]
    needs: tuple[Component, ...] = ()
    cost: Cost = Cost.LOW
    costs: Mapping[str, Cost | None] = field(default_factory=dict, hash=False)  # by kind, if not `cost`; None: never
    guesses: bool = False  # it proposes so many edits that some will lower any error
    comes_last: bool = False  # of two edits that fit equally well, any other family's is named, even a fitted one
    imitates: str = ""  # a cheaper cause, which is not taken before this family has been tried too


@dataclass(frozen=True)
class Detector:
    """For a fault that is no edit. It returns a fit with the floor raised or the rows reordered, or else None.

    A low cost runs after every move, a high one when no move helps, and the highest after all cheap moves.
    """

    detect: Callable[[Case[Any], Fit], Fit | None]
    cost: Cost = Cost.LOW


@dataclass
class Case(Generic[Kind]):
    output: Kind
    families: Sequence[Family] = ()  # of two edits that fit equally well, that of the earlier family is named
    detectors: Sequence[Detector] = ()
    suspects: Suspects = field(default_factory=Suspects)
    stage: Output | None = None  # the engine's first wrong stage, where an edit costs a fraction of a pass
    used: list[int] = field(default_factory=list)  # the entries that have chosen edits
    screens: dict[Hypothesis, Screen[Kind]] = field(default_factory=dict)
    ran: dict[Edit, bool] = field(default_factory=dict)  # each edit that was put in, and whether the model could run it
    found_in: dict[Edit, Cost] = field(default_factory=dict)

    @property
    def held_out(self) -> np.ndarray:
        """By entry, whether neither its row nor a copy of it has played a part in choosing."""
        output = self.output
        seen = output.entries_of(output.row_of[self.used])
        return output.judged & ~np.isin(output.originals, output.originals[seen])

    @property
    def usable_families(self) -> list[Family]:
        return [family for family in self.families if self.output.components.issuperset(family.needs)]

    def families_of(self, cost: Cost) -> list[Family]:
        return [family for family in self.usable_families if family.costs.get(self.output.kind, family.cost) is cost]

    def screen(self, fit: Fit, entries: Entries | None = None) -> Screen[Kind]:
        """For edits on top of the fit's. Its entries are no longer held out."""
        if fit.hypothesis not in self.screens:
            chosen = self.output.choose(fit, self.held_out) if entries is None else entries
            self.used = list(dict.fromkeys([*self.used, *chosen.tolist()]))
            floor = self.output.screening_floor(fit)
            on_all = Probe(self.output, np.array(sorted(self.used)), floor, fit.hypothesis)
            self.screens[fit.hypothesis] = Screen(self, fit, self.output.rows_of(chosen), on_all)
        return self.screens[fit.hypothesis]


@dataclass
class Screen(Generic[Kind]):
    """What a family needs to propose edits: the hypothesis so far, and a few rows that it fails on."""

    case: Case[Kind]
    fit: Fit
    rows: list[int]
    on_all: Probe  # every entry that has been used so far, so that an edit cannot spoil what an earlier one mended
    stage: Probe | None = None
    trials: dict[Edit, float] = field(default_factory=dict)  # each edit with an effect, and the ratio that it leaves
    tried: list[Family] = field(default_factory=list)
    lost: set[Edit] = field(default_factory=set)  # trials that were dropped after a glimpse, which gave their ratio

    @property
    def output(self) -> Kind:
        return self.case.output

    @property
    def hypothesis(self) -> Hypothesis:
        return self.fit.hypothesis

    @cached_property
    def standing(self) -> float:
        """The ratio without any further edit."""
        return self.on_all.ratio(self.hypothesis)

    @cached_property
    def probe(self) -> Probe:
        """The cheapest that can rank edits."""
        return self.on(self.rows[:2])

    @cached_property
    def glimpse(self) -> Probe | None:
        entries = None if self.stage else self.output.glimpse(self.fit, self.on_all.entries)
        return None if entries is None else replace(self.on_all, entries=entries)

    @property
    def probes(self) -> list[Probe]:
        """The cheaper first."""
        return [self.glimpse, self.probe] if self.glimpse else [self.probe]

    def on(self, rows: Sequence[int]) -> Probe:
        """These rows, or all of the screen's where so few would tell too little."""
        return self.stage or self._only(rows if self.output.calibration.one_row_tells else self.rows)

    def _only(self, rows: Sequence[int]) -> Probe:
        return replace(self.on_all, entries=np.intersect1d(self.on_all.entries, self.output.entries_of(rows)))

    def ratios(self, probe: Probe, edits: Iterable[Edit]) -> Iterator[tuple[Edit, float]]:
        """What each edit leaves, on top of the hypothesis."""
        waiting = list(dict.fromkeys(edits))
        for first in paced(range(0, len(waiting), REPLAYED_AT_ONCE), "groups of changes tried"):
            some = waiting[first : first + REPLAYED_AT_ONCE]
            for item, ratio in zip(some, probe.ratios([with_edit(self.hypothesis, item) for item in some])):
                self.case.ran[item] = self.case.ran.get(item, False) or ratio < np.inf
                yield item, ratio

    def best(self, edits: Iterable[Edit], keep: int = 1, rows: Sequence[int] | None = None) -> list[Edit]:
        """The `keep` best of many edits, tried on one row unless `rows` says otherwise."""

        def ranked(probe: Probe, candidates: list[Edit]) -> list[Edit]:
            ratios = dict(self.ratios(probe, candidates))
            return sorted((item for item in ratios if ratios[item] < np.inf), key=ratios.__getitem__)

        candidates = list(edits)
        if len(candidates) > 2 * SHORTLIST and not (self.output.calibration.one_row_tells or self.stage):
            shortlist = ranked(self.glimpse or self._only(self.rows[:2]), candidates)[:SHORTLIST]
            candidates = [item for item in candidates if item in shortlist]
        if self.glimpse and not (candidates := self._contenders(first := candidates)[0]):
            return ranked(self.glimpse, first)[:keep]
        return ranked(self.on(rows or self.rows[:1]), candidates)[:keep]

    def scan(self, make: Callable[[int], Edit], low: int, high: int, row: int) -> int | None:
        """The best value from `low` to `high`, closing in from a coarse geometric grid."""
        found: dict[int, float] = {}
        while low <= high:
            grid = np.unique(np.geomspace(low, high, SCAN_POINTS).round().astype(int)).tolist()
            values = list(range(low, high + 1)) if high - low < SCAN_POINTS else grid
            ratios = dict(self.ratios(self.on([row]), map(make, values)))
            found |= {value: ratios[make(value)] for value in values}
            best = min(found, key=found.__getitem__)
            if found[best] <= 1 and self.fit.precision == "float32":
                break  # an exact hit
            low = max((value for value in found if value < best), default=best - 1) + 1
            high = min((value for value in found if value > best), default=best + 1) - 1
            if all(value in found for value in range(low, high + 1)):
                break
        return min(found, key=found.__getitem__) if found and min(found.values()) < np.inf else None

    def try_out(self, families: Iterable[Family], cost: Cost) -> None:
        """Adds the edits of those families to the `trials`."""
        for_the_first_time = [family for family in families if family not in self.tried]
        proposed = self._proposals(for_the_first_time)
        if not np.array_equal(self.probe.entries, self.on_all.entries):
            proposed = iter([self._finalists([item for some in proposed for item in some])])
        for edits in proposed:
            self.record(edits, cost)
        self.tried += for_the_first_time

    def try_at_stage(self, stage: Output, cost: Cost) -> None:
        """Only the edits that help at the engine's first wrong stage get a whole pass."""
        probe = Probe(stage, stage.entries, np.ones(len(stage.entries)))
        enough = probe.ratio(self.hypothesis) / self.output.calibration.gain
        for edits in replace(self, stage=probe)._proposals(self.case.families_of(cost)):
            self.record([item for item, ratio in self.ratios(probe, edits) if ratio <= enough], cost)

    def record(self, edits: Iterable[Edit], cost: Cost) -> None:
        contenders, lost = self._contenders(list(edits))
        for item, ratio in lost.items():
            self.trials.setdefault(item, ratio)
            self.case.found_in.setdefault(item, cost)
        self.lost |= lost.keys()
        for item, ratio in self.ratios(self.on_all, contenders):
            if ratio < np.inf and self.on_all.tells_apart(self.hypothesis, with_edit(self.hypothesis, item)):
                self.trials[item] = ratio
                self.case.found_in.setdefault(item, cost)

    def _contenders(self, edits: list[Edit]) -> tuple[list[Edit], dict[Edit, float]]:
        """Those that can still win after a glimpse, and for each of the others the ratio that it would about leave."""
        if self.glimpse is None:
            return edits, {}
        # Rounding all weights takes longer than running them on a few tokens, so a glimpse would save nothing.
        ratios = dict(self.ratios(self.glimpse, [item for item in edits if "weights" not in item.fields]))
        can_win = self.glimpse.can_win([with_edit(self.hypothesis, item) for item in ratios], self.hypothesis)
        scale, least = self.standing / self.glimpse.ratio(self.hypothesis), self.standing / self.output.calibration.gain
        lost = {item: max(ratios[item] * scale, least) for item, can in zip(ratios, can_win) if not can}
        return [item for item in edits if item not in lost and ratios.get(item, 0) < np.inf], lost

    def _proposals(self, families: Sequence[Family]) -> Iterator[list[Edit]]:
        """The edits as they are, and then those whose value had to be fitted."""
        proposed = [
            (item, family.guesses) for family in families if not family.comes_last for item in family.propose(self)
        ]
        edits = [replace(item, is_guess=is_guess) for item, is_guess in proposed if isinstance(item, Edit)]
        yield [item for item in edits if item not in self.hypothesis]
        numbers = may_fit(self.probes, [item for item, _ in proposed if isinstance(item, Number)], self.hypothesis)
        found = (fitted(self.probe, number, self.hypothesis) for number in paced(numbers, "numbers fitted"))
        last = [item for family in families if family.comes_last for item in family.propose(self)]
        yield [replace(item, is_guess=True) for item in (*found, *last) if isinstance(item, Edit)]

    def _finalists(self, edits: list[Edit]) -> list[Edit]:
        """The most promising on a few rows, in their order."""
        probe, hypothesis = self.probe, self.hypothesis
        ratios = {item: ratio for item, ratio in self.ratios(probe, edits) if ratio < np.inf}
        acting = [item for item in ratios if probe.tells_apart(hypothesis, with_edit(hypothesis, item))]
        acting.sort(key=ratios.__getitem__)
        good_guess = probe.ratio(hypothesis) / self.output.calibration.gain_of_a_guess
        leading = [item for item in acting if not item.is_guess or ratios[item] < good_guess][:FINALISTS]
        best_of_cause = {item.cause: item for item in reversed(acting) if not item.is_guess}
        # An edit that leaves these rows alone costs little, and may be the one that the others need.
        idle = [item for item in ratios if item not in acting and not (item.by_row or item.is_guess)]
        finalists = {*leading, *best_of_cause.values(), *idle}
        return [item for item in ratios if item in finalists]
