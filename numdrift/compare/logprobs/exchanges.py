"""What the model really got: prompts go through the engine's own template and tokenizer, beside the model's files."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

from numdrift.compare.logprobs.chat_probes import simpler, weight_of
from numdrift.compare.logprobs.passes import shared_length
from numdrift.engines.reference import Reference
from numdrift.protocol.inputs import Input
from numdrift.records.captures import Exchange, LogprobCapture

SMALLEST, RENDERED = "the smallest case", "a rendered conversation"  # the probes that only study a difference
SHRINKING_REQUESTS = 48

Ask = Callable[[Input, str], Exchange]  # sends a probe


class Departure(Enum):
    """In which step an engine's ids leave those of the model's files."""

    TEMPLATE = auto()
    SPECIAL_TOKENS = auto()
    SPLITTING = auto()  # of the same text
    CLEANING = auto()
    TOKENIZER_CLASS = auto()  # they are those of transformers' class, which departs from tokenizer.json
    COUNT = auto()  # only the number of ids is known


@dataclass(frozen=True)
class JudgedExchange:
    """Each list has an item for every right way to read the prompt, and none if the template does not take it."""

    exchange: Exchange
    reference: Reference
    texts: list[str]
    by_class: list[list[int]]  # as transformers' tokenizer splits them
    by_file: list[list[int]]  # and as tokenizer.json does

    @property
    def prompt(self) -> Input:
        return self.exchange.prompt

    @property
    def has_ids(self) -> bool:
        return bool(self.texts) and isinstance(self.exchange.ids, list)

    @property
    def ids(self) -> list[int]:
        assert isinstance(self.exchange.ids, list)
        return self.exchange.ids

    @property
    def right(self) -> list[list[int]]:
        """Where the model's own files disagree, either will do."""
        is_open = self.by_class != self.by_file and (
            tokenizer_facts(self.reference)["overridden_by"] or not self.has_ids
        )
        return self.by_file + self.by_class if is_open else self.by_file

    @property
    def expected(self) -> list[int]:
        """The nearest of those that are right."""
        return max(self.right, key=lambda own: shared_length(own, self.ids) if self.has_ids else 0)

    @cached_property
    def departure(self) -> Departure | None:
        if not self.texts or (told := self.exchange.ids) is None:
            return None
        if isinstance(told, int):
            return None if told in map(len, self.right) else Departure.COUNT
        if told in self.right:
            return None
        if told in self.by_class:
            return Departure.TOKENIZER_CLASS
        theirs, ours = decoded(self.reference, told, self.expected)
        if theirs == ours:
            return Departure.SPLITTING
        if self.prompt.is_conversation:
            return Departure.TEMPLATE
        special = special_tokens(self.reference)
        words = [[token for token in own if token not in special] for own in (told, self.expected)]
        return Departure.SPECIAL_TOKENS if words[0] == words[1] else Departure.CLEANING

    @property
    def possible_prompts(self) -> list[list[int]]:
        """The engine's ids, or else those that it can have made if it is right."""
        if self.has_ids:
            return [self.ids] if 0 <= min(self.ids) <= max(self.ids) < self.reference.facts["vocabulary"] else []
        return list(map(list, dict.fromkeys(tuple(own) for own in self.right if self.exchange.ids in (None, len(own)))))


def tokenizer_facts(reference: Reference) -> dict:
    return reference.cached("tokenizer_facts").body


def special_tokens(reference: Reference) -> dict[int, str]:
    return dict(tokenizer_facts(reference)["special"])


def decoded(reference: Reference, *rows: Sequence[int]) -> list[str]:
    return reference.cached("decode", rows=rows).body["texts"]


def judged(capture: LogprobCapture, reference: Reference, exchanges: list[Exchange]) -> list[JudgedExchange]:
    day = str(capture.origin.get("date", ""))[:10]
    rows = reference.cached("prompt_readings", texts=[own.prompt for own in exchanges], day=day).body["rows"]
    return [
        JudgedExchange(own, reference, row["texts"], row["class"], row["file"]) for own, row in zip(exchanges, rows)
    ]


def smallest_of_each(found: list[JudgedExchange]) -> dict[Departure, JudgedExchange]:
    differing = (own for own in found if own.departure and own.exchange.probe != RENDERED)
    ordered = sorted(differing, key=lambda own: (own.exchange.probe != SMALLEST, weight_of(own.prompt)))
    return {own.departure: own for own in reversed(ordered) if own.departure}


def studied(capture: LogprobCapture, reference: Reference, ask: Ask) -> list[Exchange]:
    """For each kind of difference, the smallest prompt that has it. A conversation also goes as rendered text."""
    found = []
    for start in smallest_of_each(judged(capture, reference, capture.exchanges)).values():
        smallest = _shrunk(start, lambda prompt: judged(capture, reference, [ask(prompt, SMALLEST)])[0])
        found.append(replace(smallest.exchange, row=None, probe=SMALLEST, chat_row=None))
        if smallest.departure is Departure.TEMPLATE:
            found.append(ask(Input.of_text(smallest.texts[0]), RENDERED))
    return found


def _shrunk(start: JudgedExchange, tried: Callable[[Input], JudgedExchange]) -> JudgedExchange:
    smallest, waiting, seen = start, simpler(start.prompt), {start.prompt}
    while len(seen) <= SHRINKING_REQUESTS and (prompt := next((own for own in waiting if own not in seen), None)):
        seen.add(prompt)
        if (candidate := tried(prompt)).departure is start.departure:
            smallest, waiting = candidate, simpler(prompt)
    return smallest
