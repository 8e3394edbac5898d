"""The lines of an engine's code that lie between its last right values and its first wrong one."""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import textwrap
from collections.abc import Iterator
from typing import Any

from numdrift.workers.locating.record import Rank

MOST_LINES = 8
Frame = tuple[int, int]  # a function's number, and a line


def source_lines(rank: Rank, nodes: list[int], reader: int | None = None) -> list[dict[str, Any]]:
    """`nodes` are the operations in between, in order. `reader` takes the wrong value, if it has been given another.

    Their own lines count first. Then come the calls that pass right values to them, and the lines without a tensor
    operation that set a variable of theirs.
    """
    stacks = {node: _stack(rank, node) for node in (*nodes, *([] if reader is None else [reader]))}
    own = [stacks[node][0] for node in nodes if stacks[node]]
    calls: list[Frame] = []
    for node, stack in stacks.items():
        for parent in rank.nodes[node].parents:
            if parent not in nodes or node == reader:
                calls += _entered(stack, _stack(rank, parent))
    frames = list(dict.fromkeys([*own, *calls])) or [stack[0] for stack in stacks.values() if stack]
    with_operations = {frame for stack in rank.stacks for frame in stack}
    for frame in frames:  # it grows, so that a chain of assignments is followed
        frames += [each for each in _assignments(rank, frame) if each not in with_operations and each not in frames]
    lines = {(rank.functions[function]["file"], line): rank.functions[function] for function, line in frames}
    kept = list(lines)[:MOST_LINES]
    files = list(dict.fromkeys(file for file, _ in kept))
    return [
        {"file": file, "line": line, "text": _text(own, line).strip(), "is_installed": own["is_installed"]}
        for file, line in sorted(kept, key=lambda place: (files.index(place[0]), place[1]))
        for own in [lines[file, line]]
    ]


def _text(function: dict[str, Any], line: int) -> str:
    return function["lines"].get(str(line), "")


def _stack(rank: Rank, node: int) -> list[Frame]:
    """Without frames that only pass their arguments on."""
    stack = rank.stacks[rank.nodes[node].stack]
    return [frame for frame in stack if "*args" not in _text(rank.functions[frame[0]], frame[1])] or list(stack)


def _entered(stack: list[Frame], earlier: list[Frame]) -> list[Frame]:
    """The calls that lead from where the `earlier` value was made, the outermost first."""
    shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(stack[::-1], earlier[::-1]))))
    return stack[::-1][shared:]


@functools.lru_cache(64)
def _statements(source: str) -> list[ast.stmt]:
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
        if setting:
            yield number, first + max(setting)


def _names(statement: ast.stmt, use: type) -> list[str]:
    return [node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, use)]
