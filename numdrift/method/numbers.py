"""Fit a number of the model, such as a config field, to an engine's values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from numdrift.method.edits import Edit, Hypothesis, Number
from numdrift.method.probe import Probe

WORTH_FITTING = 0.4  # the correlation between the error and the effect of a value on the grid
FAR_APART = 20
NO_DIRECTION = 0.02
MOST_STEPS = 14
MOST_IDLE_STEPS = 3
AS_GOOD = 1.02  # a shorter decimal is preferred if it fits this well

Replay = Callable[[Edit], np.ndarray | None]


def fitted(probe: Probe, number: Number, rest: Hypothesis = (), target: np.ndarray | None = None) -> Edit | None:
    """The value that comes closest to the engine, or to `target`. None if the number has nothing to do with it."""

    def replay(item: Edit) -> np.ndarray | None:
        values = probe.replay((*rest, item))
        return None if values is None else values.ravel()

    plain = probe.replay(rest)
    if plain is None or any(map(number.edit(number.own).clashes_with, rest)):
        return None
    wanted = probe.reported if target is None else target
    value = _best_value(number, replay, plain.ravel(), wanted.ravel())
    return None if value is None else replace(number.edit(value), is_fitted=True, number=number)


def _best_value(number: Number, replay: Replay, plain: np.ndarray, target: np.ndarray) -> float | None:
    seen: dict[float, np.ndarray] = {number.own: plain}

    def misfit(value: float) -> float:
        value = max(1, round(value)) if number.whole else float(value)
        if value not in seen and (values := replay(number.edit(value))) is not None:
            seen[value] = values
        return float(np.abs(seen[value] - target).mean()) if value in seen else np.inf

    extremes = [number.own * factor for factor in (number.grid[0], number.grid[-1])]
    if [misfit(value) for value in extremes] == [misfit(number.own)] * 2:  # it has no effect here
        return None
    for value in (*number.guesses, *(number.own * factor for factor in number.grid)):
        misfit(value)
    if max(abs(_cosine(values - plain, target - plain)) for values in seen.values()) < WORTH_FITTING:
        return None
    idle = 0
    for _ in range(MOST_STEPS):
        before = min(map(misfit, list(seen)))
        for value in _next_values(seen, min(seen, key=misfit), target, number.whole):
            misfit(value)
        idle = idle + 1 if min(map(misfit, list(seen))) * AS_GOOD > before else 0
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
