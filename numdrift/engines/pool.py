"""The running workers. Each keeps its model loaded until another one needs the memory."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from numdrift.engines.process import WorkerProcess
from numdrift.protocol import devices
from numdrift.protocol.channel import Message
from numdrift.protocol.devices import memory_limit
from numdrift.records.errors import EngineError

MOST_IDLE = 5
TOKENIZER_REQUESTS = ("tokenize", "cut", "decode", "token_texts", "prompt_ids", "prompt_readings", "tokenizer_facts")


@dataclass(frozen=True)
class Needs:
    """The memory that a worker needs to compute."""

    host_bytes: int = 0
    cards: frozenset[str] = frozenset()  # by UUID
    card_bytes: int = 0  # on each
    can_release: bool = False  # it gives its memory back on request, and so need not end

    def is_rival_of(self, other: Needs) -> bool:
        return bool(self.cards & other.cards) or self.host_bytes + other.host_bytes > memory_limit()


@dataclass(frozen=True)
class Launch:
    module: str
    python: str
    env: dict[str, str]
    log: Path = field(compare=False)  # another log is no reason to restart a worker
    needs: Needs = field(default=Needs(), compare=False)


@dataclass(eq=False)
class _Worker:
    process: WorkerProcess
    launch: Launch
    loaded: tuple[str, dict[str, Any]] | None = None
    reusable: bool = True
    has_room: bool = False  # memory was freed for it, and it has not given that up since

    @property
    def is_alive(self) -> bool:
        return self.process.alive and self.process.child.poll() is None

    def is_up_to_date(self) -> bool:
        with contextlib.suppress(EngineError):
            return self.is_alive and not self.process.call("is_outdated").body["outdated"]
        return False

    def can_take(self, wanted: tuple[str, dict[str, Any]]) -> bool:
        if self.loaded is None:
            return self.is_up_to_date()
        return self.is_alive and (self.loaded == wanted or self.reusable)

    @property
    def host_bytes(self) -> int:
        """Without mapped files, which the system reclaims by itself."""
        used = psutil.Process(self.process.child.pid).memory_info() if self.is_alive else None
        return used.rss - used.shared if used else 0

    def free_memory(self) -> None:
        self.has_room = False
        if self.launch.needs.can_release:
            with contextlib.suppress(EngineError):
                self.process.call("release")
                return
        close(self.launch)


_warm: list[_Worker] = []  # the most recently used first


def _lacks_host_memory(worker: _Worker) -> bool:
    unclaimed = min(psutil.virtual_memory().available, memory_limit() - sum(other.host_bytes for other in _warm))
    return unclaimed + worker.host_bytes < worker.launch.needs.host_bytes


def _lacks_card_memory(needs: Needs) -> bool:
    own = [card for card in devices.installed_cards() if card.uuid in needs.cards]
    return not devices.has_room(own, needs.card_bytes)


def _make_room(worker: _Worker) -> None:
    """Free memory for `worker` as needed: first from workers that can stay alive, then the least recently used."""
    needs = worker.launch.needs
    holders = [other for other in reversed(_warm) if other is not worker and other.has_room]
    for other in sorted(holders, key=lambda other: not other.launch.needs.can_release):
        shares_card = bool(needs.cards & other.launch.needs.cards)
        # vLLM sizes its KV cache by the free memory, so spare memory on its card is always released.
        is_in_the_way = shares_card and (other.launch.needs.can_release or _lacks_card_memory(needs))
        if is_in_the_way or _lacks_host_memory(worker):
            other.free_memory()
    worker.has_room = True


def free_cards() -> None:
    for worker in [worker for worker in _warm if worker.has_room and worker.launch.needs.cards]:
        worker.free_memory()


def is_loaded(launch: Launch, identity: str, load: dict[str, Any]) -> bool:
    return any(worker.launch == launch and worker.loaded == (identity, load) and worker.is_alive for worker in _warm)


def _started(launch: Launch) -> _Worker:
    return _Worker(WorkerProcess(launch.module, launch.python, launch.env, launch.log), launch)


def start(launch: Launch) -> None:
    """Have a worker do its imports while others work. It holds no model, and no GPU, before its first request."""
    if not any(worker.launch == launch for worker in _warm):
        _warm.insert(0, _started(launch))


def call(launch: Launch, identity: str, load: dict[str, Any], op: str, /, **arguments: Any) -> Message:
    """Send a request to a worker that has run `load`. `identity` changes when the model's files do."""
    for number, other in enumerate([worker for worker in _warm if worker.launch != launch]):
        if number >= MOST_IDLE or not other.is_alive:
            close(other.launch)
    wanted = (identity, load)
    worker = next((worker for worker in _warm if worker.launch == launch), None)
    if not (worker and worker.can_take(wanted)):
        close(launch)
        worker = _started(launch)
    worker.launch = launch
    _warm[:] = [worker, *(other for other in _warm if other is not worker)]
    try:
        if worker.loaded != wanted or not (worker.has_room or op in TOKENIZER_REQUESTS):
            _make_room(worker)
        if worker.loaded != wanted:
            worker.loaded, worker.reusable = wanted, worker.process.call("load", **load).body["reusable"]
        return worker.process.call(op, **arguments)
    except EngineError:
        close(launch)  # a failed worker may hold bad state
        raise
    except KeyboardInterrupt:
        close()
        raise


def unload(launch: Launch) -> None:
    """Have a reusable worker read its files again before its next request."""
    for worker in _warm:
        if worker.launch == launch:
            worker.loaded = None


def close_outdated() -> None:
    """A user who has just patched their engine must not be shown the numbers of its old code.

    A worker that was started early may still be importing, so it is asked on its first use.
    """
    for worker in list(_warm):
        if worker.loaded and not worker.is_up_to_date():
            close(worker.launch)


def close(launch: Launch | None = None) -> None:
    """End one worker, or all."""
    for worker in [worker for worker in _warm if launch in (None, worker.launch)]:
        _warm.remove(worker)
        worker.process.close()


def close_module(module: str) -> None:
    """End the workers of one kind."""
    for worker in [worker for worker in _warm if worker.launch.module == module]:
        close(worker.launch)
