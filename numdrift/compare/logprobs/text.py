"""Does a generator write the expected greedy text?"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from numdrift.compare.logprobs.passes import shared_length
from numdrift.engines.logprob_replay import LogprobReplay
from numdrift.engines.reference import Reference
from numdrift.protocol.capture import Continuation
from numdrift.protocol.recipe import Recipe
from numdrift.records.captures import Generation
from numdrift.records.results import HEALTHY, Finding, Verdict
from numdrift.records.sentences import Sentence, UserText, say
from numdrift.records.wording import count, excerpt, size

CONTEXT_TOKENS = 8  # shown in front of a fork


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
