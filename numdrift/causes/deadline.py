"""The time that a search for causes may take."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

SEARCH_MINUTES = 10.0

_deadline = ContextVar("deadline", default=math.inf)


@contextmanager
def time_limit(minutes: float) -> Iterator[None]:
    token = _deadline.set(time.monotonic() + 60 * minutes)
    try:
        yield
    finally:
        _deadline.reset(token)


def is_past() -> bool:
    return time.monotonic() > _deadline.get()
