"""The figure of a bias under the floor."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from numdrift.causes.bias_finding import BiasCheck
from numdrift.compare.logprobs.comparison import LogprobComparison
from numdrift.compare.measurement import Measurement
from numdrift.compare.rollouts.comparison import RolloutComparison
from numdrift.compare.vectors.diagnosis import Diagnosis
from numdrift.figures import style
from numdrift.figures.style import Chart, Engines, footer_of
from numdrift.records.sentences import Public, Sentence, say
from numdrift.records.wording import count, size
from numdrift.tables import each_engine

GROUPS = 12
HOW_DRAWN = say(
    "Values are grouped by what the change does to them. Each point is a group's mean error with two standard errors,"
    " after the rounding that the engine shares with the reference is taken out."
)


def _checks(results: Sequence[Measurement], engines: Engines) -> list[tuple[Measurement, Sentence, BiasCheck]]:
    checks: list[tuple[Measurement, Sentence, BiasCheck]] = []
    for result in each_engine(results, Measurement):
        name = engines.name(result.spec)
        if isinstance(result, RolloutComparison):
            checks += [(result, say("{}, the {}", name, Public(role)), own.bias) for role, own in result.sides.items()]
        elif isinstance(result, (Diagnosis, LogprobComparison)):
            checks.append((result, name, result.bias))
    return checks


@style.styled
def small_bias(results: Sequence[Measurement]) -> Chart | None:
    """An engine's errors against the effect of the change that they follow, where a bias is more than rounding."""
    engines = Engines(each_engine(results, Measurement))
    found = [(result, name, check) for result, name, check in _checks(results, engines) if check.matters]
    if not found:
        return None
    _, name, first = found[0]
    assert first.test and first.bias
    amount = size(first.bias.slope.size * first.test.errors.floor)
    cause = first.bias.along.label.public()
    if first.is_confirmed:
        title = say("Defect in {}: a bias of {}, which this change removes: {}", name, amount, cause)
    else:
        title = say("A bias of {} in {}, whose cause is not confirmed", amount, name)
    figure = Chart(title, footer_of([result for result, *_ in found], HOW_DRAWN), 3.6 * len(found))
    for axes, (result, name, check) in zip(figure.stacked_axes([1] * len(found)), found):
        _draw(axes, name, check, engines.look(result.spec))
    return figure


def _draw(axes: Axes, name: Sentence, check: BiasCheck, look: style.Look) -> None:
    assert check.test and check.bias
    errors, along = check.test.errors, check.bias.along
    effect, error = (own.ravel() for own in errors.against(along))
    effect = effect * (1 if check.edits else check.bias.slope.value)
    groups = np.array_split(np.argsort(effect), GROUPS)
    middles = np.array([effect[own].mean() for own in groups])
    spread = [2 * error[own].std() / np.sqrt(len(own)) for own in groups]
    axes.axhline(0, color=style.FAINT, label="Rounding alone")
    line = "Exactly this change" if check.edits else "Fitted to the errors"
    axes.plot(middles, middles, color=style.ALARM, linestyle="--", label=line)
    axes.errorbar(middles, [error[own].mean() for own in groups], spread, linestyle="", label="Measured", **look)
    what = along.label.public() if check.edits else say("the closest direction that was tried")
    axes.set(xlabel=style.spell(axes, say("What it does to the reference: {}", what)), ylabel="The engine's error")
    style.panel_title(axes, say("{}, on {}", name, count(len(errors.entries), errors.output.entry_noun)))
    axes.legend()
