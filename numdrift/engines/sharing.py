"""Independent work, shared among several workers of the reference: on this machine's cards, or on a Ray cluster."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import queue
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from numdrift.engines import pool
from numdrift.engines.process import WorkerProcess
from numdrift.engines.reference import Reference
from numdrift.inputs.model import Model
from numdrift.protocol.channel import Message
from numdrift.protocol.devices import Card, processor
from numdrift.protocol.recipe import Recipe
from numdrift.records.errors import InputError
from numdrift.records.progress import progress
from numdrift.records.sentences import OutsideText, say
from numdrift.records.wording import count

Item = TypeVar("Item")
Done = TypeVar("Done")


class _OnThisMachine(Reference):
    """With a process of its own, outside the pool, which serves one thread only."""

    def __init__(self, main: Reference, card: Card | None, number: int, cores: int) -> None:
        vars(self).update(vars(main), card=card, launch=main.launch_on(card, f"reference-{number}"))
        env = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(cores)), **self.launch.env}
        self.process = WorkerProcess(self.launch.module, self.launch.python, env, self.launch.log)
        self.is_loaded = False

    def _send(self, load: dict[str, Any], op: str, arguments: dict[str, Any]) -> Message:
        if not self.is_loaded:
            self.process.call("load", **load)
            self.is_loaded = True
        return self.process.call(op, **arguments | {"device": "cuda" if self.card else "cpu"})

    def close(self) -> None:
        self.process.close()


class _Node:
    """Runs on a node of the cluster, which must see the model under the same name or path."""

    def __init__(self, model: Model, recipe: Recipe) -> None:
        self.model, self.recipe, self.logs = model, recipe, tempfile.TemporaryDirectory()

    @functools.cached_property
    def reference(self) -> Reference:
        return Reference(self.model, self.recipe, Path(self.logs.name))

    def answer(self, op: str, arguments: dict[str, Any]) -> Message:
        return self.reference.from_disk(op, **arguments | {"device": "cuda" if self.reference.card else "cpu"})


class _OnRay(Reference):
    def __init__(self, main: Reference, ray: Any, **resources: Any) -> None:
        vars(self).update(vars(main))
        self.ray, self.actor = ray, ray.remote(_Node).options(**resources).remote(main.model, main.recipe)

    def from_disk(self, op: str, **arguments: Any) -> Message:
        try:
            return self.ray.get(self.actor.answer.remote(op, arguments))
        except self.ray.exceptions.RayError as error:
            raise InputError(
                say(
                    "A node of the Ray cluster could not score its rollouts: {} Each needs numdrift, and the model"
                    " under the same name or path.",
                    OutsideText(str(error).strip().splitlines()[-1]),
                )
            ) from None

    def close(self) -> None:
        self.ray.kill(self.actor)


@contextlib.contextmanager
def joined(address: str) -> Iterator[Any]:
    """Gives the module `ray`. A program that has joined a cluster itself stays in it."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise InputError(
            say("Ray is missing. Install numdrift with its `ray` extra, here and on every node.")
        ) from None
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            except (ConnectionError, RuntimeError, ValueError) as error:
                raise InputError(f"Cannot join the Ray cluster at {address}: {error}. Check `ray status`.") from None
            stack.callback(ray.shutdown)
        yield ray


def _workers(main: Reference, most: int, address: str, stack: contextlib.ExitStack) -> Iterator[Any]:
    """None where the main one is enough. On a cluster, one for each free GPU, or without any one for each free node."""
    if address and most:
        progress("reference: joining the Ray cluster")
        ray = stack.enter_context(joined(address))
        free, cores = (
            ray.available_resources(),
            [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]],
        )
        wanted = [{"num_gpus": 1, "num_cpus": 0}] * int(free.get("GPU", 0))
        wanted = wanted or [{"num_cpus": own} for own in cores if own and free.get("CPU", 0) >= sum(cores)]
        yield from (_OnRay(main, ray, **own) for own in wanted[:most])
    elif len(cards := main.all_cards()[:most]) > 1:
        each = max(1, processor()["cores"] // len(cards))
        yield from (_OnThisMachine(main, card, number, each) for number, card in enumerate(cards, 1))


@contextlib.contextmanager
def sharing(main: Reference, items: int, address: str = "") -> Iterator[Callable]:
    """Gives a `map` for about so many items, whose function also takes a reference. `address` names a Ray cluster."""
    with contextlib.ExitStack() as stack:
        workers = []
        for worker in _workers(main, items, address, stack):
            workers.append(stack.enter_context(contextlib.closing(worker)))
        if workers:
            pool.close(main.launch)  # one of them takes its card
            progress(
                f"reference: {count(len(workers), 'worker')} {'of the Ray cluster' if address else 'on this machine'}"
            )
            yield functools.partial(_mapped, workers)
            return
        if address and items:
            progress(
                "reference: the Ray cluster has no free GPU, and not all of its nodes are idle, so this machine goes on"
            )
        yield lambda work, given: (work(item, main) for item in given)


def _mapped(workers: list[Reference], work: Callable[[Item, Reference], Done], items: Iterable[Item]) -> Iterator[Done]:
    """In the order of the items, and never far ahead of the one that is taken. Closing the workers ends its threads."""
    idle: queue.SimpleQueue[Reference] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def by_an_idle_one(item: Item) -> Done:
        worker = idle.get()
        try:
            return work(item, worker)
        finally:
            idle.put(worker)

    threads, running = ThreadPoolExecutor(len(workers)), deque[Future[Done]]()
    try:
        for item in items:
            running.append(threads.submit(by_an_idle_one, item))
            if len(running) > 2 * len(workers):
                yield running.popleft().result()
        yield from (own.result() for own in running)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
