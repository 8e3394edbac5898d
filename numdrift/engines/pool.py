"""Which workers are alive: the reference and the last engine, kept warm between requests."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import psutil

from numdrift.engines.process import WorkerProcess
from numdrift.protocol.channel import Message
from numdrift.protocol.machine import memory_limit
from numdrift.records.errors import EngineError

Role = Literal["reference", "engine"]


@dataclass(frozen=True)
class Launch:
    module: str
    python: str
    env: dict[str, str]
    log: Path = field(compare=False)  # no reason to start a worker again


@dataclass
class _Warm:
    process: WorkerProcess
    launch: Launch
    loaded: tuple[str, dict[str, Any]] | None = None
    on_gpu: bool = False
    reusable: bool = True

    def is_heavy(self) -> bool:
        """Whether it would be in another worker's way: vLLM claims most of a GPU's memory."""
        used = psutil.Process(self.process.child.pid).memory_info().rss
        return self.on_gpu or used > memory_limit() / 4


_warm: dict[Role, _Warm] = {}


def call(role: Role, launch: Launch, identity: str, load: dict[str, Any], op: str, /, **arguments: Any) -> Message:
    """Send a request to a worker that has run `load`. `identity` changes when the model's files do."""
    for other, worker in list(_warm.items()):
        if worker.process.child.poll() is not None or not worker.process.alive or (other != role and worker.is_heavy()):
            close(other)
    wanted = (identity, load)
    if (current := _warm.get(role)) and (
        current.launch != launch or not (current.loaded == wanted or current.reusable)
    ):
        close(role)
    if role not in _warm:
        _warm[role] = _Warm(WorkerProcess(launch.module, launch.python, launch.env, launch.log), launch)
    worker = _warm[role]
    try:
        if worker.loaded != wanted:
            reply = worker.process.call("load", **load).body
            worker.loaded, worker.on_gpu, worker.reusable = wanted, reply["device"] != "cpu", reply["reusable"]
        return worker.process.call(op, **arguments)
    except EngineError:
        close(role)  # whatever state the failure left must not colour the next measurement
        raise


def close(*roles: Role) -> None:
    for role in roles or list(_warm):
        if worker := _warm.pop(role, None):
            worker.process.close()
