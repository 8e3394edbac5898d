"""Which switch or release brings a fault?"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numdrift.experiments.bisect.checks import check_for
from numdrift.experiments.bisect.cures import SwitchBisection, bisect_switches
from numdrift.experiments.bisect.releases import ReleaseBisection, bisect_releases, parse_range
from numdrift.experiments.bisect.trials import Tester
from numdrift.experiments.control import Control, failed, marked
from numdrift.experiments.switches import NAMES
from numdrift.inputs.parameters import check_choices
from numdrift.inputs.texts import as_texts
from numdrift.lab import Lab
from numdrift.outputs.pairs.sides import refuse_other_models
from numdrift.protocol.inputs import Given
from numdrift.records.errors import ENGINE_FAILURES, InputError
from numdrift.records.results import Finding
from numdrift.records.spec import parse_spec

NEEDS_LIVE_ENGINE = "Saved outputs have no switch to change. Name the failing engine itself."
CONTROL_TEXTS, CONTROL_LIMIT = 6, 7


def bisect_engine(
    lab: Lab,
    engine: Any,
    texts: Sequence[Given],
    against: Any = None,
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
    spec, good = lab.engine(engine), lab.engine(against) if against else None
    check_choices("switches", switches, NAMES)
    if not spec.is_live or spec.function:
        raise InputError(NEEDS_LIVE_ENGINE)
    if releases and spec.kind != "vllm":
        raise InputError(f"`releases` are those of vLLM, and {spec.subject} is another engine. Name a `vllm` one.")
    if releases and switches:
        raise InputError("`switches` and `releases` are two searches. Keep one, and run the other afterwards.")
    ends = parse_range(releases) if releases else None
    if good:
        refuse_other_models(lab.model, spec, good)
    check = check_for(lab, as_texts(texts), good, expect, generation or {})

    def announce(failing: Any) -> None:
        if on_fault:
            on_fault(Finding(spec.subject, "defect", check.symptom(failing)))

    tester = Tester(check, repeats, announce)
    return bisect_releases(tester, spec, *ends) if ends else bisect_switches(tester, spec, good, switches)


def bisect_control(lab: Lab, texts: Sequence[Given]) -> Control:
    """Give transformers two harmful arguments among harmless ones. Both must go before it is right."""
    lab = lab if lab.output != "logprobs" else Lab(lab.model.source.name, "embeddings", folder=lab.bench.folder)
    recipe = lab.reference.recipe
    second = {"prompt": "passage: "} if lab.output == "scores" else {"normalize": not recipe.normalize}
    harmful: dict[str, Any] = {"max_length": CONTROL_LIMIT, **second}
    harmless = {"dtype": "float32", "batch_size": 4, "attn_implementation": "eager"}
    spec = parse_spec({"kind": "hf", **harmless, **harmful, "label": "planted control: two harmful arguments"})
    try:
        found = bisect_engine(lab, spec, texts[:CONTROL_TEXTS], repeats=1)
    except ENGINE_FAILURES as error:
        return failed(spec.subject, error)
    caught = isinstance(found, SwitchBisection) and {change.argument for change in found.cure} == harmful.keys()
    outcome = "were found, and nothing else" if caught else "were NOT found"
    return Control(f"The two planted arguments {outcome}.", [marked(found.finding, caught)], [found])
