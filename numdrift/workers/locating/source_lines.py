"""The lines of an engine's code that lie between its last right values and its first wrong one."""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import re
import textwrap
from collections.abc import Container, Iterator
from enum import IntEnum, auto
from typing import Any

from numdrift.workers.locating.record import Rank
from numdrift.workers.tracing.recorder import IS_VIEW

MOST_LINES = 8
SETTINGS = 2  # of those lines
MODELS = "/models/"  # the folder in which vLLM, SGLang and transformers keep them
CHOOSES_NOTHING = re.compile(r"[\w, ]+= (\w+\.shape|\w+\.size\(\)|\[]|{})")
Frame = tuple[int, int]  # a function's number, and a line


class Breadth(IntEnum):
    """Where a slip may lie. Each includes those before it."""

    OPERATIONS = auto()
    SETTINGS = auto()  # lines without a tensor operation that set their variables, and the innermost call
    CALLS = auto()  # all that lead to them
    HANDED_ON = auto()  # those that a value came back through, and whatever set the last line's variables


def source_lines(rank: Rank, nodes: list[int], breadth: Breadth, streams: Container[int] = ()) -> list[dict[str, Any]]:
    """`nodes` are the operations in between, the likeliest first. Of too many lines, calls further in go first.

    Of the calls that hand on one of the right `streams`, only the last can have picked the wrong module.
    """
    main: list[Frame] = []
    inner: list[Frame] = []
    nodes = [node for node in nodes if not (_is_room(rank, node) or _is_in_a_tokenizer(rank, node))]
    for node in nodes:
        stack, parents = _stack(rank, node), [own for own in rank.nodes[node].parents if not rank.is_cached(own, node)]
        entered = {parent: _entered(stack, _stack(rank, parent)) for parent in parents if not _is_room(rank, parent)}
        calls = [own[-2:] if parent in streams else own for parent, own in entered.items()]
        if breadth is Breadth.HANDED_ON:
            calls += [_entered(_stack(rank, parent), stack)[:2] for parent in parents if parent not in nodes]
        calls = calls if breadth >= Breadth.CALLS else []
        is_deep_view = rank.nodes[node].flags & IS_VIEW and any(len(own) > 1 for own in calls)
        main += [*([] if is_deep_view else stack[:1]), *(own[0] for own in calls if own)]
        inner += [*stack[:1], *(frame for own in calls for frame in own)]
    first = _stack(rank, nodes[0]) if nodes else []
    # In an engine, many of the model's modules share the code of a norm or a product.
    in_the_model = [own for own in first if MODELS in rank.functions[own[0]]["file"]]
    main = list(dict.fromkeys([*main[:1], *in_the_model[:1], *main]))
    inner += first[1:2] if breadth >= Breadth.SETTINGS else []
    with_operations = {frame for stack in rank.stacks for frame in stack}
    settings = list(_assignments(rank, first[0])) if breadth is Breadth.HANDED_ON and first else []
    for frame in (waiting := [*main, *inner] if breadth >= Breadth.SETTINGS else []):
        new = [own for own in _assignments(rank, frame) if own not in with_operations and own not in settings]
        settings += new
        waiting += new
    frames = [*main[: MOST_LINES - SETTINGS], *settings[:SETTINGS], *main, *inner, *settings]
    lines = {(rank.functions[function]["file"], line): rank.functions[function] for function, line in frames}
    kept = list(lines)[:MOST_LINES]
    files = list(dict.fromkeys(file for file, _ in kept))
    return [
        {"file": file, "line": line, "text": _text(own, line).strip(), "is_installed": own["is_installed"]}
        for file, line in sorted(kept, key=lambda place: (files.index(place[0]), place[1]))
        for own in [lines[file, line]]
    ]


def _is_room(rank: Rank, node: int) -> bool:
    """Memory for a kernel to write to."""
    own = rank.nodes[node]
    is_view = own.flags & IS_VIEW and own.parents
    return all(_is_room(rank, parent) for parent in own.parents) if is_view else "empty" in own.operation


def _is_in_a_tokenizer(rank: Rank, node: int) -> bool:
    return any("/tokenization_" in rank.functions[function]["file"] for function, _ in _stack(rank, node))


def _text(function: dict[str, Any], line: int) -> str:
    return function["lines"].get(str(line), "")


def _stack(rank: Rank, node: int) -> list[Frame]:
    """Without frames that only pass their arguments on."""
    stack = rank.stacks[rank.nodes[node].stack]
    return [frame for frame in stack if "*args" not in _text(rank.functions[frame[0]], frame[1])] or list(stack)


def _entered(stack: list[Frame], earlier: list[Frame]) -> list[Frame]:
    """The calls that lead from where the `earlier` value was made, the outermost first. One line may hold both."""
    shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(stack[::-1], earlier[::-1]))))
    is_nested = False
    if 0 < shared < min(len(stack), len(earlier)):
        (function, line), (other, earlier_line) = stack[-shared - 1], earlier[-shared - 1]
        is_nested = function != other or line < earlier_line
    return stack[::-1][shared - is_nested :]


@functools.lru_cache(64)
def _statements(source: str) -> list[Any]:
    """A function's last statement may go on behind its last line with code."""
    for ending in ("", ")", "))", "]", "])"):
        with contextlib.suppress(SyntaxError):
            return [
                node for node in ast.walk(ast.parse(textwrap.dedent(source) + ending)) if isinstance(node, ast.stmt)
            ]
    return []


def _assignments(rank: Rank, frame: Frame) -> Iterator[Frame]:
    """For each variable of the line, the last earlier line of its function that sets it."""
    number, line = frame
    lines = rank.functions[number]["lines"]
    if not (lines and rank.functions[number]["is_function"]):
        return
    first = int(next(iter(lines))) - 1
    statements = _statements("".join(lines.values())) or _statements("".join(list(lines.values())[:-1]))
    simple = [own for own in statements if not hasattr(own, "body")]
    here = [own for own in simple if own.lineno <= line - first <= (own.end_lineno or 0)]
    for name in dict.fromkeys(name for own in here for name in _names(own, ast.Load)):
        setting = [own.lineno for own in simple if own.lineno < here[0].lineno and name in _names(own, ast.Store)]
        if setting and not CHOOSES_NOTHING.fullmatch(_text(rank.functions[number], first + max(setting)).strip()):
            branches = [own for own in statements if isinstance(own, ast.If) and own.end_lineno < here[0].lineno]
            yield from ((number, first + own.lineno) for own in branches if own.lineno < max(setting) <= own.end_lineno)
            yield number, first + max(setting)


def _names(statement: ast.stmt, use: type) -> list[str]:
    return [node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, use)]
