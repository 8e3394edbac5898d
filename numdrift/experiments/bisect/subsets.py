"""The smallest part of a list that still has an effect, in few tests."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def smallest(items: list[T], holds: Callable[[list[T]], bool], most_tests: int | None = None) -> list[T]:
    """`holds` is true of all the items, and false of none. Earlier items are preferred.

    Each round finds, by bisection, the last item that is needed. Whatever is returned has been seen to hold, also
    when the tests run out.
    """
    needed, tests = list[T](), 0
    while items:
        fails, enough = 0, len(items)
        while enough - fails > 1:
            if tests == most_tests:
                return items[:enough] + needed
            middle, tests = (fails + enough) // 2, tests + 1
            fails, enough = (fails, middle) if holds(items[:middle] + needed) else (middle, enough)
        needed, items = [items[enough - 1], *needed], items[: enough - 1]
        if items and holds(needed):
            break
    return needed
