"""The reference with a suspected bug put in by hand."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from numdrift.engines.bench import Bench
from numdrift.engines.reference import Reference
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Input
from numdrift.protocol.recipe import POOLING_MODES, Recipe
from numdrift.records.errors import InputError, suggestion
from numdrift.records.spec import EngineSpec
from numdrift.records.wording import excerpt


def _checked(name: str, value: Any) -> Any:
    from pydantic import TypeAdapter, ValidationError

    defaults = vars(Recipe())
    if name not in defaults:
        raise InputError(f"The reference has no setting `{excerpt(name)}`. {suggestion(name, defaults)}")
    if isinstance(value, str) and isinstance(defaults[name], tuple):
        value = (value,)
    try:
        value = getattr(TypeAdapter(Recipe).validate_python({name: value}), name)
    except ValidationError as error:
        raise InputError(f"`{name}` cannot be {excerpt(repr(value))}: {error.errors()[0]['msg']}.") from None
    for mode in value if name == "pooling" else ():
        if mode not in POOLING_MODES:
            raise InputError(f"There is no pooling `{excerpt(mode)}`. {suggestion(mode, POOLING_MODES)}")
    return value


def edited_reference(bench: Bench, changes: dict[str, Any]) -> Reference:
    return Reference(bench.model, replace(bench.reference.recipe, **changes), bench.logs)


def replay(bench: Bench, texts: list[Input], changes: dict[str, Any]) -> Capture:
    """Its spec holds the changes. Its name holds only theirs, since a value may be a private prompt."""
    changes = {name: _checked(name, value) for name, value in changes.items()}
    name = f"the reference with other {' and '.join(changes)}" if changes else "the reference"
    spec, reference = EngineSpec("replay", {"changes": changes, "label": name}, name), edited_reference(bench, changes)
    settings = {"dtype": "float64", "device": reference.facts["device"]}
    return Capture(
        reference.truth(texts),
        None,
        None,
        settings,
        reference.facts["environment"],
        texts,
        bench.origin(spec),
        spec=spec,
    )
