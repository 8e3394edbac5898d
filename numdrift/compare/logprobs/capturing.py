"""What a generator is asked: greedy text in a batch and alone, that text as a prompt, and samples."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from datetime import date
from typing import TypeVar

import numpy as np
from pydantic import Field

from numdrift.compare.logprobs.boundaries import boundaries, probe_prompts
from numdrift.compare.logprobs.chatting import answer_only_chats, send_prompts
from numdrift.compare.logprobs.provoking import provoke_states
from numdrift.engines import pool
from numdrift.engines.bench import Bench, origin_of
from numdrift.engines.completions import NoTokenIds
from numdrift.engines.connection import Declined
from numdrift.engines.kinds.given import as_array, is_module, own_model
from numdrift.engines.reference import Reference
from numdrift.engines.spec import EngineSpec
from numdrift.inputs.parameters import Checked
from numdrift.protocol.capture import GREEDY, NEUTRAL, Continuation
from numdrift.protocol.channel import Message, unpack_rows
from numdrift.protocol.inputs import Input, as_given, in_chat
from numdrift.records.captures import MAIN, Generation, LogprobCapture
from numdrift.records.errors import EngineError, InputError
from numdrift.records.progress import progress
from numdrift.records.public_names import marked_setting
from numdrift.records.sentences import OutsideText, Public, as_sentence, said_by, say
from numdrift.records.wording import count, listing

Reply = TypeVar("Reply")

ALONE = 2  # prompts that are also run one at a time
SAMPLED_ROWS = 16
SAMPLED_PROMPT = 3  # tokens
NO_LIMIT = 2**31
CHAT_TOKENS = 8  # that a chat endpoint writes


class GenerationSettings(Checked):
    """As the parameters of `logprob_parity`."""

    chat: bool = False
    new_tokens: int = Field(16, ge=1, le=4096)
    samples: int = Field(320, ge=SAMPLED_ROWS, le=4096)
    temperature: float = Field(1.5, ge=0.01, le=100)
    top_k: int = Field(20, ge=0)
    top_p: float = Field(0.8, gt=0, le=1)


def _rendered(reference: Reference, prompts: list[Input]) -> Message:
    day = date.today().isoformat() if any(own.is_conversation for own in prompts) else ""  # a template may tell it
    return reference.cached("prompt_ids", texts=prompts, day=day)


def ids_of(reference: Reference, texts: list[Input], chat: bool) -> list[list[int]] | None:
    """None if some need a chat template, and the model has none. No ids for one that the template does not take."""
    prompts = in_chat(texts, chat)
    if any(own.is_conversation for own in prompts) and not reference.facts["has_chat_template"]:
        return None
    return [row.tolist() for row in unpack_rows(_rendered(reference, prompts).arrays)]


def longest_prompt(reference: Reference, new_tokens: int) -> int:
    return int(reference.facts["position_limit"]) - new_tokens - 1


def prompt_ids(reference: Reference, texts: list[Input], chat: bool, new_tokens: int) -> list[list[int]]:
    prompts = ids_of(reference, texts, chat)
    if prompts is None:
        model = marked_setting("model", reference.model.source.name)
        raise InputError(say("{} has no chat template. Give plain texts, and leave `chat` false.", model))
    for row, reason in _rendered(reference, in_chat(texts, chat)).body["refusals"].items():
        raise InputError(
            say(
                "The model's chat template refuses conversation {}: {}. Change or remove it.",
                int(row),
                OutsideText(reason),
            )
        )
    room = longest_prompt(reference, new_tokens)
    for row, ids in enumerate(prompts):
        if not 0 < len(ids) <= room:
            problem = say("Prompt {} has {:,} tokens, and must have 1 to {:,}.", row, len(ids), room)
            raise InputError(say("{} Change it, or lower `new_tokens`.", problem))
    return prompts


class GeneratorSession:
    """Fills a capture with one generator's answers. `plant` has transformers make the control's three mistakes."""

    def __init__(self, bench: Bench, spec: EngineSpec, seed: int = 0, mode: str = "", plant: bool = False) -> None:
        self.engine = bench.generator(spec, seed, mode == "processed", plant)
        self.reference, self.spec, self.plant = bench.reference, spec, plant
        self.capture = LogprobCapture([], origin=origin_of(spec, bench.model), spec=spec, **self.engine.describe())

    def optional(self, name: str, ask: Callable[[], Reply]) -> Reply | None:
        """A server need not offer everything."""
        try:
            return ask()
        except EngineError as error:
            if self.spec.is_local:
                raise
            is_crash = name in ("long", "state", "drafts") and not isinstance(error, Declined)
            self.capture.unavailable[f"failed on {name}" if is_crash else name] = said_by(error)
            return None

    def generate(self, name: str, batches: list[list[list[int]]], tokens: int, settings: dict[str, float]) -> None:
        rows = [row for batch in batches for row in self.engine.generate(batch, tokens, settings)]
        if name != "alone" and not any(row.tokens for row in rows):
            raise EngineError(say("the server returned no token of this model's vocabulary. Check `model` and `url`."))
        self.capture.generations[name] = Generation([ids for batch in batches for ids in batch], settings, rows)

    def note_short_texts(self, tokens: int) -> None:
        rows = self.capture.generations["greedy"].rows
        if short := [number for number, row in enumerate(rows) if len(row.tokens) < tokens]:
            lost = sum(tokens - len(rows[number].tokens) for number in short)
            self.capture.unavailable["new tokens"] = say(
                "{:,} of {} were not judged (rows, from 0: {}), because the server's reply does not tell which token it"
                " wrote there. Use a release that returns token ids, or other prompts.",
                lost,
                count(tokens * len(rows), "greedy token"),
                listing(short),
            )

    def score(self, name: str) -> None:
        """The logprobs of that generation's text, sent as a prompt."""
        capture = self.capture
        if why := self.spec.engine.why_no_prompt_logprobs(self.spec, capture.settings):
            capture.unavailable["prefill"] = why
        if "prefill" in capture.unavailable or name not in capture.generations:
            return
        sequences = capture.generations[name].sequences
        batches = [[ids] for ids in sequences] if name == "alone" else [sequences]
        topic = {"greedy": "prefill", "alone": "prefill", "edges": "prefill of probes"}.get(name, name)
        if scores := self.optional(topic, lambda: [row for batch in batches for row in self.engine.score(batch)]):
            capture.scores[name] = scores

    def ids(self, texts: list[Input], chat: bool = False) -> list[list[int]]:
        """The reference's, or without one the engine's own."""
        if self.reference.runs:
            return ids_of(self.reference, texts, chat) or []
        answers = self.engine.answer(in_chat(texts, chat))
        if refusal := next(filter(None, (answer.refusal for answer in answers)), None):
            raise EngineError(as_sentence(refusal))
        rows = [answer.ids for answer in answers if isinstance(answer.ids, list)]
        if len(rows) < len(texts):
            raise EngineError(say("without the reference, a server must return token ids, as vLLM's does."))
        return rows

    @property
    def max_length(self) -> int:
        limit = self.reference.facts.get("position_limit", NO_LIMIT)
        return min(limit, self.capture.settings.get("max_length") or NO_LIMIT)

    def long_prompts(self, longest: int, new_tokens: int) -> list[list[int]]:
        sizes = boundaries(self.reference.model.config or self.capture.config, self.capture.settings)
        return probe_prompts(self.ids, sizes, self.max_length - new_tokens - 1, longest)

    def sample(self, asked: GenerationSettings) -> None:
        # Short openings leave many tokens likely, which is what gives the test its power.
        texts = [Input.of_text(" ".join(own.parts[::-1]) or "A") for own in self.capture.inputs]
        plain = [ids for ids in self.ids(texts) if ids]
        length = min(SAMPLED_PROMPT, *map(len, plain))
        openings = [[plain[row % len(plain)][:length] for row in range(SAMPLED_ROWS)]]
        tokens = asked.samples // SAMPLED_ROWS
        stated = {"temperature": asked.temperature, "top_k": asked.top_k, "top_p": asked.top_p}
        self.generate("sampled", openings, tokens, NEUTRAL | stated)
        if self.plant or not self.spec.is_local or self.capture.settings["defaults"].keys() - {"temperature"}:
            self.generate("unstated", openings, tokens, {"temperature": 1.0})
            self.generate("stated", openings, tokens, NEUTRAL)
            prompts = self.capture.generations["greedy"].prompts
            self.generate("greedy unstated", [prompts], asked.new_tokens, {"temperature": 0})


def capture_generator(
    bench: Bench,
    spec: EngineSpec,
    texts: list[Input],
    asked: GenerationSettings,
    mode: str = "",
    plant: bool = False,
    like: LogprobCapture | None = None,
    samples: bool = True,
) -> LogprobCapture:
    """`mode` is the user's `logprob_mode`. The prompts' ids are those of the capture `like`, if one is given."""
    reference, tokens = bench.reference, asked.new_tokens
    prompts = like.generations["greedy"].prompts if like else []
    if reference.runs and not like:
        prompts = prompt_ids(reference, texts, asked.chat, tokens)
    if spec.is_local:
        pool.close_outdated()
    progress(f"{spec.name}: generating from {count(len(texts), 'prompt')}")
    session = GeneratorSession(bench, spec, asked.seed, mode, plant)
    session.capture.inputs = texts
    prompts = prompts or session.ids(texts, asked.chat)
    try:
        session.generate("greedy", [prompts], tokens, GREEDY)
    except NoTokenIds:
        if not (reference.runs and answer_only_chats(session, in_chat(texts, asked.chat), tokens)):
            raise
        return replace(session.capture, asked=asked)
    session.note_short_texts(tokens)
    long = session.long_prompts(max(map(len, prompts)), tokens)
    if like and "long" in like.generations:
        theirs = like.generations["long"].prompts
        long = theirs if len(theirs[0]) + tokens < session.max_length else long
    if long:
        session.optional("long", lambda: session.generate("long", [long], tokens, GREEDY))
    session.generate("alone", [[ids] for ids in prompts[:ALONE]], tokens, GREEDY)
    samples = samples and reference.runs  # only the reference can tell what should be drawn
    session.optional("state", lambda: provoke_states(session, like, asked if samples else None))
    for name in ("alone", *MAIN):
        session.score(name)
    send_prompts(session, in_chat(texts, asked.chat), min(tokens, CHAT_TOKENS))
    if samples:
        before = dict(session.capture.generations)
        try:
            session.sample(asked)
        except EngineError as error:  # all else has been answered, and is worth judging
            session.capture.generations, session.capture.unavailable["failed on samples"] = before, said_by(error)
    return replace(session.capture, asked=asked)


def with_given_text(bench: Bench, capture: LogprobCapture, sequences: list[list[int]]) -> LogprobCapture:
    """With the engine's logprobs for what another engine wrote."""
    limit = capture.settings.get("max_length") or NO_LIMIT
    session = GeneratorSession(bench, capture.spec)
    given = _unwritten([ids[: limit - 1] for ids in sequences])
    session.capture = replace(
        capture,
        generations={**capture.generations, "given": given},
        scores=dict(capture.scores),
        unavailable=dict(capture.unavailable),
    )
    session.score("given")
    return session.capture if "given" in session.capture.scores else capture


def _unwritten(prompts: list[list[int]]) -> Generation:
    return Generation(prompts, {}, [Continuation([], [], []) for _ in prompts])


def _of_module(spec: EngineSpec, ids: list[int]) -> object:
    remedy = say(
        "A module must take token ids of the shape (1, T), and return logits of the shape (1, T, V). For"
        " any other, give a function of the texts."
    )
    try:
        logits = own_model().logits_of(spec.function, ids[:-1])
    except TypeError as error:
        raise InputError(say("{} raised: {}. {}", spec.name, said_by(error), remedy)) from error
    shape = tuple(getattr(logits, "shape", ()))
    if len(shape) != 3 or shape[:2] != (1, len(ids) - 1) or shape[2] <= max(ids):
        raise InputError(
            say("{} gave the shape {} for {}. {}", spec.name, Public(shape), count(len(ids) - 1, "token"), remedy)
        )
    return own_model().logprobs_of(logits, ids[1:])


def given_logprobs(bench: Bench, spec: EngineSpec, texts: list[Input], chat: bool) -> LogprobCapture:
    """The array or function gives a row for each text: the logprob of each of its tokens after the first."""
    prompts = prompt_ids(bench.reference, texts, chat, 0)
    if min(map(len, prompts)) < 2:
        raise InputError(say("A text of one token has no logprob to compare. Give longer texts."))
    if is_module(spec.function):
        values = [_of_module(spec, ids) for ids in prompts]
    else:
        values = spec.function(as_given(texts)) if spec.function else spec.values
    remedy = say("For each text it must give the logprob of every token but the first.")
    try:
        rows = [as_array(row)[0].astype(float) for row in values]
    except (TypeError, ValueError):
        raise InputError(say("{} did not give rows of numbers. {}", spec.name, remedy)) from None
    if len(rows) != len(texts):
        given, wanted = count(len(rows), "row"), count(len(texts), "text")
        raise InputError(say("{} gave {} for {}. {}", spec.name, given, wanted, remedy))
    scores = []
    for number, (row, ids) in enumerate(zip(rows, prompts)):
        if row.shape == (len(ids),) and np.isnan(row[0]):  # vLLM and OpenAI put None for the first token
            row = row[1:]
        if row.shape != (len(ids) - 1,):
            tokens, shape = count(len(ids), "token"), Public(row.shape)
            raise InputError(
                say("Text {} has {}, and {} gave the shape {}. {}", number, tokens, spec.name, shape, remedy)
            )
        scores.append(row.tolist())
    capture = LogprobCapture(texts, {"dtype": spec.get("dtype")}, {}, origin_of(spec, bench.model), spec=spec)
    return replace(capture, generations={"greedy": _unwritten(prompts)}, scores={"greedy": scores})
