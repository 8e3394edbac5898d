"""Finds the formula of each of the reference's steps, by trying the usual ones on its own values."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from numdrift.workers.huggingface.sweep import UNFIT
from numdrift.workers.locating.formulas import Tree, parsed, replaced
from numdrift.workers.locating.matching import token_errors
from numdrift.workers.locating.points import Point
from numdrift.workers.locating.scope import Scope

SAME = 1e-6  # relative; some constants of a float64 pass were made in float32
# Two ways to write one function are both listed, since one slip turns each into something else.
NORMS = (
    "weight * (x * rsqrt(mean(x ** 2.0) + {eps}))",
    "weight * (x / sqrt(mean(x * x) + {eps}))",
    "(1.0 + weight) * (x * rsqrt(mean(x ** 2.0) + {eps}))",
    "weight * ((x - mean(x)) / sqrt(var(x) + {eps})) + bias",
    "weight * ((x - mean(x)) / sqrt(var(x) + {eps}))",
)
ACTIVATIONS = (
    *("silu(x)", "x * sigmoid(x)", "gelu(x)", "gelu_tanh(x)", "relu(x)", "relu(x) ** 2.0", "x * sigmoid(1.702 * x)"),
    "0.5 * x * (1.0 + tanh(0.7978845608028654 * (x + 0.044715 * x ** 3.0)))",
)
ANGLES = ("position * frequency", "position * {base} ** (-pair / {pairs})")
ROTATIONS = (
    "join(first(x) * cos({0}) - second(x) * sin({0}), second(x) * cos({0}) + first(x) * sin({0}))",
    "x * join(cos({0}), cos({0})) + join(-second(x), first(x)) * join(sin({0}), sin({0}))",
    "weave(even(x) * cos({0}) - odd(x) * sin({0}), odd(x) * cos({0}) + even(x) * sin({0}))",
)
MASKS = ("hide({}, distance < 0)", "{}", "hide({}, (distance < 0) | (distance >= {window}))")
SHARES = ("at({0}, {1}) / sum_over_heads(at({0}, {1}))", "at({0}, {1})")
EXPERTS = "sum_over_heads(by_expert({act}(first({up})) * second({up}), down, {chosen}) * ({share}))"


class Step(NamedTuple):
    point: Point
    kind: str
    form: Tree  # with names such as `x`, so that two steps can share it
    bound: dict[str, Tree]
    beside: Tree = None  # the rest of each head, if the form is for a part

    def tree(self, form: Tree | None = None) -> Tree:
        tree = replaced(self.form if form is None else form, self.bound)
        return ("join", tree, self.beside) if self.beside else tree


def terms_before(names: dict[str, Point], point: Point, width: int) -> list[Tree]:
    """Earlier values of that width, the latest first, and then the slices of fused ones."""
    earlier = list(itertools.takewhile(lambda item: item[1] is not point, names.items()))[::-1]
    slices = [
        ("part", name, start, start + width)
        for name, own in earlier
        if own.kind == "linear" and width < own.width <= 16 * width
        for start in dict.fromkeys((0, max(0, own.width - 2 * width), own.width - width))
    ]
    return [*(name for name, own in earlier if own.width == width), *slices]


def steps_of(scope: Scope, names: dict[str, Point], point: Point, own: torch.Tensor) -> list[Step]:
    """The ways to write what gives the point's `own` value. None may be known."""
    found: list[Step] = []
    for step in _guesses(scope, names, point):
        if found and (step.kind, step.bound) != (found[0].kind, found[0].bound):
            break
        try:
            if token_errors(scope.evaluate(step.tree(), point)[0], own[0]).max() < SAME:
                found.append(step)
        except UNFIT:
            continue
    return found


def _guesses(scope: Scope, names: dict[str, Point], point: Point) -> Iterator[Step]:
    def each(kind: str, texts: Any, **bound: Tree) -> Iterator[Step]:
        return (Step(point, kind, parsed(text), bound) for text in texts)

    module, config = scope.model.get_submodule(point.module), scope.model.config.get_text_config()
    source = next((name for name, own in names.items() if own is point.source), "")
    weights = {"weight": f"{point.name}.weight", "bias": f"{point.name}.bias"}
    if point.kind == "norm":
        eps = next((getattr(module, name) for name in ("eps", "variance_epsilon") if hasattr(module, name)), None)
        yield from each("norm", (text.format(eps=float(eps or 0)) for text in NORMS), x=source, **weights)
    elif point.kind == "linear":
        bias = f" + {weights['bias']}" if getattr(module, "bias", None) is not None else ""
        yield from each("linear", [f"linear({source or 0}, {weights['weight']}){bias}"])
    elif point.kind == "activation":
        yield from each("activation", ACTIVATIONS, x=source)
    elif point.kind == "experts":
        routers = [name for name, own in names.items() if own.stage.endswith("router") and own.side == "out"]
        bound = {"x": source, "gate_up": f"{point.name}.gate_up_proj", "down": f"{point.name}.down_proj"}
        for router in routers:
            yield from each("experts", _experts(getattr(config, "num_experts_per_tok", 1)), **bound, router=router)
    elif point.side == "mixed":
        inputs = {
            side: name for name, own in names.items() for _, side, _ in own.axes if side in ("query", "key", "value")
        }
        times = point.width // names[inputs["key"]].width if "key" in inputs else 1
        scale = float(getattr(module, "scaling", None) or point.inner**-0.5)
        yield from each("attention", _attention(times, scale, getattr(config, "sliding_window", 0) or 0), **inputs)
    else:
        terms = terms_before(names, point, point.width)
        yield from (Step(point, "sum", term, {}) for term in terms)
        for symbol, pair in itertools.product("+*", itertools.combinations(terms[::-1], 2)):
            yield Step(point, "sum", (symbol, *pair), {})
        yield from (Step(point, "sum", ("+", ("+", a, b), c), {}) for a, b, c in itertools.combinations(terms[:8], 3))
        rope = getattr(config, "rope_parameters", None) or {}
        base = (rope.get(scope.layer_type) or rope).get("rope_theta") or getattr(config, "rope_theta", 1)
        by_base = ANGLES[1].format(base=float(base), pairs=float(point.inner // 2))
        texts = [text.format(ANGLES[0]) for text in ROTATIONS] + [text.format(by_base) for text in ROTATIONS[1:]]
        for term in terms:
            yield from each("rotary", texts, x=term)
        rotated = 2 * len(scope.frequencies)
        for term in terms if 0 < rotated < point.inner else ():
            for step in each("rotary", texts[: len(ROTATIONS)], x=("front", term, rotated)):
                yield step._replace(beside=("back", term, rotated))
        for term in terms[:1]:  # a module of the model's own, or a plain function
            yield from each("activation", ACTIVATIONS, x=term)


def _attention(times: int, scale: float, window: int) -> Iterator[str]:
    key, value = (f"grouped({name}, {times})" if times > 1 else name for name in ("key", "value"))
    for mask in MASKS:
        yield f"mix(softmax({mask.format(f'dot(query, {key}) * {scale}', window=window)}), {value})"


def _experts(count: int) -> Iterator[str]:
    for scores, share, act in itertools.product(("softmax(router)", "router"), SHARES, ("silu", "gelu", "gelu_tanh")):
        chosen = f"best({scores}, {count})"
        up = f"by_expert(x, gate_up, {chosen})"
        yield EXPERTS.format(act=act, up=up, chosen=chosen, share=share.format(scores, chosen))
