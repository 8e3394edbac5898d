"""One load run: record the idle answers, warm up, then send the workload and keep its timings."""

from __future__ import annotations

import asyncio
import contextlib
import resource
import threading
import time
import uuid
from array import array
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np
import uvloop

from numdrift.load.client import LOST, REFUSED, TIMED_OUT, Client
from numdrift.load.plan import TIMINGS, LoadPlan
from numdrift.load.replies import Failure, Reply
from numdrift.load.values import Values
from numdrift.load.workload import KNOWN_TOKENS, Request, Workload, logprob_fields
from numdrift.records.sentences import OutsideText, Public, Sentence, said_by, say
from numdrift.records.wording import excerpt

TICK = 0.02  # seconds between measurements of the client's own lag
IDLE_TRIES = 3
DEAD_AFTER = 8  # requests in a row without an answer
INTERRUPTED = say("interrupted")
# A model may ship a penalty as its default. Under one, two tokens can be tied although their logprobs are far apart.
NO_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
CLIENT_TIMINGS = ("wait", "wait and e2el", "lag")  # these depend on the client too


def _numbers() -> array:
    return array("f")  # four bytes each: a long run has millions of gaps


@dataclass
class Measurements:
    plan: LoadPlan
    values: Values
    seconds: dict[str, array] = field(
        default_factory=lambda: {name: _numbers() for name in (*TIMINGS, *CLIENT_TIMINGS)}
    )
    failures: Counter[str] = field(default_factory=Counter)
    examples: dict[str, Sentence] = field(default_factory=dict)  # by kind of failure
    completed: int = 0
    good: int = 0  # right, and within the goodput limits
    input_tokens: int = 0
    output_tokens: int = 0
    without_usage: int = 0
    short: int = 0  # replies with fewer tokens than were asked for
    sparse: int = 0  # replies that streamed far less than `usage` counts
    hidden_tokens: int = 0
    duration: float = 0
    client_cpu: float = 0  # seconds
    ending: Sentence | None = None  # why the run stopped early
    notes: list[Sentence] = field(default_factory=list)


class _Driver:
    def __init__(self, plan: LoadPlan) -> None:
        self.plan, self.workload = plan, Workload(plan)
        self.found = Measurements(plan, Values(plan), notes=self.workload.notes)
        self.interrupt = threading.Event()
        self.in_flight = self.unanswered = 0
        self.started = 0.0
        self.known_fields: dict[str, Any] = {}

    def _fields_of_known(self) -> dict[str, Any]:
        # A fresh salt keeps vLLM's prefix cache from serving a known prompt, which would make it look faster.
        if "cache_salt" in self.known_fields:
            return {**self.known_fields, "cache_salt": uuid.uuid4().hex}
        return self.known_fields

    def _note_failure(self, failure: Failure) -> None:
        self.found.examples.setdefault(failure.kind, self._detail_of(failure))

    def _detail_of(self, failure: Failure) -> Sentence:
        said = said_by(failure)
        if not isinstance(said, OutsideText):
            return said
        text = " ".join(said.split())
        for secret in (word for value in self.plan.headers.values() for word in value.split() if len(word) > 7):
            text = text.replace(secret, "[key]")  # servers sometimes echo what they refuse
        return OutsideText(excerpt(text, 240))

    async def _ask_idle(self, request: Request, fields: dict[str, Any]) -> Reply | None:
        for _ in range(IDLE_TRIES):
            self.in_flight += 1
            try:
                return (await self.client.ask(request, fields))[0]
            except Failure as failure:
                self._note_failure(failure)
                if failure.kind == REFUSED:
                    self.found.ending = say(
                        "cannot connect to the server ({}). Check that it runs, and the URL", self._detail_of(failure)
                    )
                if failure.kind in (REFUSED, TIMED_OUT):
                    break
            finally:
                self.in_flight -= 1
        return None

    async def _record_idle(self) -> None:
        """Ask for each known input by itself. The answers are what replies under load are compared with."""
        plan, values = self.plan, self.found.values
        tokens = min(KNOWN_TOKENS, int(self.workload.output_lengths.max()))
        choices_of_fields: list[dict[str, Any]] = [{}]
        if plan.generates:  # not every server takes vLLM's own fields, or logprobs
            greedy = {"temperature": 0}
            with_logprobs = {**greedy, **logprob_fields(plan)}
            choices_of_fields = [{**with_logprobs, **NO_PENALTIES, "cache_salt": ""}, with_logprobs, greedy]
        for text in self.workload.known:
            for fields in choices_of_fields:
                self.known_fields = fields
                reply = await self._ask_idle(Request([text], tokens), self._fields_of_known())
                if reply or self.found.ending or TIMED_OUT in self.found.examples:
                    break
            if reply is None and (not values.idle or self.found.ending):
                values.remark = say("the idle server gave no usable answer")
                return
            choices_of_fields = [self.known_fields]
            if reply:
                self._keep_idle(text, reply, tokens)
        answers = {
            "".join(reply.pieces) if reply.vectors is None else reply.vectors.tobytes()
            for reply in values.idle.values()
        }
        if len(values.idle) > 1 and len(answers) == 1:
            self.found.notes.append(
                say("The idle server gave the same answer to every input, so swapped replies would go unnoticed.")
            )

    def _keep_idle(self, text: str, reply: Reply, tokens: int) -> None:
        """Only an answer that others can be compared with."""
        values = self.found.values
        if reply.vectors is not None:
            if reply.vectors.any() or self.plan.ranks:  # a score may be zero, but not a vector
                values.width = values.width or reply.vectors.shape[1]
                if reply.vectors.shape[1] == values.width:
                    values.idle[text] = reply
        elif any(reply.pieces) or reply.places:
            values.idle[text] = reply
        else:  # any text would agree with it
            values.remark = say(
                "the idle server showed nothing in its first {} tokens, as when it hides reasoning", tokens
            )

    async def _send(self, request: Request, due: float) -> None:
        found, plan = self.found, self.plan
        known = plan.generates and request.texts[0] in found.values.idle
        self.in_flight += 1
        try:
            reply, start, end = await self.client.ask(request, self._fields_of_known() if known else {})
            wrong = request.query == 0 and found.values.is_wrong(request.texts, reply)
        except Failure as failure:
            found.failures[failure.kind] += 1
            self._note_failure(failure)
            self.unanswered = self.unanswered + 1 if failure.kind in (REFUSED, TIMED_OUT, LOST) else 0
            gone = failure.kind == REFUSED or perf_counter() - self.client.last_heard > min(2 * plan.timeout, 10)
            if self.unanswered >= DEAD_AFTER and gone:
                found.ending = say(
                    "the server is gone: {} requests in a row got no answer ({})", self.unanswered, Public(failure.kind)
                )
            return
        finally:
            self.in_flight -= 1
        self.unanswered = 0
        timings = {"e2el": end - start, "wait": start - due, "wait and e2el": end - due}

        if plan.stream and (times := reply.times):
            timings["ttft"] = times[0] - start
            if reply.shown_tokens > 1 and not reply.sparse:  # hidden tokens were made before the first chunk
                timings["tpot"] = (end - times[0]) / (reply.shown_tokens - 1)
            found.seconds["itl"].frombytes(np.diff(times).astype(np.float32).tobytes())
        for name, value in timings.items():
            found.seconds[name].append(value)
        found.completed += 1
        found.good += not wrong and all(timings.get(name, 0) * 1000 <= most for name, most in plan.goodput.items())
        found.input_tokens += reply.input_tokens or 0
        found.output_tokens += reply.tokens
        found.short += reply.short
        found.sparse += reply.sparse
        found.hidden_tokens += reply.tokens - reply.shown_tokens
        found.without_usage += reply.input_tokens is None

    async def _load(self) -> None:
        plan, slots = self.plan, asyncio.Semaphore(self.plan.concurrency or self.plan.requests)
        gaps = np.zeros(plan.requests)
        if np.isfinite(plan.rate):  # gamma-distributed gaps, scaled so that the whole run has the requested rate
            random = np.random.default_rng(plan.seed)
            gaps = random.gamma(plan.burstiness, 1, plan.requests) if np.isfinite(plan.burstiness) else gaps + 1
            gaps *= plan.requests / plan.rate / gaps.sum()

        async def send(request: Request, due: float) -> None:
            try:
                await self._send(request, due)
            finally:
                slots.release()

        self.started, self.cpu_before = perf_counter(), time.thread_time()
        async with asyncio.TaskGroup() as tasks:
            for request, due in zip(self.workload.requests(), self.started + np.cumsum(gaps)):
                # Yield even when late, so that the client's backlog does not inflate the timings of replies.
                if not plan.concurrency or due > perf_counter():
                    await asyncio.sleep(max(due - perf_counter(), 0))
                await slots.acquire()
                if self.found.ending:
                    break
                tasks.create_task(send(request, due))

    async def _work(self) -> None:
        await self._record_idle()
        # The first request of a shape is slow, so one of the real shape always goes first.
        waiting, answered = max(self.plan.warmups, 1), bool(self.found.values.idle)
        while waiting > 0 and not self.found.ending and (answered or TIMED_OUT not in self.found.examples):
            batch = min(waiting, self.plan.concurrency or waiting)
            await asyncio.gather(*(self._ask_idle(self.workload.warm_up(), {}) for _ in range(batch)))
            waiting -= batch
        if not self.found.ending:
            await self._load()

    async def watched(self) -> None:
        """Run the work, and end it early on an interrupt or a silent server."""
        self.client, found = Client(self.plan), self.found
        async with self.client.session:
            work = asyncio.create_task(self._work())
            while not work.done() and not found.ending:
                before = perf_counter()
                await asyncio.wait([work], timeout=TICK)
                if self.started:
                    found.seconds["lag"].append(max(perf_counter() - before - TICK, 0))
                if not (self.in_flight or self.unanswered):  # nothing was asked, so nothing is overdue
                    self.client.last_heard = before
                if self.interrupt.is_set():
                    found.ending = INTERRUPTED
                elif self.in_flight and before - self.client.last_heard > self.plan.silence:
                    found.ending = say(
                        "the server has been silent for {:g} s. If it is only slow, raise --silence", self.plan.silence
                    )
            if self.started:
                found.duration, found.client_cpu = perf_counter() - self.started, time.thread_time() - self.cpu_before
            work.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await work


def run_load(plan: LoadPlan) -> Measurements:
    """After Ctrl-C it returns the figures so far, with `ending` set to INTERRUPTED."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    run = _Driver(plan)
    with ThreadPoolExecutor(1) as thread:  # a notebook's own thread already runs an event loop
        done = thread.submit(lambda: uvloop.run(run.watched()))
        try:
            done.result()
        except KeyboardInterrupt:
            run.interrupt.set()
            done.result()
            run.found.ending = INTERRUPTED
    return run.found
