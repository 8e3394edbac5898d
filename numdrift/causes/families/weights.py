"""Other weights than the model's: another checkpoint in whole or in part, unloaded tensors, and a changed adapter."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from numdrift.method.case import Screen, Suspects
from numdrift.method.edits import Edit, Number, edit
from numdrift.method.fit import Component
from numdrift.outputs.logprobs import Logprobs
from numdrift.outputs.model import ModelOutput
from numdrift.protocol.recipe import EVERY_LINEAR
from numdrift.records.public_names import model_name
from numdrift.records.sentences import Public, Sentence, say
from numdrift.records.wording import code, count, listing

HALF_DTYPES = ("float16", "bfloat16")
MOST_TENSORS = 400
SYNC = say("Load the current weights into the engine, all of them, before it generates.")
RESET = say("Clear the prefix cache whenever the weights change. In vLLM, call `reset_prefix_cache`.")
FUSED = (("q_proj", "k_proj", "v_proj"), ("k_proj", "v_proj"), ("gate_proj", "up_proj"))  # engines load these as one


def short(pattern: str) -> str:
    return pattern.rpartition("*.")[2]


def named(pattern: str) -> Sentence:
    """`layers.*.mlp` as a reader would say it."""
    if pattern == EVERY_LINEAR:
        return Public(pattern)
    if pattern.endswith(".*"):
        return say("every layer")
    return say("{} in every layer", code(short(pattern))) if "*" in pattern else code(pattern)


def _in_every_layer(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in names))


def _layers_of(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(match[0] for name in names if (match := re.match(r".*?\.\d+(?=\.)", name))))


def _unloaded(pattern: str) -> Edit:
    action, brief = say("does not load the tensor {}", named(pattern)), short(pattern)
    label = say("{} not loaded", Public(brief))
    return edit("weights", action, label=label, slot=pattern, names=(brief,), unloaded=pattern)


def _vectors(tensors: dict[str, int]) -> list[str]:
    """Biases, norm weights and the like: a model still gives plausible output without them."""
    return [name for name, dimensions in tensors.items() if dimensions == 1]


def unloaded_in_every_layer(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    tensors = screen.output.facts["tensors"]
    if Component.LANGUAGE_HEAD in screen.output.components:
        tensors = tensors | screen.output.editable["head_tensors"]
    yield from map(_unloaded, _in_every_layer(_vectors(tensors)))


def _closest_unloaded(screen: Screen[ModelOutput], names: list[str]) -> list[Edit]:
    shortest = screen.output.shortest_of(screen.rows, screen.hypothesis)
    return screen.best(map(_unloaded, names), keep=3, rows=[shortest])


def unloaded_vector(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    yield from _closest_unloaded(screen, _vectors(screen.output.facts["tensors"])[:MOST_TENSORS])


def unloaded_matrix(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    tensors = screen.output.facts["tensors"]
    room = max(0, MOST_TENSORS - len(_vectors(tensors)))
    yield from _closest_unloaded(screen, [name for name, dimensions in tensors.items() if dimensions > 1][:room])


def _checkpoints(output: ModelOutput, suspects: Suspects) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """Those that can be tried, each with the tensors in which it differs from the model."""
    for checkpoint in suspects.checkpoints:
        tensors = output.reference.call("differing_tensors", checkpoint=checkpoint).body["names"]
        if tensors is not None:
            yield checkpoint, tensors


def suspected_checkpoints(output: ModelOutput, suspects: Suspects) -> Iterator[Edit]:
    """The first of each edit's `names` is the checkpoint's."""
    remedy = SYNC if Component.LANGUAGE_HEAD in output.components else None
    for checkpoint, tensors in _checkpoints(output, suspects):
        name, part = model_name(checkpoint[0]), say("the output head")
        if tensors:
            part = say("{} ({})", count(len(tensors), "tensor"), listing([Public(each) for each in tensors], 3))
        yield edit(
            "weights",
            say("has the weights of {}, which differ from the model's in {}", Public(name), part),
            label=say("another checkpoint"),
            slot="checkpoint",
            names=(name, *tensors[:3]),
            remedy=remedy,
            checkpoint=checkpoint,
        )
    for folder in suspects.adapters:
        name = model_name(folder)
        action, label = say("has the adapter {}", Public(name)), say("another adapter")
        yield edit("adapter", action, label=label, names=(name,), remedy=remedy, adapter=folder)


def other_checkpoints(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    return suspected_checkpoints(screen.output, screen.case.suspects)


def stale_prefixes(screen: Screen[Logprobs]) -> Iterator[Edit]:
    """A cache that was filled before the weights changed."""
    output, suspects = screen.output, screen.case.suspects
    sequences = [output.sequences[row] for row in output.rows_of(output.entries)]
    columns = zip(*(own.ids[: own.start - 1] for own in sequences))
    shared = len(list(itertools.takewhile(lambda tokens: len(set(tokens)) == 1, columns)))
    ends: list[dict[str, Any]] = [{"prefix_is": "blocks"}, {"prefix_is": "prompt"}]
    ends += [{"prefix": size} for size in {shared, shared // 16 * 16, shared // 128 * 128} if size]
    others: list[tuple[str, dict[str, Any]]] = [(folder, {"adapter": folder}) for folder in suspects.adapters]
    others[:0] = [(checkpoint[0], {"checkpoint": checkpoint}) for checkpoint, _ in _checkpoints(output, suspects)]
    for (other, weights), end in itertools.product(others, ends):
        name = model_name(other)
        part = say("the first {} tokens", end["prefix"]) if "prefix" in end else say("the prompt")
        action = say("reads {} from a cache that was filled with the weights of {}", part, Public(name))
        label = say("a stale prefix cache")
        yield edit("kv-cache", action, label=label, slot="checkpoint", names=(name,), remedy=RESET, **weights, **end)


def stale_parts(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    """A weight update that missed one kind of tensor, one layer or the head."""
    output = screen.output
    tensors, modules = list(output.facts["tensors"]), output.editable["modules"]
    blocks = [pattern for pattern, kind in modules.items() if kind == "block" and "*" in pattern]
    parts = {pattern: named(pattern) for pattern in _in_every_layer(tensors)}
    parts |= {f"{module}.*": named(module) for module in (*blocks, *sorted(_layers_of(tensors)))}
    parts |= {"head": say("the output head"), "*norm*": say("the norms")}
    for checkpoint, _ in _checkpoints(output, screen.case.suspects):
        name = model_name(checkpoint[0])
        for pattern, part in parts.items():
            brief = short(pattern.removesuffix(".*"))
            yield edit(
                "weights",
                say("has the weights of {} for {}", Public(name), part),
                label=say("older {}", Public(brief)),
                slot="checkpoint",
                names=(name, brief),
                remedy=SYNC,
                checkpoint=checkpoint,
                checkpoint_part=pattern,
            )


def lost_adapter(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    model = screen.output.editable
    kinds = _in_every_layer(model["adapted"])
    yield edit("adapter", say("does not apply the adapter"), adapter_scale=0.0)
    groups = [[kind] for kind in kinds]
    groups += [[kind for kind in kinds if kind.endswith(names)] for names in FUSED]
    groups += [[kind for kind in kinds if kind.startswith(f"{block}.")] for block in model["modules"]]
    groups += [[kind for kind in kinds if kind not in group] for group in groups]
    for group in dict.fromkeys(tuple(group) for group in groups if 0 < len(group) < len(kinds)):
        names = tuple(map(short, group))
        action = say("applies the adapter only in part, and leaves out {}", listing([code(name) for name in names], 8))
        label = say("no adapter on {}", listing([Public(name) for name in names], 2))
        yield edit("adapter", action, label=label, names=names, adapter_skips=group)


def adapter_lost_in_layers(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    layers = _layers_of(screen.output.editable["adapted"])
    if len(layers) < 2:
        return
    groups = [[layer] for layer in layers] + [layers[:cut] for cut in range(2, len(layers))]
    groups += [layers[cut:] for cut in range(1, len(layers) - 1)]
    for group in groups:
        part = say("{} to {}", code(group[0]), code(group[-1])) if len(group) > 1 else code(group[0])
        yield edit(
            "adapter",
            say("applies the adapter only in part, and leaves out {}", part),
            label=say("no adapter in some layers"),
            names=(group[0], group[-1]),
            adapter_skips=tuple(f"{name}.*" for name in group),
        )


def _adapter_scaled(factor: float) -> Edit:
    action = say("computes as if its adapter had about {:.4g} times the scale that `lora_alpha` and `r` give", factor)
    return edit("adapter", action, label=say("adapter times {:.3g}", factor), adapter_scale=factor)


def adapter_scale(screen: Screen[ModelOutput]) -> Iterator[Number]:
    yield Number(1.0, _adapter_scaled, (0.125, 0.25, 0.5, 2, 4))
