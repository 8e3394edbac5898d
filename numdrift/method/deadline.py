"""The time that a search for causes may take."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from numdrift.records.errors import InputError
from numdrift.records.sentences import Sentence, say
from numdrift.records.wording import count

SEARCH_MINUTES = 10.0

_deadline = ContextVar("deadline", default=math.inf)


class OutOfTime(Exception):
    """Raised in place of a replay. The search that asked for it reports how far it came."""


@contextmanager
def time_limit(minutes: float) -> Iterator[None]:
    if isinstance(minutes, bool) or not isinstance(minutes, numbers.Real) or not minutes >= 0:
        raise InputError(f"`search_minutes` cannot be {minutes!r}. Give a number of minutes, 0 or more.")
    token = _deadline.set(time.monotonic() + 60 * minutes)
    try:
        yield
    finally:
        _deadline.reset(token)


def is_past() -> bool:
    return time.monotonic() >= _deadline.get()


def check_time() -> None:
    if is_past():
        raise OutOfTime


def stopped_after(changes: int) -> Sentence:
    done = say("after it had tried {}", count(changes, "change")) if changes else say("before it had tried any change")
    return say("The search for a cause reached its time limit {}. Raise `search_minutes` to let it finish.", done)
