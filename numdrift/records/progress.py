"""Lines of progress, and for long work an estimate of the time that is left."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

FIRST_PAUSE = 30.0  # seconds between lines
LONGEST_PAUSE = 300.0

Item = TypeVar("Item")


def progress(message: str) -> None:
    print(message, flush=True)


class Pace:
    """Prints at growing intervals, and so never for short work."""

    def __init__(self) -> None:
        self.started, self.due = time.monotonic(), FIRST_PAUSE
        self.ends_after = 0.0  # seconds from the start; 0 if unknown
        self.state = ""

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def advance(self, done: int, total: int, what: str) -> None:
        self.ends_after = self.elapsed * total / done if done else 0.0
        self.state = f"{done:,} of {total:,} {what}"
        self.print_if_due()

    def print_if_due(self) -> None:
        if (elapsed := self.elapsed) < self.due:
            return
        self.due = elapsed + min(elapsed, LONGEST_PAUSE)
        if self.ends_after > elapsed:
            progress(f"  {self.state}; about {duration(self.ends_after - elapsed)} to go")
        else:
            progress(f"  still working after {duration(elapsed)}")


def paced(items: Iterable[Item], what: str) -> Iterator[Item]:
    """`what` names the items that are done, as in "changes tried"."""
    waiting, pace = list(items), Pace()
    for done, item in enumerate(waiting):
        pace.advance(done, len(waiting), what)
        yield item


def duration(seconds: float) -> str:
    return f"{max(seconds, 1):.0f} s" if seconds < 90 else f"{seconds / 60:,.0f} minutes"
