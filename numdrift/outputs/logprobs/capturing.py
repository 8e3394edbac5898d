"""What a generator is asked: greedy text in a batch and alone, that text as a prompt, and samples."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import Field

from numdrift.engines import pool
from numdrift.engines.bench import Bench, origin_of
from numdrift.engines.generators import LocalGenerator, ServerGenerator
from numdrift.engines.given import as_array
from numdrift.engines.local import LocalEngine
from numdrift.engines.reference import Reference
from numdrift.inputs.parameters import Checked
from numdrift.outputs.logprobs.boundaries import probe_prompts
from numdrift.protocol.channel import unpack_rows
from numdrift.protocol.generation import NEUTRAL, Continuation
from numdrift.records.errors import EngineError, InputError
from numdrift.records.logprob_captures import Generation, LogprobCapture
from numdrift.records.spec import EngineSpec
from numdrift.records.wording import count, progress

ALONE = 2  # prompts that are also run one at a time
SAMPLED_ROWS, SAMPLED_PROMPT = 16, 3


class GenerationSettings(Checked):
    """As the parameters of `logprob_parity`."""

    chat: bool = False
    new_tokens: int = Field(16, ge=1, le=4096)
    samples: int = Field(320, ge=SAMPLED_ROWS, le=4096)
    temperature: float = Field(1.5, ge=0.01, le=100)
    top_k: int = Field(20, ge=0)
    top_p: float = Field(0.8, gt=0, le=1)


def _ids(reference: Reference, texts: list[str], chat: bool) -> list[list[int]] | None:
    """None if the model has no chat template."""
    reply = reference.cached("prompt_ids", texts=texts, chat=chat)
    return [row.tolist() for row in unpack_rows(reply.arrays)] if reply.arrays else None


def prompt_ids(reference: Reference, texts: list[str], chat: bool, new_tokens: int) -> list[list[int]]:
    prompts = _ids(reference, texts, chat)
    if prompts is None:
        raise InputError(f"{reference.model.source.name} has no chat template. Set `chat` to false.")
    room = reference.facts["position_limit"] - new_tokens - 1
    for row, ids in enumerate(prompts):
        if not 0 < len(ids) <= room:
            raise InputError(
                f"Prompt {row} has {len(ids):,} tokens, and must have 1 to {room:,}. Change it, or lower `new_tokens`."
            )
    return prompts


def capture_generator(
    bench: Bench, spec: EngineSpec, texts: list[str], asked: GenerationSettings, mode: str = "", plant: bool = False
) -> LogprobCapture:
    """`mode` is the user's `logprob_mode`. `plant` has transformers' `generate` make the control's three mistakes."""
    reference = bench.reference
    prompts = prompt_ids(reference, texts, asked.chat, asked.new_tokens)
    engine: LocalGenerator | ServerGenerator
    if spec.kind == "openai":
        engine = ServerGenerator(spec, bench.model.source.name, reference)
    else:
        pool.close_outdated()
        local = LocalEngine(spec, bench.model, None, False, bench.logs)
        engine = LocalGenerator(local, asked.seed, mode == "processed", plant)
    has_template, plain = _ids(reference, texts, True) is not None, _ids(reference, texts, False) or []
    progress(f"{spec.subject}: generating from {count(len(prompts), 'prompt')}")
    capture = LogprobCapture(texts, origin=origin_of(spec, bench.model), spec=spec, **engine.describe())

    def generate(name: str, batches: list[list[list[int]]], tokens: int, settings: dict[str, float]) -> None:
        rows = [row for batch in batches for row in engine.generate(batch, tokens, settings)]
        capture.generations[name] = Generation([ids for batch in batches for ids in batch], settings, rows)

    def optional(name: str, ask: Callable[[], Any]) -> Any:
        try:
            return ask()
        except EngineError as error:
            if spec.is_local:
                raise
            capture.unavailable[name] = str(error)

    greedy = {**NEUTRAL, "temperature": 0}
    generate("greedy", [prompts], asked.new_tokens, greedy)
    generate("alone", [[ids] for ids in prompts[:ALONE]], asked.new_tokens, greedy)
    if spec.kind == "vllm" and spec.get("adapter") and capture.settings["device"] == "cpu":
        capture.unavailable["prefill"] = "on a CPU, vLLM crashes when it is asked for them with an adapter."
    elif scores := optional("prefill", lambda: engine.score(capture.generations["greedy"].sequences)):
        alone = [engine.score([ids])[0] for ids in capture.generations["alone"].sequences]
        capture.scores = {"greedy": scores, "alone": alone}
    if long := probe_prompts(reference, capture.settings, max(map(len, prompts)), asked.new_tokens):
        optional("long", lambda: generate("long", [long], asked.new_tokens, greedy))
    if capture.scores and "long" in capture.generations:
        capture.scores["long"] = optional("long", lambda: engine.score(capture.generations["long"].sequences)) or []
    if rows := optional("plain", lambda: engine.tokenize(texts, chat=False)):
        capture.token_ids["plain"] = rows
    if has_template and (rows := optional("chat", lambda: engine.tokenize(texts[:1], chat=True))):
        capture.token_ids["chat"] = rows

    # Short openings leave many tokens likely, which is what gives the test its power.
    length = min(SAMPLED_PROMPT, *(len(ids) for ids in plain if ids))
    usable = [ids[:length] for ids in plain if ids]
    openings = [[usable[row % len(usable)] for row in range(SAMPLED_ROWS)]]
    tokens = asked.samples // SAMPLED_ROWS
    stated = {"temperature": asked.temperature, "top_k": asked.top_k, "top_p": asked.top_p}
    generate("sampled", openings, tokens, {**NEUTRAL, **stated})
    if plant or not spec.is_local or capture.settings["defaults"].keys() - {"temperature"}:
        generate("unstated", openings, tokens, {"temperature": 1.0})
        generate("stated", openings, tokens, NEUTRAL)
        generate("greedy unstated", [prompts], asked.new_tokens, {"temperature": 0})
    return capture


def given_logprobs(bench: Bench, spec: EngineSpec, values: Any, texts: list[str], chat: bool) -> LogprobCapture:
    """`values` has a row for each text: the logprob of each of its tokens after the first."""
    prompts = prompt_ids(bench.reference, texts, chat, 0)
    remedy = "For each text it must give the logprob of every token but the first."
    try:
        rows = [as_array(row)[0].astype(float) for row in values]
    except (TypeError, ValueError):
        raise InputError(f"{spec.subject} did not give rows of numbers. {remedy}") from None
    if len(rows) != len(texts):
        raise InputError(f"{spec.subject} gave {count(len(rows), 'row')} for {count(len(texts), 'text')}. {remedy}")
    scores = []
    for number, (row, ids) in enumerate(zip(rows, prompts)):
        if row.shape == (len(ids),) and np.isnan(row[0]):  # vLLM and OpenAI put None for the first token
            row = row[1:]
        if row.shape != (len(ids) - 1,):
            raise InputError(
                f"Text {number} has {count(len(ids), 'token')}, and {spec.subject} gave the shape {row.shape}. {remedy}"
            )
        scores.append(row.tolist())
    if min(map(len, prompts)) < 2:
        raise InputError("A text of one token has no logprob to compare. Give longer texts.")
    unwritten = Generation(prompts, {}, [Continuation([], [], []) for _ in prompts])
    capture = LogprobCapture(texts, {"dtype": spec.get("dtype")}, {}, origin_of(spec, bench.model), spec=spec)
    return replace(capture, generations={"greedy": unwritten}, scores={"greedy": scores})
