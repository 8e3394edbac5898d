"""Brings an engine into each state that it can have: with a cache hit, a full batch, an aborted request, drafts."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from numdrift.compare.logprobs.boundaries import edge_prompts, repetitive_prompts
from numdrift.engines.engine import ServingGenerator
from numdrift.protocol.capture import GREEDY, NEUTRAL
from numdrift.records.captures import Generation, LogprobCapture

if TYPE_CHECKING:
    from numdrift.compare.logprobs.capturing import GenerationSettings, GeneratorSession

NEW_TOKENS = 6
ABORTED_TOKENS = 256  # that are asked for, so that even a fast engine is still writing
AFTER_AN_ABORT = 2  # prompts: the aborted one, and another in its place
DRAFTED_ROWS, DRAFTED_TOKENS = 4, 16
SAMPLED_ROWS = 16
# Cool enough that a text often follows its draft. Top-k would end vLLM 0.32 on a CPU.
DRAWING = NEUTRAL | {"temperature": 0.9}


def provoke_states(session: GeneratorSession, like: LogprobCapture | None, sampling: GenerationSettings | None) -> None:
    """With `like`, the probes are that capture's. An engine that keeps no state runs them only then."""
    engine, settings, generations = session.engine, session.capture.settings, session.capture.generations
    theirs = like.generations["edges"].prompts if like and "edges" in like.generations else []
    serves = session.spec.engine.serves_requests
    if not (serves or theirs):
        return
    prompts, tail = edge_prompts(session.ids, settings.get("block_size"), session.max_length)
    prompts = theirs if theirs and len(theirs[0]) + len(tail) + 2 * NEW_TOKENS < session.max_length else prompts
    if not prompts:
        return

    def send(name: str, prompt: list[int], keep_caches: bool) -> list[int]:
        (row,) = engine.generate([prompt], NEW_TOKENS, GREEDY, keep_caches)
        generation = generations.setdefault(name, Generation([], GREEDY, []))
        generation.prompts.append(prompt)
        generation.rows.append(row)
        return row.tokens

    for number, prompt in enumerate(prompts):
        written = send("edges", prompt, keep_caches=False)
        if serves and settings.get("enable_prefix_caching", True):
            send("again", prompt, keep_caches=True)
            # Every other one goes on behind the answer, as a chat does, and so hits what decoding has cached.
            send("partly cached", prompt + (written if number % 2 else []) + tail, keep_caches=True)
    if not serves:
        return
    session.generate("beside", [prompts], NEW_TOKENS, GREEDY)
    room = session.max_length - len(prompts[0]) - 1
    was_running = cast(ServingGenerator, engine).abort(prompts[0], min(ABORTED_TOKENS, room))
    for prompt in prompts[:AFTER_AN_ABORT]:
        send("aborted", prompt, keep_caches=True)
    generations["aborted"].rows[0].seen["aborted"] = int(was_running)
    if settings.get("speculative"):
        session.optional("drafts", lambda: _provoke_drafts(session, sampling))


def _provoke_drafts(session: GeneratorSession, sampling: GenerationSettings | None) -> None:
    prompts = repetitive_prompts(session.ids, DRAFTED_ROWS)
    session.generate("drafted", [prompts], DRAFTED_TOKENS, GREEDY)
    if sampling:
        batch = prompts * (SAMPLED_ROWS // DRAFTED_ROWS)
        session.generate("drafted samples", [batch], sampling.samples // SAMPLED_ROWS, DRAWING)
