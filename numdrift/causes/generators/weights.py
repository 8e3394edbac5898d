"""Other weights than the model's: an older checkpoint in whole or in part, and an adapter that is lost or changed."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from numdrift.causes.edits import Edit, edit
from numdrift.causes.generators.case import Case
from numdrift.causes.modules import in_every_layer, named, short
from numdrift.causes.numbers import Number
from numdrift.records.public_names import model_name
from numdrift.records.wording import count, listing

SYNC = "Load the current weights into the engine, all of them, before it generates."
RESET = "Clear the prefix cache whenever the weights change. In vLLM, call `reset_prefix_cache`."
FUSED = (("q_proj", "k_proj", "v_proj"), ("k_proj", "v_proj"), ("gate_proj", "up_proj"))  # engines load these as one


def _checkpoints(case: Case) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """Those that can be tried, each with the tensors in which it differs from the model."""
    for checkpoint in case.suspects.checkpoints:
        tensors = case.reference.call("differing_tensors", checkpoint=checkpoint).body["names"]
        if tensors is not None:
            yield checkpoint, tensors


def other_checkpoints(case: Case) -> Iterator[Edit]:
    for checkpoint, tensors in _checkpoints(case):
        name = model_name(checkpoint[0])
        part = f"{count(len(tensors), 'tensor')} ({listing(tensors, 3)})" if tensors else "the output head"
        action, names = f"has the weights of {name}, which differ from the model's in {part}", (name, *tensors[:3])
        yield edit(
            "weights",
            action,
            label="another checkpoint",
            slot="checkpoint",
            names=names,
            remedy=SYNC,
            checkpoint=checkpoint,
        )
    for folder in case.suspects.adapters:
        name = model_name(folder)
        yield edit(
            "adapter", f"has the adapter {name}", label="another adapter", names=(name,), remedy=SYNC, adapter=folder
        )


def stale_prefixes(case: Case) -> Iterator[Edit]:
    """A cache that was filled before the weights changed."""
    sequences = [case.scorer.sequences[row] for row in case.fit().by_row.index]
    columns = zip(*(own.ids[: own.start - 1] for own in sequences))
    shared = len(list(itertools.takewhile(lambda tokens: len(set(tokens)) == 1, columns)))
    ends: list[dict[str, Any]] = [{"prefix_is": "blocks"}, {"prefix_is": "prompt"}]
    ends += [{"prefix": size} for size in {shared, shared // 16 * 16, shared // 128 * 128} if size]
    others: list[tuple[str, dict[str, Any]]] = [
        (checkpoint[0], {"checkpoint": checkpoint}) for checkpoint, _ in _checkpoints(case)
    ]
    others += [(folder, {"adapter": folder}) for folder in case.suspects.adapters]
    for other, weights in others:
        name = model_name(other)
        for end in ends:
            part = f"the first {end['prefix']} tokens" if "prefix" in end else "the prompt"
            action = f"reads {part} from a cache that was filled with the weights of {name}"
            yield edit(
                "kv-cache",
                action,
                label="a stale prefix cache",
                slot="checkpoint",
                names=(name,),
                remedy=RESET,
                **weights,
                **end,
            )


def stale_parts(case: Case) -> Iterator[Edit]:
    """A weight update that missed one kind of tensor, one layer or the head."""
    tensors = list(case.reference.facts["tensors"])
    kinds = {pattern: named(pattern) for pattern in map(in_every_layer, tensors)}
    kinds |= {f"{p}.*": named(p) for p, kind in case.model["modules"].items() if kind == "block" and "*" in p}
    layers = {match[0] for name in tensors if (match := re.match(r".*?\.\d+(?=\.)", name))}
    kinds |= {f"{layer}.*": named(layer) for layer in sorted(layers)} | {"head": "the output head"}
    kinds |= {"*norm*": "the norms"}
    for checkpoint, _ in _checkpoints(case):
        name = model_name(checkpoint[0])
        for pattern, part in kinds.items():
            brief = short(pattern.removesuffix(".*"))
            about = partial(edit, "weights", slot="checkpoint", names=(name, brief), remedy=SYNC)
            action = f"has the weights of {name} for {part}"
            yield about(action, label=f"older {brief}", checkpoint=checkpoint, checkpoint_part=pattern)


def lost_adapter(case: Case) -> Iterator[Edit]:
    kinds = list(dict.fromkeys(map(in_every_layer, case.model["adapted"])))
    if not kinds:
        return
    yield edit("adapter", "does not apply the adapter", adapter_scale=0.0)
    groups = [[kind] for kind in kinds]
    groups += [[kind for kind in kinds if kind.endswith(names)] for names in FUSED]
    groups += [[kind for kind in kinds if kind.startswith(f"{block}.")] for block in case.model["modules"]]
    groups += [[kind for kind in kinds if kind not in group] for group in groups]
    for group in dict.fromkeys(tuple(group) for group in groups if 0 < len(group) < len(kinds)):
        names = tuple(map(short, group))
        action = f"applies the adapter only in part, and leaves out {listing([f'`{name}`' for name in names], 8)}"
        yield edit("adapter", action, label=f"no adapter on {listing(names, 2)}", names=names, adapter_skips=group)


def adapter_lost_in_layers(case: Case) -> Iterator[Edit]:
    layers = list(
        dict.fromkeys(match[0] for name in case.model["adapted"] if (match := re.match(r".*?\.\d+(?=\.)", name)))
    )
    groups = [[layer] for layer in layers] + [layers[:cut] for cut in range(2, len(layers))]
    groups += [layers[cut:] for cut in range(1, len(layers) - 1)]
    for group in groups if len(layers) > 1 else ():
        part = f"`{group[0]}`" + (f" to `{group[-1]}`" if len(group) > 1 else "")
        action, skips = f"applies the adapter only in part, and leaves out {part}", tuple(f"{name}.*" for name in group)
        yield edit(
            "adapter", action, label="no adapter in some layers", names=(group[0], group[-1]), adapter_skips=skips
        )


def _adapter_scaled(factor: float) -> Edit:
    action = f"computes as if its adapter had about {factor:.4g} times the scale that `lora_alpha` and `r` give"
    return edit("adapter", action, label=f"adapter times {factor:.3g}", adapter_scale=factor)


def adapter_scale(case: Case) -> Iterator[Number]:
    if case.model["adapted"]:
        yield Number(1.0, _adapter_scaled, (0.125, 0.25, 0.5, 2, 4))
