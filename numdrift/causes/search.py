"""Find the hypothesis that reproduces the engine: add, replace or drop one edit at a time."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from numdrift.causes import quantization, rows
from numdrift.causes.case import Case, Fit
from numdrift.causes.catalogue import Cost, Family, families_of
from numdrift.causes.edits import Edit, Hypothesis, with_edit, without
from numdrift.causes.noise import Noise
from numdrift.causes.order import better_order
from numdrift.causes.precision import lower_precision
from numdrift.causes.running_sum import running_sum
from numdrift.causes.screen import Screen
from numdrift.measure.verdict import median

MOST_MOVES = 8
FINALISTS = 8
GAIN = 0.04  # in mean log error; less is chance


@dataclass
class Explanation:
    fit: Fit
    noise: Noise | None = None
    order: np.ndarray | None = None  # for each text, the row that held its vector
    first_round: dict[Edit, float] = field(default_factory=dict)  # each single edit's error over the floor
    unedited: float = np.nan  # the same for no edit, on the same texts

    @property
    def final(self) -> Fit:
        return self.noise.fit if self.noise else self.fit


def has_sound_floor(case: Case, explanation: Explanation) -> bool:
    """Whether the floor is the stated dtype's, or one that a proven rounding fault has raised."""
    return explanation.noise.proven if explanation.noise else explanation.fit.precision == case.precision


def is_solved(case: Case, explanation: Explanation) -> bool:
    fit = explanation.final
    return not len(fit.failing) and bool(np.isfinite(fit.ratios).any()) and has_sound_floor(case, explanation)


def choose_rows(case: Case, fit: Fit, stated_floor: np.ndarray, most: int = 4) -> list[int]:
    """A few failing texts, short where possible. At least half of those not yet used are left to confirm with."""
    ratios = fit.ratios if len(fit.failing) else fit.errors / stated_floor
    ratios = np.minimum(np.where(np.isnan(ratios) & np.isinf(fit.errors), np.inf, ratios), 1e12)
    failing = np.flatnonzero(ratios > fit.limits.rounding)
    failing = failing if len(failing) else np.flatnonzero(case.judged)
    ratios = np.nan_to_num(ratios, nan=1)
    fresh = len(case.distinct(failing[case.held_out[failing]]))
    budget = max(fresh // 2, int(case.held_out[failing].all()))
    cost = np.maximum(case.lengths, 16) + 4 * np.maximum(12 - case.lengths, 0)  # very short texts show little
    mild = failing[ratios[failing] <= np.quantile(ratios[failing], 0.6)]
    by_cost = failing[np.argsort(cost[failing], kind="stable")]
    preferred = [
        mild[cost[mild].argmin()],  # where there are two faults, this one most likely has just one
        failing[(ratios[failing] / np.sqrt(cost[failing])).argmax()],
        by_cost[len(by_cost) * 2 // 3],
        *by_cost,
    ]
    chosen: list[int] = []
    held_out = case.held_out
    for row in map(int, preferred):
        if len(chosen) < most and case.originals[row] not in case.originals[chosen]:
            if held_out[row] and budget > 0:
                budget -= 1
                case.used.append(row)
                held_out = case.held_out
            if not held_out[row]:
                chosen.append(row)
    return chosen


def ranked_moves(screen: Screen, families: tuple[Family, ...]) -> tuple[dict[Edit, float], float]:
    """The most promising edits with their scores on every text used so far, and the score without any."""
    case, hypothesis = screen.case, screen.hypothesis
    edits = [e for e in dict.fromkeys(e for family in families for e in family(screen)) if e not in hypothesis]
    first = screen.rows[:2]
    standing = screen.scores([hypothesis], first)[0]
    rough = dict(zip(edits, screen.scores([with_edit(hypothesis, e) for e in edits], first)))
    order = sorted((e for e in edits if rough[e] < np.inf), key=rough.__getitem__)
    changing = [e for e in order if abs(rough[e] - standing) > 1e-9]
    best_of_cause = {e.cause: e for e in reversed(changing)}
    # An edit that leaves the first texts alone costs little, and may be the one that the others need.
    idle = [e for e in order if e not in changing and not e.by_row]
    finalists = list(dict.fromkeys([*changing[:FINALISTS], *best_of_cause.values(), *idle]))
    scores = screen.scores([hypothesis, *(with_edit(hypothesis, e) for e in finalists)], case.used)
    ranked = sorted(zip(finalists, scores[1:].tolist()), key=lambda item: round(item[1], 3))
    return {e: score for e, score in ranked if abs(score - scores[0]) > 1e-9}, float(scores[0])


class Search:
    def __init__(self, case: Case) -> None:
        self.case = case
        self.order: np.ndarray | None = None
        self.root = self._assess(())
        self.stated_floor = case.floor((), case.precision, self.root.errors)

    def _assess(self, hypothesis: Hypothesis) -> Fit:
        case = self.case
        fit = case.assess(hypothesis)
        if (order := better_order(case, fit)) is not None:
            case.reorder(order)
            self.order = order if self.order is None else self.order[order]
            return case.assess(hypothesis)
        return fit

    def _explained(self, fit: Fit, with_sum: bool = True) -> Explanation:
        """The fit, with the rounding fault that accounts for what is left, if one does."""
        plain = Explanation(fit)
        if is_solved(self.case, plain) or not np.isfinite(fit.errors[self.case.judged]).all():
            return plain
        lower = Explanation(fit, lower_precision(self.case, fit))
        if is_solved(self.case, lower) or not with_sum:
            return lower
        summed = running_sum(self.case, fit)
        return Explanation(fit, summed) if summed else lower

    def strict(self, fit: Fit) -> Fit:
        """The fit against the stated dtype's floor, even if the errors fit a coarser one."""
        case = self.case
        return replace(fit, floor=case.floor(fit.hypothesis, case.precision, fit.errors), precision=case.precision)

    def reduced(self, explanation: Explanation, kept: Hypothesis) -> Explanation:
        simpler = self._explained(self.case.assess(kept))
        return replace(explanation, fit=simpler.fit, noise=simpler.noise)

    def with_quantization(self, explanation: Explanation) -> Explanation:
        """Quantized activations, if they show, with the edits so far or in place of them."""
        if is_solved(self.case, explanation) or (explanation.noise and explanation.noise.proven):
            return explanation
        others = tuple(item for item in explanation.fit.hypothesis if item.slot != "quantization")
        found = []
        for hypothesis in dict.fromkeys([others, ()]):
            fit = self.strict(self.case.assess(hypothesis))
            if fault := quantization.dynamic_quantization(self.case, fit):
                found.append(replace(explanation, fit=fit, noise=fault))
                if fault.proven:
                    return found[-1]
        # Weights alone that reproduce some texts are better evidence than a direction.
        is_better = others != explanation.fit.hypothesis and median(explanation.fit.ratios) < 1
        return found[0] if found and not is_better else explanation

    def screen(self, fit: Fit) -> Screen:
        chosen = choose_rows(self.case, fit, self.stated_floor)
        floor = fit.floor if fit.precision == self.case.precision else np.fmin(fit.floor, self.stated_floor)
        return Screen(self.case, fit, chosen, floor)

    def run(self) -> Explanation:
        best = self._explained(self.root)
        screen = self.screen(self.root)
        moves, standing = ranked_moves(screen, families_of(Cost.LOW))
        screened = list(self.case.used)
        only_copies = rows.copied_rows(self.case, self.root)[1] == 1
        if not is_solved(self.case, best) and not only_copies:
            first_edits = [e for e, score in moves.items() if score < standing - GAIN]
            best = self._descend(with_edit((), first_edits[0]) if first_edits else None, best, costly=False)
            # The best first edit may only imitate two others, so the second best is tried too.
            for first_edit in [e for e in first_edits if e.cause != first_edits[0].cause][:1]:
                if not is_solved(self.case, best):
                    best = self._better(best, self._descend((first_edit,), best, costly=False))
            if is_solved(self.case, quantized := self.with_quantization(best)):
                best = quantized
            else:
                best = self._better(best, self._descend(best.fit.hypothesis, best, costly=True))
            best = self._confined(best)
        if self.order is not None and (self.order == np.arange(len(self.order))).all():
            self.order = None
        # Score each edit that was found alone, on the same texts as the others, so that they can be compared.
        found = best.fit.hypothesis
        moves = dict(zip(found, screen.scores([(e,) for e in found], screened).tolist())) | moves
        first_round = {e: float(np.exp(score)) for e, score in moves.items()}
        return replace(best, order=self.order, first_round=first_round, unedited=float(np.exp(standing)))

    def _better(self, one: Explanation, other: Explanation) -> Explanation:
        def badness(explanation: Explanation) -> tuple[bool, float]:
            errors = np.clip(explanation.fit.errors, self.stated_floor, 4)
            size = float(np.nanmean(np.log(errors))) + GAIN * len(explanation.fit.hypothesis)
            return not is_solved(self.case, explanation), size

        return min(one, other, key=badness)

    def _descend(self, start: Hypothesis | None, fallback: Explanation, costly: bool) -> Explanation:
        if start is None:
            return fallback
        tiers = [families_of(Cost.HIGH), families_of(Cost.HIGHEST)] if costly else []
        current, settled = self._explained(self._assess(start), with_sum=False), costly
        for _ in range(MOST_MOVES):
            if is_solved(self.case, current):
                self.case.matching = current.fit.hypothesis
                return self._pruned(current)
            screen = self.screen(current.fit)
            move = None if settled else self._move(screen, families_of(Cost.LOW))
            while move is None and tiers:
                move = self._move(screen, tiers.pop(0))
            if move is None:
                break
            current, settled = self._explained(self._assess(move), with_sum=False), False
        return self._pruned(self._explained(current.fit)) if current.fit.hypothesis else fallback

    def _move(self, screen: Screen, families: tuple[Family, ...]) -> Hypothesis | None:
        moves, standing = ranked_moves(screen, families)
        hypothesis, used = screen.hypothesis, self.case.used
        options = [without(hypothesis, old) for old in hypothesis]
        for new in list(moves)[:FINALISTS]:  # a new edit may also replace one that only imitated it
            options += [
                with_edit(rest, new) for rest in (hypothesis, *(without(hypothesis, old) for old in hypothesis))
            ]
        options = list(dict.fromkeys(options))
        if not options:
            return None
        scores = screen.scores(options, used) + GAIN * np.array([len(option) - len(hypothesis) for option in options])
        return options[int(scores.argmin())] if scores.min() < standing - GAIN / 2 else None

    def _pruned(self, explanation: Explanation) -> Explanation:
        """Drop edits that a solved hypothesis does not need."""
        if not is_solved(self.case, explanation):
            return explanation
        final, used = explanation.final, self.case.used
        for item in final.hypothesis:
            rest = without(final.hypothesis, item)
            errors = self.case.misfit(self.case.replay(rest, used), used)
            if not (errors / final.floor[used] > final.limits.rounding).any():
                simpler = self._explained(self.case.assess(rest))
                if is_solved(self.case, simpler):
                    return self._pruned(simpler)
        return explanation

    def _confined(self, explanation: Explanation) -> Explanation:
        """Some faults affect only some texts, such as those batched without padding."""
        fit, root = explanation.fit, self.root
        if is_solved(self.case, explanation) or len(fit.hypothesis) > 1 or not 0 < len(root.failing) < len(root.errors):
            return explanation
        screen = self.screen(root)
        for candidate in list(ranked_moves(screen, families_of(Cost.LOW))[0])[:1]:
            if screen.scores([(candidate,)], screen.rows)[0] < np.log(root.limits.rounding):
                share = f", but only for {len(root.failing)} of {len(root.errors)} texts"
                confined = replace(candidate, only=frozenset(root.failing.tolist()), action=candidate.action + share)
                attempt = Explanation(self.case.assess((confined,)))
                if is_solved(self.case, attempt) and median(attempt.fit.ratios) < root.limits.rounding:
                    return attempt
        return explanation
