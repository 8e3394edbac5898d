"""A step of the model as a formula, such as `weight * (x * rsqrt(mean(x ** 2) + 1e-06))`, which can be edited and run.

Values have the axes (texts, tokens, heads, channels), with one head outside attention. docs/tracing.md lists the names.
"""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from numdrift.workers.huggingface.rounding import rounded

ROUNDINGS = ("bfloat16", "float16")
Tree = Any  # a name, a number, or a tuple of a function's name and its arguments
LONGEST = 4096  # tokens for attention, whose scores are held whole

ARITHMETIC = {
    "+": (ast.Add, operator.add),
    "-": (ast.Sub, operator.sub),
    "*": (ast.Mult, operator.mul),
    "/": (ast.Div, operator.truediv),
    "//": (ast.FloorDiv, operator.floordiv),
    "%": (ast.Mod, operator.mod),
    "**": (ast.Pow, operator.pow),
}
COMPARISONS = {
    "<": (ast.Lt, operator.lt),
    "<=": (ast.LtE, operator.le),
    ">": (ast.Gt, operator.gt),
    ">=": (ast.GtE, operator.ge),
    "==": (ast.Eq, operator.eq),
    "!=": (ast.NotEq, operator.ne),
    "|": (ast.BitOr, operator.or_),
}
OPERATORS = ARITHMETIC | COMPARISONS
_SYMBOLS = {kind: symbol for symbol, (kind, _) in OPERATORS.items()}


class LinearWeights(NamedTuple):
    """A matrix, or one for each expert. As no tensor, it cannot be broadcast against one by mistake."""

    matrix: torch.Tensor


def _along(axes: dict[str, Any], functions: dict[str, Callable]) -> dict[str, Callable]:
    return {
        f"{name}{where}": functools.partial(own, dim=dim)
        for name, own in functions.items()
        for where, dim in axes.items()
    }


def _sample_variance(x: torch.Tensor, dim: Any) -> torch.Tensor:
    squares = (x - x.mean(dim, keepdim=True)).square()
    return squares.sum(dim, keepdim=True) / (torch.ones_like(x).sum(dim, keepdim=True) - 1)


ELEMENTWISE = {
    **{name: getattr(torch, name) for name in ("sqrt", "rsqrt", "exp", "log", "abs", "square", "sin", "cos", "tanh")},
    **{name: getattr(functional, name) for name in ("sigmoid", "silu", "gelu", "relu", "mish", "softplus")},
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}
REDUCTIONS = _along(
    {"": -1, "_of_all_heads": (-2, -1), "_over_heads": -2, "_over_tokens": 1},
    {
        **{name: functools.partial(getattr(torch, name), keepdim=True) for name in ("mean", "sum", "amax", "amin")},
        **{name: functools.partial(getattr(torch, name), keepdim=True, correction=0) for name in ("var", "std")},
        "sample_var": _sample_variance,
        "sample_std": lambda x, dim: _sample_variance(x, dim).sqrt(),
    },
)
SOFTMAXES = _along(
    {"": -1, "_over_heads": -2, "_over_tokens": 1},
    {name: getattr(torch, name) for name in ("softmax", "log_softmax", "cumsum")},
)
HALVES = {
    "first": lambda x: x[..., : x.shape[-1] // 2],
    "second": lambda x: x[..., x.shape[-1] // 2 :],
    "even": lambda x: x[..., 0::2],
    "odd": lambda x: x[..., 1::2],
}
JOINS = {
    "join": lambda one, other: torch.cat([one, other], -1),
    "weave": lambda one, other: torch.stack([one, other], -1).flatten(-2),
}
HEADS = {
    "grouped": lambda x, times: x.repeat_interleave(times, 2),
    "tiled": lambda x, times: x.repeat(1, 1, times, 1),
}

REARRANGING = {*HALVES, *JOINS, *HEADS, "part", "front", "back", "reordered", "regrouped", "from_token", "heads_first"}


def _dot(queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    if keys.shape[1] > LONGEST:
        raise ValueError("too long for attention as a formula")
    return torch.einsum("bthd,bshd->bths", queries, keys)


def _by_expert(x: torch.Tensor, weights: LinearWeights, chosen: torch.Tensor) -> torch.Tensor:
    x, found = x.expand(*chosen.shape, -1), x.new_zeros(*chosen.shape, weights.matrix.shape[1])
    for expert in chosen.unique().tolist():
        own = weights.matrix[expert]
        found[chosen == expert] = functional.linear(x[chosen == expert].to(own.dtype), own).to(x.dtype)
    return found


def _linear(x: torch.Tensor, weights: LinearWeights) -> torch.Tensor:
    return functional.linear(x.flatten(2).to(weights.matrix.dtype), weights.matrix).to(x.dtype)[:, :, None]


def step_by_step(function: Callable, x: torch.Tensor, prefill: int) -> torch.Tensor:
    """A function across tokens sees the prefill at once, and each later token alone."""
    first, later = x[:, :prefill], x[:, prefill:]
    alone = function(later.flatten(0, 1)[:, None]).view_as(later) if later.numel() else later
    return torch.cat([function(first).expand_as(first), alone], 1)


def _in_slices(x: torch.Tensor, slices: int) -> torch.Tensor:
    return x.flatten(2).unflatten(2, (slices, -1))


FUNCTIONS: dict[str, Callable] = {
    **{symbol: function for symbol, (_, function) in OPERATORS.items()},
    **ELEMENTWISE,
    **REDUCTIONS,
    **SOFTMAXES,
    **HALVES,
    **JOINS,
    **HEADS,
    **{dtype: functools.partial(rounded, dtype=dtype) for dtype in ROUNDINGS},
    "front": lambda x, count: x[..., :count],
    "back": lambda x, count: x[..., count:],
    "negative": operator.neg,
    "min": lambda x, limit: x.clamp(max=limit),
    "max": lambda x, limit: x.clamp(min=limit),
    "dot": _dot,
    "hide": lambda scores, where: scores.masked_fill(where, -torch.inf),
    # A fused kernel gives zeros for a query that sees no key, and plain code NaN.
    "mix": lambda shares, values: FUNCTIONS["raw_mix"](shares.nan_to_num(), values),
    "raw_mix": lambda shares, values: torch.einsum("bths,bshd->bthd", shares, values),
    "linear": _linear,
    "transposed": lambda weights: LinearWeights(weights.matrix.transposed if weights.matrix.ndim == 2 else None),
    "best": lambda scores, count: scores.flatten(2).topk(count).indices,
    "at": lambda scores, chosen: scores.flatten(2).gather(2, chosen)[..., None],
    "by_expert": _by_expert,
    "by_slice": lambda x, *factors: (_in_slices(x, len(factors)) * x.new_tensor(factors)[:, None]).view_as(x),
    "reordered": lambda x, *order: _in_slices(x, len(order))[:, :, list(order)].reshape(x.shape),
    "regrouped": lambda x, size, rows: x.flatten(2).unflatten(2, (-1, rows, size // rows)).mT.reshape(x.shape),
    "heads_first": lambda x: x.transpose(1, 2).reshape(x.shape),
    "from_token": lambda x, shift: x[:, (torch.arange(x.shape[1]) + shift).clamp(0, x.shape[1] - 1)],
}
ACROSS_TOKENS = {"heads_first", *(name for name in FUNCTIONS if name.endswith("_over_tokens"))}


@functools.lru_cache(1024)
def parsed(text: str) -> Tree:
    return _tree(ast.parse(text, mode="eval").body)


def _tree(node: Any) -> Tree:
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.UnaryOp):
        inner = _tree(node.operand)
        return -inner if isinstance(inner, (int, float)) else ("negative", inner)
    if isinstance(node, ast.BinOp):
        return _SYMBOLS[type(node.op)], _tree(node.left), _tree(node.right)
    if isinstance(node, ast.Compare):
        return _SYMBOLS[type(node.ops[0])], _tree(node.left), _tree(node.comparators[0])
    if isinstance(node, ast.Call):
        return (ast.unparse(node.func), *map(_tree, node.args))
    return ast.unparse(node)


def written(tree: Tree, digits: int = 17) -> str:
    return ast.unparse(ast.parse(_in_brackets(tree, digits)))


def _in_brackets(tree: Tree, digits: int) -> str:
    if not isinstance(tree, tuple):
        return f"({float(f'{tree:.{digits}g}') if isinstance(tree, float) else tree})"
    name, parts = tree[0], [_in_brackets(part, digits) for part in tree[1:]]
    if name in OPERATORS:
        return f"({parts[0]} {name} {parts[1]})"
    return f"(-{parts[0]})" if name == "negative" else f"{name}({', '.join(parts)})"


def differences(old: Tree, new: Tree) -> Iterator[tuple[Tree, Tree]]:
    """The smallest parts in which two formulas differ."""
    is_alike = isinstance(old, tuple) and isinstance(new, tuple) and (old[0], len(old)) == (new[0], len(new))
    if is_alike and (old == new or old[1:] != new[:0:-1]):
        for parts in zip(old[1:], new[1:]):
            yield from differences(*parts)
    elif old != new:
        yield old, new


def subtrees(tree: Tree) -> Iterator[Tree]:
    """The whole first."""
    yield tree
    for part in tree[1:] if isinstance(tree, tuple) else ():
        yield from subtrees(part)


@functools.lru_cache(2**14)
def names_in(tree: Tree) -> list[str]:
    return list(dict.fromkeys(part for part in subtrees(tree) if isinstance(part, str)))


def functions_in(tree: Tree) -> set[str]:
    return {part[0] for part in subtrees(tree) if isinstance(part, tuple)}


def replaced(tree: Tree, changes: Mapping[Tree, Tree]) -> Tree:
    """Everywhere, and all at once. A count such as 2 is not the number 2.0."""
    if isinstance(tree, tuple):
        return changes[tree] if tree in changes else (tree[0], *(replaced(part, changes) for part in tree[1:]))
    is_changed = tree in changes and (isinstance(tree, str) or any(type(old) is type(tree) for old in changes))
    return changes[tree] if is_changed else tree


def replaced_once(tree: Tree, old: Tree, new: Tree) -> Iterator[Tree]:
    """In each single place."""
    if tree == old and type(tree) is type(old):
        yield new
    elif isinstance(tree, tuple):
        for at in range(1, len(tree)):
            yield from ((*tree[:at], part, *tree[at + 1 :]) for part in replaced_once(tree[at], old, new))
