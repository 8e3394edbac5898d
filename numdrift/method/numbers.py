"""Fit a number of the model, such as a config field, to an engine's values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from numdrift.method.edits import Edit, Hypothesis, Number
from numdrift.method.probe import Probe

WORTH_FITTING = 0.4  # the correlation between the error and the effect of a value on the grid
FAR_APART = 20
NO_DIRECTION = 0.02
MOST_STEPS = 14
MOST_IDLE_STEPS = 3
HOPELESS = 0.9  # of the error; a fit that stalls above this is given up
AS_GOOD = 1.02  # a shorter decimal is preferred if it fits this well

Replay = Callable[[Edit], np.ndarray | None]


def may_fit(probes: Sequence[Probe], numbers: Sequence[Number], rest: Hypothesis) -> list[Number]:
    """Those whose effect has something to do with the error, on each probe in turn. The last has all entries.

    The values of all numbers are replayed together, which costs far less. Only promising ones go on to the next probe.
    """

    def tried(number: Number, values: list[float]) -> list[Hypothesis]:
        return [(*rest, number.edit(_valid(number, value))) for value in values]

    def replay_all(probe: Probe, groups: Iterable[list[Hypothesis]]) -> None:
        probe.output.replay_all([own for group in groups for own in group], probe.entries)

    free = {at: own for at, own in enumerate(numbers) if not any(map(own.edit(own.own).clashes_with, rest))}
    waiting = {at: tried(own, _extremes(own)) for at, own in free.items()}  # no effect has shown yet
    promising: dict[int, list[Hypothesis]] = {}
    for probe in probes:
        if not (waiting or promising) or (plain := probe.replay(rest)) is None:
            return []
        replay_all(probe, [*waiting.values(), *promising.values()])
        for at in [at for at in waiting if not all(probe.distance(rest, own) <= probe.noise for own in waiting[at])]:
            promising[at] = tried(free[at], _first_values(free[at]))
            del waiting[at]
        replay_all(probe, promising.values())
        kept = {at: [own for own in group if _follows(probe, own, rest, plain)] for at, group in promising.items()}
        promising = {at: group for at, group in kept.items() if group}
    return [free[at] for at in sorted(promising)]


def _follows(probe: Probe, hypothesis: Hypothesis, rest: Hypothesis, plain: np.ndarray) -> bool:
    values = probe.replay(hypothesis)
    if values is None or probe.distance(rest, hypothesis) <= probe.noise:
        return False
    return abs(_cosine((values - plain).ravel(), (probe.reported - plain).ravel())) >= WORTH_FITTING


def _extremes(number: Number) -> list[float]:
    return [number.own * factor for factor in (number.grid[0], number.grid[-1])]


def _first_values(number: Number) -> list[float]:
    return [*number.guesses, *(number.own * factor for factor in number.grid)]


def _valid(number: Number, value: float) -> float:
    return max(1, round(value)) if number.whole else float(value)


def fitted(probe: Probe, number: Number, rest: Hypothesis = (), target: np.ndarray | None = None) -> Edit | None:
    """The value that comes closest to the engine, or to `target`. None if the number has nothing to do with it."""

    def replay(item: Edit) -> np.ndarray | None:
        values = probe.replay((*rest, item))
        return None if values is None else values.ravel()

    plain = probe.replay(rest)
    if plain is None or any(map(number.edit(number.own).clashes_with, rest)):
        return None
    wanted = probe.reported if target is None else target
    value = _best_value(number, replay, plain.ravel(), wanted.ravel(), probe.noise)
    return None if value is None else replace(number.edit(value), is_fitted=True, number=number)


def _best_value(number: Number, replay: Replay, plain: np.ndarray, target: np.ndarray, noise: float) -> float | None:
    seen: dict[float, np.ndarray] = {number.own: plain}

    def misfit(value: float) -> float:
        value = _valid(number, value)
        if value not in seen and (values := replay(number.edit(value))) is not None:
            seen[value] = values
        return float(np.abs(seen[value] - target).mean()) if value in seen else np.inf

    for value in _first_values(number):
        misfit(value)
    effects = [values - plain for values in seen.values() if np.abs(values - plain).max() > noise]
    if max((abs(_cosine(effect, target - plain)) for effect in effects), default=0) < WORTH_FITTING:
        return None
    idle = 0
    for _ in range(MOST_STEPS):
        before = min(map(misfit, list(seen)))
        for value in _next_values(seen, min(seen, key=misfit), target, number.whole):
            misfit(value)
        idle = idle + 1 if min(map(misfit, list(seen))) * AS_GOOD > before else 0
        if idle and not number.whole and min(map(misfit, list(seen))) > HOPELESS * misfit(number.own):
            return None
        if idle == MOST_IDLE_STEPS:
            break
    best = min(seen, key=misfit)
    short = (float(f"{best:.{digits}g}") for digits in (1, 2, 3, 4, 6))
    best = next((value for value in short if misfit(value) <= AS_GOOD * misfit(best)), best)
    return None if best == number.own else round(best) if number.whole else best


def _next_values(seen: dict[float, np.ndarray], best: float, target: np.ndarray, whole: bool) -> list[float]:
    """Secant steps from the best value, along the line to each neighbour. A jump may lie on one of them."""
    left, steps = target - seen[best], []
    # A value that changes next to nothing shows no direction.
    others = [value for value in seen if np.linalg.norm(seen[value] - seen[best]) > NO_DIRECTION * np.linalg.norm(left)]
    below, above = [value for value in others if value < best], [value for value in others if value > best]
    for other in filter(None, (max(below, default=0), min(above, default=0))):
        direction = seen[other] - seen[best]
        share = float(left @ direction / (direction @ direction))
        steps.append(best * (other / best) ** np.clip(share, -2, 0.9))
        if 0 < share < 1 and not 1 / FAR_APART < other / best < FAR_APART:  # an epsilon acts in proportion
            steps.append(best + share * (other - best))
    if whole:  # a window or a count acts in jumps, so its next values are tried too
        return [*steps, best - 1, best + 1] if best < 1000 else steps
    return [step for step in steps if abs(step / best - 1) > 1e-7]


def _cosine(one: np.ndarray, other: np.ndarray) -> float:
    return float(one @ other / (np.linalg.norm(one) * np.linalg.norm(other) or np.inf))
