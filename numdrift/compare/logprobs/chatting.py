"""Sends the user's prompts, and probes for what they lack, through an engine's own template and tokenizer."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from numdrift.compare.logprobs.chat_probes import AWKWARD_TEXT, USER, lacking_in
from numdrift.compare.logprobs.exchanges import judged, studied
from numdrift.compare.logprobs.passes import sequences_of, written_tokens
from numdrift.compare.logprobs.stopping import end_tokens
from numdrift.engines.engine import ServingGenerator
from numdrift.engines.logprob_replay import LogprobReplay
from numdrift.engines.reference import Reference
from numdrift.protocol.capture import GREEDY, Answer, Continuation
from numdrift.protocol.inputs import Input
from numdrift.records.captures import Exchange, Generation
from numdrift.records.sentences import Public, as_sentence, say
from numdrift.records.wording import listing

if TYPE_CHECKING:
    from numdrift.compare.logprobs.capturing import GeneratorSession

FEWEST_WRITTEN = 2  # conversations whose logprobs from the chat endpoint are judged


def send_prompts(session: GeneratorSession, prompts: list[Input], tokens: int) -> None:
    capture, reference = session.capture, session.reference
    given = [Exchange(prompt, row=row) for row, prompt in enumerate(prompts)]
    chats = [own for own in given if own.prompt.is_conversation]
    plain = [own for own in given if not own.prompt.is_conversation]
    plain.append(Exchange(Input.of_text(AWKWARD_TEXT), probe="awkward text"))
    _sent(session, "plain", _that_fit(session, plain, 1), 1)
    topic = "conversations" if chats else "chat"
    if not reference.runs or reference.facts["has_chat_template"]:
        chats += [Exchange(own, probe=name) for name, own in lacking_in([own.prompt for own in chats]).items()]
    written = _sent(session, topic, _that_fit(session, chats, tokens), tokens)
    if not reference.runs:
        return
    _keep_written(session, written)

    def ask(prompt: Input, probe: str) -> Exchange:
        (answer,) = session.optional("shrinking", lambda: session.engine.answer([prompt])) or [Answer()]
        return Exchange(prompt, answer.ids, probe=probe)

    capture.exchanges += studied(capture, reference, ask) if capture.exchanges else []
    if session.spec.engine.serves_requests:
        takes_chats = any(own.prompt.is_conversation and not own.refusal for own in capture.exchanges)
        prompt = Input.of({"messages": [USER]} if takes_chats else USER["content"])
        engine = cast(ServingGenerator, session.engine)
        capture.stops = [(token, engine.stops_at(prompt, token)) for token in end_tokens(reference)]


def _that_fit(session: GeneratorSession, exchanges: list[Exchange], tokens: int) -> list[Exchange]:
    """Without the probes that the model's template does not take, or that are too long for the model."""
    if not (exchanges and session.reference.runs):
        return exchanges
    lengths = map(len, session.ids([own.prompt for own in exchanges]))
    fitting = [
        own for own, length in zip(exchanges, lengths) if not own.probe or 0 < length < session.max_length - tokens
    ]
    if left_out := [Public(own.probe) for own in exchanges if own not in fitting]:
        why = say("Not covered, since the model's template or length does not allow it: {}.", listing(left_out, 20))
        session.capture.unavailable["probes"] = why
    return fitting


def _sent(
    session: GeneratorSession, topic: str, exchanges: list[Exchange], tokens: int
) -> list[tuple[Exchange, Continuation]]:
    """Adds them to the capture with the engine's ids, and returns what it wrote."""
    answers = session.optional(topic, lambda: session.engine.answer([own.prompt for own in exchanges], tokens)) or []
    for own, answer in zip(exchanges, answers):
        own.ids, own.refusal = answer.ids, as_sentence(answer.refusal)
        session.capture.exchanges.append(own)
    return [
        (own, answer.written) for own, answer in zip(exchanges, answers) if answer.written and answer.written.tokens
    ]


def _keep_written(session: GeneratorSession, written: list[tuple[Exchange, Continuation]]) -> None:
    """A probe whose ids are known needs no logprobs."""
    if not written:
        return
    chat = Generation([], GREEDY, [])
    for own, (exchange, row) in zip(judged(session.capture, session.reference, [own for own, _ in written]), written):
        is_needed = not (exchange.probe and own.has_ids) or len(chat.rows) < FEWEST_WRITTEN
        possible = [ids for ids in own.possible_prompts if len(ids) + len(row.tokens) <= session.max_length]
        if is_needed and possible:
            exchange.chat_row = len(chat.rows)
            chat.prompts.append(_likeliest(session.reference, possible, row))
            chat.rows.append(row)
    if chat.rows:
        session.capture.generations["chat"] = chat


def _likeliest(reference: Reference, prompts: list[list[int]], row: Continuation) -> list[int]:
    """The one behind which the reference gives the nearest logprobs. They may differ in a date, for one."""
    if len(prompts) == 1:
        return prompts[0]
    candidates = Generation(prompts, GREEDY, [row] * len(prompts))
    sequences, tokens = dict(enumerate(sequences_of(candidates))), written_tokens(candidates)
    replay = LogprobReplay(reference, sequences, reference.device_for(None), is_search=False)
    errors = (tokens["logprob"] - replay.values(reference.recipe, tokens, "float32")).abs()
    return prompts[int(errors.groupby(tokens["row"]).sum().to_numpy().argmin())]


def answer_only_chats(session: GeneratorSession, prompts: list[Input], tokens: int) -> bool:
    """For a server that takes no token ids. Its chat endpoint then writes the greedy text, if it gives logprobs."""
    if not all(own.is_conversation for own in prompts):
        return False
    capture = session.capture
    send_prompts(session, prompts, tokens)
    chat = capture.generations.pop("chat", None)
    rows = {own.row: own.chat_row for own in capture.exchanges if own.row is not None and own.chat_row is not None}
    if chat is None or not rows:
        return False
    greedy = Generation(session.ids(prompts), GREEDY, [Continuation([], [], []) for _ in prompts])
    for row, number in rows.items():
        greedy.prompts[row], greedy.rows[row] = chat.prompts[number], chat.rows[number]
    capture.generations["greedy"] = greedy
    capture.unavailable["ids as a prompt"] = say("The server takes no token ids as a prompt.")
    if missing := [row for row in range(len(prompts)) if row not in rows]:
        why = say("The logprobs of some conversations could not be judged (rows, from 0: {}).", listing(missing))
        capture.unavailable["new tokens"] = why
    return True
