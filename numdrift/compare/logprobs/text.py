"""Does a generator split its prompts into the expected tokens, and write the expected greedy text?"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from numdrift.causes.catalogue import cause
from numdrift.causes.families.tokens import special_token_change
from numdrift.compare.logprobs.passes import shared_length, why_unavailable
from numdrift.engines.logprob_replay import LogprobReplay
from numdrift.engines.reference import Reference
from numdrift.protocol.capture import Continuation
from numdrift.protocol.channel import unpack_rows
from numdrift.protocol.inputs import Input
from numdrift.protocol.recipe import Recipe
from numdrift.records.captures import Generation, LogprobCapture
from numdrift.records.results import HEALTHY, Cause, Evidence, Finding, Verdict
from numdrift.records.sentences import Public, Sentence, UserText, paragraph, say
from numdrift.records.wording import count, excerpt, listing, size

CONTEXT_TOKENS = 8  # shown in front of a fork
Tokenized = list[int] | int  # a server may tell only the number of ids


def _length(ids: Tokenized) -> int:
    return ids if isinstance(ids, int) else len(ids)


def _agree(one: Tokenized, other: Tokenized) -> bool:
    return one == other if _are_ids([one, other]) else _length(one) == _length(other)


def _are_ids(rows: list[Tokenized]) -> bool:
    return bool(rows) and all(isinstance(row, list) for row in rows)


def token_ids_finding(capture: LogprobCapture, reference: Reference) -> Finding:
    compared, counted = [], []
    for kind, rows in capture.token_ids.items():
        reply = reference.cached("prompt_ids", texts=capture.inputs[: len(rows)], chat=kind == "chat")
        for row, (expected, theirs) in enumerate(zip(unpack_rows(reply.arrays), rows)):
            if not _agree(expected.tolist(), theirs):
                return _other_ids(capture, reference, kind, row, expected.tolist())
        prompts = count(len(rows), "chat prompt" if kind == "chat" else "plain prompt")
        if _are_ids(rows):
            compared.append(prompts)
        else:
            counted.append(prompts)
    sentences = []
    if compared:
        sentences.append(say("The engine gives Hugging Face's token ids for {}.", listing(compared)))
    if counted:
        sentences.append(
            say(
                "The server reports no token ids for {}, so they were not compared; only their number was, and it is"
                " Hugging Face's.",
                listing(counted),
            )
        )
    for kind in ("plain", "chat"):
        if reason := why_unavailable(capture, kind):
            sentences.append(say("Not checked for {} prompts: {}", Public(kind), reason))
    return Finding(Sentence(), "identical" if compared else "not-run", paragraph(*sentences))


def _other_ids(capture: LogprobCapture, reference: Reference, kind: str, row: int, expected: list[int]) -> Finding:
    theirs = capture.token_ids[kind][row]
    summary = say(
        "The engine splits {kind} prompt {row} into {theirs}, and Hugging Face into {expected}.",
        kind=say("chat") if kind == "chat" else say("plain"),
        row=row,
        theirs=count(_length(theirs), "token"),
        expected=len(expected),
    )
    engine_ids = theirs if isinstance(theirs, list) else None
    if engine_ids is not None:
        summary = paragraph(summary, say("They differ from token {} on.", shared_length(expected, engine_ids)))
    shown = {"text": capture.inputs[row].text, "reference_ids": expected, "engine_ids": engine_ids}
    metrics = {"row": row, "chat": kind == "chat", "smallest_input": shown}
    found = _tokenizer_cause(capture, reference, kind, expected, engine_ids)
    return Finding(Sentence(), "defect", summary, "tokenizer", metrics, [found])


def _tokenizer_cause(
    capture: LogprobCapture, reference: Reference, kind: str, expected: list[int], theirs: list[int] | None
) -> Cause:
    if theirs is not None:
        special = set(reference.cached("prompt_ids", texts=[Input.of_text("a")], chat=False).body["special"])
        if [token for token in expected if token not in special] == [token for token in theirs if token not in special]:
            names = reference.cached("decode", rows=[sorted(special)]).body["tokens"][0]
            change = special_token_change(expected, theirs, dict(zip(sorted(special), names)))
            return cause("special-tokens", "confirmed", say("The engine {}.", change))
    if kind == "chat":
        plain_text_agrees = theirs is not None and _are_ids(capture.token_ids.get("plain", []))
        evidence: Evidence = "confirmed" if plain_text_agrees else "suspected"
        return cause("prompt", evidence, say("The engine applies another chat template."))
    if theirs is None:
        return cause("special-tokens", "suspected", say("The engine may add or leave out a special token."))
    return cause("text-normalization", "suspected", say("The engine splits the text itself into other tokens."))


def token_ids_between(one: LogprobCapture, other: LogprobCapture) -> Finding | None:
    """None if the two sides have tokenized no prompt in common."""
    pairs = [pair for kind in one.token_ids for pair in zip(one.token_ids[kind], other.token_ids.get(kind, []))]
    if not pairs:
        return None
    total = count(len(pairs), "prompt")
    if differing := sum(not _agree(*pair) for pair in pairs):
        summary = say("The two sides split {} of {} into different tokens.", differing, total)
        return Finding(Sentence(), "defect", summary, "tokenizer")
    if not _are_ids([ids for pair in pairs for ids in pair]):
        summary = say("Only the numbers of tokens could be compared, and they agree for {}.", total)
        return Finding(Sentence(), "not-run", summary)
    return Finding(Sentence(), "identical", say("Both sides give the same token ids for {}.", total))


@dataclass
class Fork:
    """A step at which greedy text takes another token than the reference or the other side does."""

    row: int
    step: int
    margin: float  # by how much the two disagree about which token is likelier, in logprob
    expected: int  # the other token
    engine_top: list[tuple[int, float]]
    truth_top: list[tuple[int, float]]


def forks_from_reference(generation: Generation, replay: LogprobReplay, recipe: Recipe) -> list[list[Fork]]:
    """By prompt, every step at which the engine's token is not the reference's choice, given the engine's text."""
    if not any(written.tokens for written in generation.rows):
        return [[] for _ in generation.rows]
    likeliest = replay.likeliest(recipe)
    by_token = zip(likeliest["own"].tolist(), likeliest["top_ids"].tolist(), likeliest["top"].tolist())
    found = []
    for row, written in enumerate(generation.rows):
        forks = []
        for step, (token, (own, top_ids, top)) in enumerate(zip(written.tokens, by_token)):
            if token != top_ids[0]:
                forks.append(Fork(row, step, top[0] - own, top_ids[0], written.top[step], list(zip(top_ids, top))))
        found.append(forks)
    return found


def forks_between(one: Generation, other: Generation) -> list[list[Fork]]:
    """For each prompt that both continued, its first fork if any. After that they continue different texts."""
    found = []
    for row, (own, theirs) in enumerate(zip(one.rows, other.rows)):
        if not (own.tokens and theirs.tokens and one.prompts[row] == other.prompts[row]):
            continue
        step, forks = shared_length(own.tokens, theirs.tokens), []
        if step < min(len(own.tokens), len(theirs.tokens)):
            token, expected = own.tokens[step], theirs.tokens[step]
            margin = _preference(own, step, expected) + _preference(theirs, step, token)
            forks.append(Fork(row, step, margin, expected, own.top[step], theirs.top[step]))
        found.append(forks)
    return found


def _preference(written: Continuation, step: int, rival: int) -> float:
    """By how much a side prefers its own token; at least so much, if the rival is not in its top list."""
    own, top = written.logprobs[step], dict(written.top[step])
    return float("nan") if own is None else abs(own - top.get(rival, min(top.values(), default=own)))


def greedy_finding(
    generation: Generation,
    forks: list[list[Fork]],
    reference: Reference,
    other: Sentence,
    tie_margin: float,
    verdict_on: Callable[[float], Verdict],
) -> Finding:
    """Rounding can swap two tokens that are `tie_margin` apart. `verdict_on` judges a fork's margin."""
    longest = max(len(written.tokens) for written in generation.rows)
    texts = say("{} of up to {} tokens", count(len(forks), "greedy text"), longest)
    firsts = [own[0] for own in forks if own]
    if not firsts:
        summary = say("Every token of {} is the one that {} picks too.", texts, other)
        return Finding(Sentence(), "identical", summary, metrics={"forks": 0})
    widest = max((fork for own in forks for fork in own), key=lambda fork: fork.margin)
    verdict = verdict_on(widest.margin)
    start = say("In {} of {}, the engine picks another token than {}", len(firsts), texts, other)
    if verdict in HEALTHY:
        summary = say(
            "{}, but only at near ties. The two tokens' logprobs are at most {} apart, and rounding can swap tokens up"
            " to {} apart.",
            start,
            size(widest.margin),
            size(tie_margin),
        )
    else:
        summary = say(
            "{start}. At token {step} of text {row}, they disagree by at least {margin} in logprob about which is more"
            " likely, and rounding explains up to {tie_margin}.",
            start=start,
            step=widest.step,
            row=widest.row,
            margin=size(widest.margin),
            tie_margin=size(tie_margin),
        )
        if reference.runs:
            context, picked, expected = spelt_fork(generation, widest, reference)
            summary += say(' After "{}", the engine picks "{}" and {} picks "{}".', context, picked, other, expected)
    metrics = {
        "forks": len(firsts),
        "first_fork": min(fork.step for fork in firsts),
        "largest_margin": widest.margin,
        "tie_margin": tie_margin,
    }
    return Finding(Sentence(), verdict, summary, metrics=metrics)


def spelt_fork(generation: Generation, fork: Fork, reference: Reference) -> list[Sentence]:
    """The text in front of it, the engine's token, and the expected one."""
    at, ids = len(generation.prompts[fork.row]) + fork.step, generation.sequences[fork.row]
    pieces = reference.cached("decode", rows=[ids[:at][-CONTEXT_TOKENS:], [ids[at]], [fork.expected]]).body["texts"]
    return [UserText(excerpt(piece, 120)) for piece in pieces]
