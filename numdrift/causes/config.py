"""Hypotheses from the model's config.json: each field absent, flipped or at another value."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from numdrift.causes.edits import Edit, Hypothesis, edit
from numdrift.causes.numbers import Number, fitted
from numdrift.causes.probe import Probe
from numdrift.engines.reference import Reference
from numdrift.protocol.config_changes import flattened, leaf, removing, setting
from numdrift.records.privacy import strings_in
from numdrift.records.wording import excerpt

# These never act on a text's forward pass. Any other field that does not is found out by trying it.
INERT = re.compile(
    r"(^|\.)(_|(vision|audio|quantization|task_specific)_|auto_map|architectures|model_type|transformers|id2label"
    r"|label2id|output_|return_dict|use_cache|initializer_|(torch_)?dtype|summary_)|token_(id|index)$|drop|loss|__float__"
)
ACTIVATION_FIELD = r"act(ivation)?(_function)?$"
ACTIVATIONS = ("silu", "gelu", "gelu_pytorch_tanh", "quick_gelu", "relu")
LARGEST_COUNT = 1000  # a larger whole number, such as a rotary base, is fitted like a fraction

Editable = dict[str, Any]  # the reference's reply to `editable`


def shown(value: Any) -> str:
    if isinstance(value, float) or (type(value) is int and value >= 10**6):
        digits = f"{value:.6g}"
        return f"{digits}.0" if digits.isdecimal() and value < 100 else re.sub(r"e(-?)\+?0?", r"e\1", digits)
    return excerpt(json.dumps(value).replace('"', "`"), 80)


def _words(path: str, *values: Any) -> tuple[str, ...]:
    return leaf(path), *(word for word in strings_in(list(values)) if word.isidentifier())


def _fields(model: Editable) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that the file states, and those that it leaves to the class's defaults."""
    written, resolved = flattened(model["written"]), flattened(model["resolved"])
    stated = {leaf(path) for path in written}
    unstated = {
        path: value
        for path, value in resolved.items()
        if leaf(path) not in stated and not isinstance(value, dict) and path.rpartition(".")[0] in ("", *written)
    }
    written, unstated = ({k: v for k, v in part.items() if not INERT.search(k)} for part in (written, unstated))
    return written, unstated


def _set(path: str, own: Any, value: Any, verb: str = "misreads") -> Edit:
    action = f"{verb} `{leaf(path)}`: the model says {shown(own)}, and it computes with {shown(value)}"
    label, names = f"{leaf(path)} = {shown(value)}", _words(path, own, value)
    return edit("config", action, label=label, slot=path, names=names, config=(setting(path, value),))


def _fitted(path: str, own: float, value: float) -> Edit:
    """A wrong formula or another field can give the same numbers, so this does not say that the field is misread."""
    is_whole = isinstance(own, int) and value == round(value)
    value = round(value) if is_whole else value
    about = "" if is_whole and value < LARGEST_COUNT else "about "
    said = shown(float(f"{value:.3g}") if about and f"{value:.3g}" != f"{own:.3g}" else value)
    action = f"computes as if `{leaf(path)}` were {about}{said}, where the model says {shown(own)}"
    return replace(_set(path, own, value), action=action, label=f"{leaf(path)} = {said}")


def known_differences(model: Editable, engine_config: dict[str, Any]) -> Iterator[Edit]:
    """Between the engine's config and the reference's, one at a time and together."""
    own = flattened(model["written"]) | flattened(model["resolved"])
    by_leaf = {leaf(path): path for path in own}
    edits = [
        _set(path, own[path], value, verb="has another")
        for given, value in flattened(engine_config).items()
        if (path := given if given in own else by_leaf.get(leaf(given), ""))
        and not (INERT.search(given) or isinstance(value, dict))
        and own[path] != value
    ]
    edits = [item if _is_written(model, item.slot) else _under_written_name(model, item) for item in edits]
    yield from edits
    if len(edits) > 1:
        together = tuple(change for item in edits for change in dict(item.changes)["config"])
        action, names = ". It also ".join(item.action for item in edits), sum((item.names for item in edits), ())
        yield edit("config", action, label=f"{len(edits)} fields as given", slot="given", names=names, config=together)


def _is_written(model: Editable, path: str) -> bool:
    return path in flattened(model["written"])


def _under_written_name(model: Editable, item: Edit) -> Edit:
    """transformers moves some fields of older files to other places. The change must be made where the file has it."""
    path = next((path for path in flattened(model["written"]) if leaf(path) == leaf(item.slot)), item.slot)
    return replace(item, slot=path, changes=(("config", (setting(path, value_set_by(item)),)),))


def ignored_fields(model: Editable) -> Iterator[Edit]:
    for path, value in _fields(model)[0].items():
        action = f"ignores `{leaf(path)}`" + ("" if isinstance(value, dict) else f": the model says {shown(value)}")
        label = f"{leaf(path)} ignored"
        yield edit("config", action, label=label, slot=path, names=_words(path, value), config=(removing(path),))


def misread_fields(model: Editable) -> Iterator[Edit]:
    written, unstated = _fields(model)
    for path, own in (written | unstated).items():
        for value in _other_values(path, own, written):
            if value is None:
                action = f"ignores `{leaf(path)}`: the model says {shown(own)}, and it computes without one"
                yield replace(_set(path, own, None), action=action)
            elif value != own:
                yield _set(path, own, value)


def _other_values(path: str, own: Any, written: dict[str, Any]) -> list[Any]:
    if isinstance(own, bool):
        return [not own]
    if isinstance(own, (int, float)):
        return [None] if own else [1]
    if isinstance(own, str):
        if re.search(ACTIVATION_FIELD, leaf(path)):
            return list(ACTIVATIONS)
        return ["default"] if "rope" in path else []
    if not (isinstance(own, list) and own):
        return []
    # A list has an entry for each layer or frequency. An engine may use one for all, miscount, or take its sibling.
    kinds = list(dict.fromkeys(map(json.dumps, own)))
    uniform = [[json.loads(kind)] * len(own) for kind in kinds] if len(kinds) <= 3 else []
    siblings = [other for other in written.values() if isinstance(other, list) and len(other) == len(own)]
    return [*uniform, own[1:] + own[:1], own[-1:] + own[:-1], *siblings]


def numbers(model: Editable, probe: Probe, onset: int = 0) -> Iterator[Number]:
    """`onset` is the first position that is wrong, where a window may end."""
    written, unstated = _fields(model)
    for path, own in (written | unstated).items():
        if isinstance(own, bool) or not isinstance(own, (int, float)) or not 0 < own < math.inf:
            continue
        number = Number(own, partial(_fitted, path, own))
        if isinstance(own, float):  # an epsilon can be off by many powers of ten
            yield replace(number, grid=(*number.grid, 1e-3 / own, 0.1 / own)) if own < 1e-5 else number
        elif any(probe.shows(number.edit(other)) for other in (max(1, own // 2), 2 * own)):  # the weights fix most
            # A window of 16.5 tokens runs too, but as one of 16 or 17.
            takes_fractions = probe.distance((number.edit(own + 0.25),), (number.edit(own + 0.5),)) > 0
            if own >= LARGEST_COUNT or takes_fractions:
                yield replace(number, whole=not takes_fractions, guesses=[] if takes_fractions else _near(onset))
            else:
                yield replace(number, whole=True, grid=(0.25, 0.5, 2, 4), guesses=[own - 1, own + 1, *_near(onset)])
        elif "window" in path and onset:  # the model's own is longer than these texts
            yield replace(number, whole=True, grid=(max(1, onset - 1) / own, 2), guesses=_near(onset))


def _near(onset: int) -> list[int]:
    return list(range(max(1, onset - 3), onset + 1))


def value_set_by(item: Edit) -> Any:
    return json.loads(dict(item.changes)["config"][0])[1]


def with_value_in_its_place(item: Edit, reference: Reference, probe: Probe, rest: Hypothesis = ()) -> Edit:
    """For an ignored field, say what the engine computes with: the class's default, or else a value that is fitted."""
    model, path = reference.cached("editable").body, item.slot
    if dict(item.changes).get("config") != (removing(path),) or isinstance(flattened(model["written"])[path], dict):
        return item
    resolved = flattened(reference.call("resolved_config", changes=[removing(path)]).body)
    value = resolved.get(path, next((v for other, v in resolved.items() if leaf(other) == leaf(path)), None))
    own = flattened(model["written"])[path]
    if value is None and type(own) in (int, float) and own > 0:
        same = fitted(probe, Number(own, partial(_fitted, path, own)), rest, probe.replay((*rest, item)))
        if same and probe.have_one_effect(item, same, rest):
            value = float(f"{value_set_by(same):.3g}")
    if value is None:
        return item
    action = f"{item.action}, and it computes with {shown(value)}"
    return replace(item, action=action, names=(*item.names, *_words(path, value)))


def field_for(config: dict[str, Any], pattern: str) -> tuple[str, ...]:
    """The name and the words of the first field that matches, for a finding of another cause that it is about."""
    found = [(path, value) for path, value in flattened(config).items() if re.search(pattern, leaf(path))]
    return _words(*found[0]) if found else ()


def are_related(one: Edit, other: Edit) -> bool:
    """Whether both are about one field or module, or one is about a part of the other's."""
    first, second = f"{one.slot}.", f"{other.slot}."
    return first.startswith(second) or second.startswith(first)
