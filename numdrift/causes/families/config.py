"""Causes from the model's config.json: each field absent, flipped or at another value."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from numdrift.method.case import Screen
from numdrift.method.edits import Edit, Hypothesis, Number, edit
from numdrift.method.numbers import fitted
from numdrift.method.probe import Probe
from numdrift.outputs.model import Editable, ModelOutput
from numdrift.protocol.architecture import flattened, leaf, removing, setting
from numdrift.records.privacy import strings_in
from numdrift.records.sentences import Private, Public, Sentence, say
from numdrift.records.wording import code, excerpt

# These never act on a text's forward pass. Any other field that does not is found out by trying it.
INERT = re.compile(
    r"(^|\.)(_|(vision|audio|quantization|task_specific)_|auto_map|architectures|model_type|transformers|id2label"
    r"|label2id|output_|return_dict|use_cache|initializer_|(torch_)?dtype|summary_)|token_(id|index)$|drop|loss|__float__"
)
ACTIVATION_FIELD = r"act(ivation)?(_function)?$"
SMOOTH_FIELD = r"theta|base|factor|scal|multiplier|cap"  # also where a whole number is written
ACTIVATIONS = ("silu", "gelu", "gelu_pytorch_tanh", "quick_gelu", "relu")
LARGEST_COUNT = 1000  # a larger whole number, such as a rotary base, is fitted like a fraction


def shown(value: Any) -> Sentence:
    """Numbers and choices are public. Any other text in a config may be a folder or a note."""
    if isinstance(value, float) or (type(value) is int and value >= 10**6):
        digits = f"{value:.6g}"
        return Public(f"{digits}.0" if digits.isdecimal() and value < 100 else re.sub(r"e(-?)\+?0?", r"e\1", digits))
    written = excerpt(json.dumps(value).replace('"', "`"), 80)
    return Public(written) if all(word.isidentifier() for word in strings_in(value)) else Private(written)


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


def _set(path: str, own: Any, value: Any, verb: Sentence | None = None) -> Edit:
    action = say(
        "{verb} {field}: the model says {own}, and it computes with {value}",
        verb=verb or say("misreads"),
        field=code(leaf(path)),
        own=shown(own),
        value=shown(value),
    )
    label, names = say("{} = {}", Public(leaf(path)), shown(value)), _words(path, own, value)
    return edit("config", action, label=label, slot=path, names=names, config=(setting(path, value),))


def fitted_field(path: str, own: float, value: float) -> Edit:
    """A wrong formula or another field can give the same numbers, so this does not say that the field is misread."""
    is_whole = isinstance(own, int) and value == round(value)
    value = round(value) if is_whole else value
    is_exact = is_whole and value < LARGEST_COUNT
    said = shown(value if is_exact or f"{value:.3g}" == f"{own:.3g}" else float(f"{value:.3g}"))
    amount = said if is_exact else say("about {}", said)
    action = say("computes as if {} were {}, where the model says {}", code(leaf(path)), amount, shown(own))
    return replace(_set(path, own, value), action=action, label=say("{} = {}", Public(leaf(path)), said))


def known_differences(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    """Between the engine's config and the reference's, one at a time and together."""
    model = screen.output.editable
    own = flattened(model["written"]) | flattened(model["resolved"])
    by_leaf = {leaf(path): path for path in own}
    edits = []
    for given, value in flattened(screen.case.suspects.config).items():
        path = given if given in own else by_leaf.get(leaf(given), "")
        if path and not (INERT.search(given) or isinstance(value, dict)) and own[path] != value:
            edits.append(_set(_as_written(model, path), own[path], value, verb=say("has another")))
    yield from edits
    if len(edits) > 1:
        yield edit(
            "config",
            say(". It also ").join(item.action for item in edits),
            label=say("{} fields as given", len(edits)),
            slot="given",
            names=tuple(name for item in edits for name in item.names),
            config=tuple(change for item in edits for change in dict(item.changes)["config"]),
        )


def dynamic_base_throughout(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    """Dynamic NTK scaling raises the rotary base with a text's length. A table that is built once has the highest."""
    model = screen.output.editable
    own = {leaf(path): value for path, value in (flattened(model["written"]) | flattened(model["resolved"])).items()}
    if "dynamic" in (own.get("rope_type"), own.get("type")) and {"rope_theta", "factor"} <= own.keys():
        head = own.get("head_dim") or own["hidden_size"] // own["num_attention_heads"]
        rotated, factor = head * (own.get("partial_rotary_factor") or 1), own["factor"]
        base = own["rope_theta"] * (factor**2 - factor + 1) ** (rotated / (rotated - 2))
        action = say(
            "applies `dynamic` rotary scaling to every text, also within `max_position_embeddings`: it always computes"
            " with the base {}, which is meant for {} times that length",
            shown(base),
            shown(factor),
        )
        item = _set(_as_written(model, "rope_theta"), own["rope_theta"], base)
        yield replace(item, action=action, label=say("dynamic scaling throughout"), names=("dynamic", "factor"))


def _as_written(model: Editable, path: str) -> str:
    """transformers moves some fields of older files to other places. A change must be made where the file has it."""
    written = flattened(model["written"])
    return path if path in written else next((other for other in written if leaf(other) == leaf(path)), path)


def ignored_fields(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    for path, value in _fields(screen.output.editable)[0].items():
        action, label = say("ignores {}", code(leaf(path))), say("{} ignored", Public(leaf(path)))
        if not isinstance(value, dict):
            action += say(": the model says {}", shown(value))
        yield edit("config", action, label=label, slot=path, names=_words(path, value), config=(removing(path),))


def misread_fields(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    return misreadings(screen.output.editable)


def misreadings(model: Editable) -> Iterator[Edit]:
    written, unstated = _fields(model)
    for path, own in (written | unstated).items():
        for value in _other_values(path, own, written):
            if value is None:
                action = say("ignores {}: the model says {}, and it computes without one", code(leaf(path)), shown(own))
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


def _numbers(model: Editable) -> dict[str, Number]:
    written, unstated = _fields(model)
    return {
        path: Number(own, partial(fitted_field, path, own))
        for path, own in (written | unstated).items()
        if type(own) in (int, float) and 0 < own < math.inf
    }


def smooth_numbers(screen: Screen[ModelOutput]) -> Iterator[Number]:
    """Those that can be a little off, as no count or size can."""
    for path, number in _numbers(screen.output.editable).items():
        if isinstance(number.own, float) or re.search(SMOOTH_FIELD, leaf(path)):
            yield number


def numbers(screen: Screen[ModelOutput]) -> Iterator[Number]:
    rest, onset = screen.hypothesis, screen.output.onset
    near_the_onset = list(range(max(1, onset - 3), onset + 1))  # where a window may end
    fields = _numbers(screen.output.editable)

    def halved_and_doubled(number: Number) -> list[Hypothesis]:
        return [(*rest, number.edit(other)) for other in (max(1, int(number.own) // 2), 2 * number.own)]

    idle = [path for path, number in fields.items() if isinstance(number.own, int)]  # the weights fix most of them
    for probe in screen.probes:
        tried = {path: halved_and_doubled(fields[path]) for path in idle}
        screen.output.replay_all([own for pair in tried.values() for own in pair], probe.entries)
        idle = [path for path in idle if not any(probe.distance(rest, own) > probe.noise for own in tried[path])]
    for path, number in fields.items():
        own = number.own
        if isinstance(own, float):  # an epsilon can be off by many powers of ten
            yield replace(number, grid=(*number.grid, 1e-3 / own, 0.1 / own)) if own < 1e-5 else number
        elif path not in idle:
            # A window of 16.5 tokens runs too, but as one of 16 or 17.
            if _takes_fractions(screen, number):
                yield number
            elif own >= LARGEST_COUNT:
                yield replace(number, whole=True, guesses=near_the_onset)
            else:
                yield replace(number, whole=True, grid=(0.25, 0.5, 2, 4), guesses=[own - 1, own + 1, *near_the_onset])
        elif "window" in path and onset:  # the model's own is longer than these texts
            yield replace(number, whole=True, grid=(max(1, onset - 1) / own, 2), guesses=near_the_onset)


def _takes_fractions(screen: Screen[ModelOutput], number: Number) -> bool:
    """Replays of one request have the same bits unless they compute something else."""
    probe, hypotheses = screen.probe, [(*screen.hypothesis, number.edit(number.own + part)) for part in (0.25, 0.5)]
    probe.output.replay_all(hypotheses, probe.entries)
    return probe.distance(*hypotheses) > 0


def with_value_in_its_place(item: Edit, output: ModelOutput, probe: Probe, rest: Hypothesis) -> Edit:
    """For an ignored field, say what the engine computes with: the class's default, or else a value that is fitted."""
    path = item.slot
    if dict(item.changes).get("config") != (removing(path),):
        return item
    own = flattened(output.editable["written"])[path]
    if isinstance(own, dict):
        return item
    resolved = flattened(output.reference.call("resolved_config", changes=[removing(path)]).body)
    value = resolved.get(path, next((resolved[other] for other in resolved if leaf(other) == leaf(path)), None))
    if value is None and type(own) in (int, float) and own > 0:
        same = fitted(probe, Number(own, partial(fitted_field, path, own)), rest, probe.replay((*rest, item)))
        if same and probe.have_one_effect((*rest, item), (*rest, same), rest):
            value = float(f"{value_set_by(same):.3g}")
    if value is None:
        return item
    action = say("{}, and it computes with {}", item.action, shown(value))
    return replace(item, action=action, names=(*item.names, *_words(path, value)))


def value_set_by(item: Edit) -> Any:
    return json.loads(dict(item.changes)["config"][0])[1]


def field_for(config: dict[str, Any], pattern: str) -> tuple[str, ...]:
    """The name and the words of the first field that matches, for a finding of another cause that it is about."""
    found = [(path, value) for path, value in flattened(config).items() if re.search(pattern, leaf(path))]
    return _words(*found[0]) if found else ()
