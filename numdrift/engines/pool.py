"""Which workers are alive. Small ones on a CPU stay warm; on a GPU, or with a large model, only one runs."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from numdrift.engines.process import WorkerProcess
from numdrift.protocol.channel import Message
from numdrift.protocol.machine import memory_limit
from numdrift.records.errors import EngineError

MOST_IDLE = 4
IDLE_SHARE = 0.25  # of the memory, for all idle workers together


@dataclass(frozen=True)
class Launch:
    module: str
    python: str
    env: dict[str, str]
    log: Path = field(compare=False)  # no reason to start a worker again


@dataclass(eq=False)
class _Warm:
    process: WorkerProcess
    launch: Launch
    loaded: tuple[str, dict[str, Any]] | None = None
    on_gpu: bool = False
    reusable: bool = True

    @property
    def is_alive(self) -> bool:
        return self.process.alive and self.process.child.poll() is None


_warm: list[_Warm] = []  # the most recently used first


def _make_room(launch: Launch) -> None:
    """Close the workers that would be in the way: vLLM claims most of a GPU's memory."""
    room = IDLE_SHARE * memory_limit()
    for number, worker in enumerate([worker for worker in _warm if worker.launch != launch]):
        used = psutil.Process(worker.process.child.pid).memory_info().rss if worker.is_alive else 0
        if not worker.is_alive or worker.on_gpu or used > room or number >= MOST_IDLE:
            close(worker.launch)
        else:
            room -= used


def _started(launch: Launch) -> _Warm:
    return _Warm(WorkerProcess(launch.module, launch.python, launch.env, launch.log), launch)


def start(launch: Launch) -> None:
    """Have a worker do its imports while others work. It holds no model, and no GPU, before its first request."""
    if not any(worker.launch == launch for worker in _warm):
        _warm.insert(0, _started(launch))


def call(launch: Launch, identity: str, load: dict[str, Any], op: str, /, **arguments: Any) -> Message:
    """Send a request to a worker that has run `load`. `identity` changes when the model's files do."""
    _make_room(launch)
    wanted = (identity, load)
    worker = next((worker for worker in _warm if worker.launch == launch), None)
    if not (worker and worker.is_alive and (worker.loaded == wanted or worker.reusable)):
        close(launch)
        worker = _started(launch)
    _warm[:] = [worker, *(other for other in _warm if other is not worker)]
    try:
        if worker.loaded != wanted:
            reply = worker.process.call("load", **load).body
            worker.loaded, worker.on_gpu, worker.reusable = wanted, reply["device"] != "cpu", reply["reusable"]
        return worker.process.call(op, **arguments)
    except EngineError:
        close(launch)  # whatever state the failure left must not colour the next measurement
        raise
    except KeyboardInterrupt:
        close()
        raise


def close_outdated() -> None:
    """A user who has just patched their engine must not be shown the numbers of its old code."""
    for worker in list(_warm):
        with contextlib.suppress(EngineError):
            if worker.is_alive and not worker.process.call("is_outdated").body["outdated"]:
                continue
        close(worker.launch)


def close(launch: Launch | None = None) -> None:
    """End one worker, or all."""
    for worker in [worker for worker in _warm if launch in (None, worker.launch)]:
        _warm.remove(worker)
        worker.process.close()
