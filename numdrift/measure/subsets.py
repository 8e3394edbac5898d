"""The smallest part of a list that still has an effect, in few tests."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def smallest_subset(items: list[T], holds: Callable[[list[T]], bool], most_tests: int | None = None) -> list[T]:
    """`holds` must be true of all the items, and false of the empty list. Earlier items are preferred.

    Each round bisects for the shortest prefix that holds together with the items found so far. Its last item is
    needed, and those behind it are not. Whatever is returned has been seen to hold, also when the tests run out.
    """
    needed: list[T] = []
    tests = 0
    while items:
        too_few, enough = 0, len(items)
        while enough - too_few > 1:
            if tests == most_tests:
                return items[:enough] + needed
            tests += 1
            middle = (too_few + enough) // 2
            if holds(items[:middle] + needed):
                enough = middle
            else:
                too_few = middle
        needed = [items[enough - 1], *needed]
        items = items[: enough - 1]
        if items and holds(needed):
            break
    return needed
