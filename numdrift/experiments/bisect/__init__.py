"""Which switch or release brings a fault?"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numdrift.compare.comparison import Comparison
from numdrift.compare.pair import refuse_other_models
from numdrift.engines.spec import parse_spec
from numdrift.experiments.bisect.checks import check_for
from numdrift.experiments.bisect.cures import SwitchBisection, bisect_switches
from numdrift.experiments.bisect.releases import ReleaseBisection, bisect_releases, parse_range, require_releases
from numdrift.experiments.bisect.trials import FaultTester
from numdrift.experiments.control import Control, control_of, failed
from numdrift.experiments.switches import NAMES
from numdrift.inputs.parameters import check_choices
from numdrift.inputs.texts import as_texts
from numdrift.lab import AnyEngine, Lab
from numdrift.protocol.inputs import Given
from numdrift.records.errors import ENGINE_FAILURES, InputError
from numdrift.records.results import Finding
from numdrift.records.sentences import say

NEEDS_LIVE_ENGINE = say("Saved outputs have no switch to change. Name the failing engine itself.")
CONTROL_TEXTS = 6
CONTROL_LIMIT = 7  # tokens


def bisect_engine(
    lab: Lab,
    engine: AnyEngine,
    texts: Sequence[Given],
    against: AnyEngine | None = None,
    *,
    releases: str = "",
    switches: Sequence[str] = (),
    expect: str = "",
    repeats: int = 0,
    generation: Mapping[str, Any] | None = None,
    on_fault: Callable[[Finding], None] | None = None,
) -> SwitchBisection | ReleaseBisection:
    """The fewest changes that cure `engine`, or with `releases` such as "0.8.5..0.32.0", where its verdict changes.

    It is judged against the good engine `against`, or else against the reference. `switches` limits those that are
    tried. `repeats` is the number of requests that look for the fault; by default, as many as take half a minute.
    `on_fault` gets a first finding as soon as the fault shows, before the search.
    """
    spec = lab.engine(engine)
    good = lab.engine(against) if against else None
    check_choices("switches", switches, NAMES)
    if not spec.is_live or spec.function:
        raise InputError(NEEDS_LIVE_ENGINE)
    if releases:
        require_releases([spec])
    if releases and switches:
        raise InputError("`switches` and `releases` are two searches. Keep one, and run the other afterwards.")
    ends = parse_range(releases) if releases else None
    if good:
        refuse_other_models(lab.model, spec, good)
    check = check_for(lab, as_texts(texts), good, expect, generation or {})

    def announce(failing: Comparison) -> None:
        if on_fault:
            on_fault(Finding(spec.subject, "defect", check.symptom(failing)))

    tester = FaultTester(check, repeats, announce)
    return bisect_releases(tester, spec, *ends) if ends else bisect_switches(tester, spec, good, switches)


def bisect_control(lab: Lab, texts: Sequence[Given]) -> Control:
    """Give transformers two harmful arguments among harmless ones. Both must go before it is right."""
    if lab.output == "logprobs":  # the planted arguments are those of an embedder
        lab = Lab(lab.model.source.name, "embeddings", folder=lab.bench.folder)
    harmful: dict[str, Any] = {"max_length": CONTROL_LIMIT}
    if lab.output == "scores":
        harmful["prompt"] = "passage: "
    else:
        harmful["normalize"] = not lab.reference.recipe.normalize
    harmless = {"dtype": "float32", "batch_size": 4, "attn_implementation": "eager"}
    spec = parse_spec({"kind": "hf", **harmless, **harmful, "label": "planted control: two harmful arguments"})
    try:
        found = bisect_engine(lab, spec, texts[:CONTROL_TEXTS], repeats=1)
    except ENGINE_FAILURES as error:
        return failed(spec.subject, error)
    return control_of(
        found,
        isinstance(found, SwitchBisection) and {change.argument for change in found.cure} == harmful.keys(),
        if_caught=say("The two planted arguments were found, and nothing else."),
        if_missed=say("The two planted arguments were NOT found."),
    )
