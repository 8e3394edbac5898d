"""Tell numdrift how far a long request has come."""

from __future__ import annotations

import time
from multiprocessing.connection import Connection

from numdrift.protocol.channel import PROGRESS, Message, send

PAUSE = 2.0  # seconds; a shorter request reports nothing

_connection: Connection | None = None
_last = 0.0


def begin(connection: Connection) -> None:
    global _connection, _last
    _connection, _last = connection, time.monotonic()


def report(done: int, total: int, what: str) -> None:
    if _connection and time.monotonic() - _last >= PAUSE:
        send(_connection, Message({PROGRESS: [done, total, what]}))
        begin(_connection)
