"""Formulas as edits of the reference: those that fit a trace, and for an engine without one the usual slips."""

from __future__ import annotations

import itertools
import json
from typing import Any

import torch

from numdrift.workers.huggingface.network import Network
from numdrift.workers.locating.fault import WrongPoint
from numdrift.workers.locating.formulas import ACROSS_TOKENS, Tree, functions_in, names_in, replaced, written
from numdrift.workers.locating.points import PROBE, Point, watching
from numdrift.workers.locating.rewrites import Rewrite, joined, rearrangements
from numdrift.workers.locating.scope import OWN, Scope, named_in, points_of, probe_ids
from numdrift.workers.locating.stage_replay import StageReplay
from numdrift.workers.locating.steps import steps_of

MOST_POINTS = 10  # that are fitted together, each in its first wrong block


def rewirings(replay: StageReplay, first: WrongPoint) -> list[dict[str, Any]]:
    """Edits that account for the first wrong point, each with the best fit for every other wrong point."""
    by_name: dict[str, list[Point]] = {}
    for point in filter(replay.is_wrong, replay.errors):
        by_name.setdefault(point.name, []).append(point)
    by_name.pop("logits", None)
    others = [own[0] for name, own in by_name.items() if name != first.point.name][: MOST_POINTS - 1]
    if not first.fits:
        return []
    rest = [
        (fault.point, fault.fits[0][0])
        for fault in (WrongPoint(replay, own, first.fits[0][0].words) for own in others)
        if fault.fits
    ]

    def blocks(point: Point, most: float) -> list[int] | None:
        """None stands for all, if more than that share is wrong. In the others, the slip may be too small to show."""
        wrong = [own.block for own in by_name.get(point.name, [point])]
        seen = [own for own in replay.errors if own.name == point.name]
        return None if len(wrong) > most * len(seen) else wrong

    found = []
    options = [([(first.point, rewrite), *rest], start) for rewrite, start in first.fits]
    if shared := _in_every_norm(replay.points, first.point, first.fits[0][0]):
        options.append(([(first.point, shared)], first.fits[0][1]))
    for most, (parts, start) in itertools.product((0.5, 0.999), options):
        formulas = {
            own.name: (tree, blocks(point, most)) for point, part in parts for own, tree in part.formulas.items()
        }
        edit = _as_edit(joined((part for _, part in parts), across_stages=True), formulas)
        prefill = replay.prefill if any(functions_in(tree) & ACROSS_TOKENS for tree, _ in formulas.values()) else 0
        found.append(edit | {"start": start, "prefill": prefill, "blocks": blocks(first.point, most)})
    return [own for at, own in enumerate(found) if own not in found[:at]]


def _in_every_norm(points: list[Point], first: Point, rewrite: Rewrite) -> Rewrite | None:
    """A trace finds a wrong value by the norm behind it, so it misses some where all norms share the slip."""

    def operands(point: Point) -> list[str]:
        source = next((name for name, own in named_in(points, point.block).items() if own is point.source), "")
        return [source, f"{point.name}.weight", f"{point.name}.bias"]

    if first.kind != "norm" or not set(names_in(tree := rewrite.formulas.get(first, OWN))) <= set(operands(first)):
        return None
    norms = {point.name: point for point in points if point.kind == "norm"}.values()
    return rewrite._replace(formulas={own: replaced(tree, dict(zip(operands(first), operands(own)))) for own in norms})


def _as_edit(parts: list[Rewrite], formulas: dict[str, tuple[Tree, list[int] | None]]) -> dict[str, Any]:
    return {
        "cause": parts[0].cause,
        "parts": [{"words": own.words, "names": [point.name for point in own.formulas]} for own in parts],
        "rewired": [json.dumps([name, written(tree), blocks]) for name, (tree, blocks) in formulas.items()],
    }


def usual_rewirings(network: Network, device: str) -> dict[str, list[dict[str, Any]]]:
    """For an engine that cannot be traced: slips of wiring, and of the positions that a decode step may have."""
    points = points_of(network, device)
    attending = next((own.block for own in points if own.side == "mixed"), 0)
    names, values = named_in(points, attending), {}

    def visit(point: Point, view: torch.Tensor) -> None:
        values.update({name: view.flatten(2).clone() for name, own in names.items() if own is point})

    with network.running("float64", device) as model:
        with watching(model, list(names.values()), PROBE[1], visit):
            model(input_ids=probe_ids(network, device))
        scope = Scope(model, network.blocks, attending, values)
        found = (steps_of(scope, names, own, values[own.name]) for own in names.values() if own.block == attending)
        steps = [own[0] for own in found if own]
    shifted = [
        Rewrite(
            {step.point: step.tree(replaced(step.form, {"position": ("+", "position", shift)}))},
            "position-ids",
            f"rotates {{}} by the position {shift:+d}",
        )
        for shift in (-1, 1)
        for step in steps
        if step.kind == "rotary"
    ]
    return {
        kind: [
            _as_edit([own], {point.name: (tree, None) for point, tree in own.formulas.items()}) for own in joined(some)
        ]
        for kind, some in (("wiring", list(rearrangements(names, steps))), ("decoding", shifted))
    }
