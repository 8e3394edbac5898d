"""Which of many texts a notebook takes, where all would be too slow."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from numdrift.compare.logprobs.capturing import ids_of, longest_prompt
from numdrift.inputs.limits import MOST_CHARACTERS
from numdrift.lab import Lab
from numdrift.protocol.inputs import Input
from numdrift.records.errors import InputError
from numdrift.records.sentences import Public, Sentence, paragraph, say
from numdrift.records.wording import count

FEW_LENGTH = 100  # characters
MOST_PROMPTS = 32
MOST_RENDERED = 1000  # conversations, to choose the prompts among
# Drawn prompts leave room for new tokens in a context of 2,048. Without a tokenizer, characters are counted.
LONGEST_DRAWN = {"tokens": 2000, "characters": 4000}


def short_ones(texts: list[Input], characters: int) -> list[Input]:
    return [text for text in texts if text.characters < characters]


def few_of(texts: list[Input]) -> list[Input]:
    """Short ones, since a long text makes its whole padded batch slow."""
    return short_ones(texts, FEW_LENGTH)[::2]


def spread_over_lengths(texts: list[Input], most: int, lengths: Sequence[int] | None = None) -> list[Input]:
    """Up to `most` texts in their order, from the shortest to the longest. Files are often sorted by length or kind."""
    if len(texts) <= most:
        return texts
    length_of = dict(zip(texts, [text.characters for text in texts] if lengths is None else lengths))
    by_length = sorted(length_of, key=length_of.__getitem__, reverse=True)
    chosen = {by_length[round(place)] for place in np.linspace(0, len(by_length) - 1, most)}
    return [text for text in length_of if text in chosen]


def chosen_prompts(lab: Lab, texts: list[Input], chat: bool, new_tokens: int) -> tuple[list[Input], list[Sentence]]:
    """The prompts, and the warnings if those are not all texts."""
    if len(texts) <= MOST_PROMPTS:
        return texts, []
    if len(texts) > MOST_RENDERED and texts[0].is_conversation:
        drawn = [texts[row] for row in np.linspace(0, len(texts) - 1, MOST_RENDERED).astype(int)]
        chosen, warnings = chosen_prompts(lab, drawn, chat, new_tokens)
        first = say("{:,} of the {:,} conversations were drawn, evenly from the whole file.", len(drawn), len(texts))
        return chosen, [paragraph(first, *warnings)]
    if lab.reference.runs:
        if (prompts := ids_of(lab.reference, texts, chat)) is None:  # `prompt_ids` refuses that
            return texts, []
        room = longest_prompt(lab.reference, new_tokens)
        chosen, warning = drawn_prompts(texts, list(map(len, prompts)), "tokens", room)
    else:
        chosen, warning = drawn_prompts(texts, [text.characters for text in texts], "characters", MOST_CHARACTERS)
    return chosen, [warning]


def drawn_prompts(texts: list[Input], lengths: list[int], unit: str, room: int) -> tuple[list[Input], Sentence]:
    """Some of many texts, and a sentence on which. `room` is the longest that the model takes."""
    usable = {text: length for text, length in zip(texts, lengths) if 0 < length <= room}
    if not usable:
        raise InputError(f"No text has 1 to {room:,} {unit}, as a prompt must. Give others, or lower `new_tokens`.")
    longest = max(LONGEST_DRAWN[unit], *sorted(usable.values())[:MOST_PROMPTS])
    short = {text: length for text, length in usable.items() if length <= longest}
    chosen = spread_over_lengths(list(short), MOST_PROMPTS, list(short.values()))
    warning = say(
        "{} of the {:,} texts are used as prompts, spread over the lengths. Rows count among those.",
        len(chosen),
        len(texts),
    )
    if unusable := sum(text not in usable for text in texts):
        warning += say(
            " {} empty, too long for the model, or refused by its template.", count(unusable, "text is", "texts are")
        )
    if long := sum(longest < length <= room for length in lengths):
        warning += say(
            " {texts} more than {longest:,} {unit}, which is slow and which a server may refuse; to judge such texts,"
            " give at most {most}.",
            texts=count(long, "text has", "texts have"),
            longest=longest,
            unit=Public(unit),
            most=MOST_PROMPTS,
        )
    return chosen, warning
