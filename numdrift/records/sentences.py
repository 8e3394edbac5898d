"""Sentences that know which of their parts are private, so that the public form is rendered and never cut out.

    say("{} adds the prefix {} to {}.", Public("vLLM"), UserText(prefix), count(3, "text"))

A template is numdrift's own wording, and so always a literal. Numbers are public. Text that is not marked is private.
"""

from __future__ import annotations

import functools
import itertools
import numbers
import string
from collections.abc import Collection, Iterable
from typing import Any, Literal, NamedTuple

from pydantic import TypeAdapter
from pydantic_core import CoreSchema, core_schema

LEFT_OUT = "<left out>"  # stands for whatever is kept from the public
# Who may see a part: anyone; nobody; or those with whom the user shares their texts, or their engines' errors.
Audience = Literal["public", "private", "texts", "errors"]


class SentencePart(NamedTuple):
    text: str
    audience: Audience
    stand_in: str = LEFT_OUT


class Sentence(str):
    """The full text. Any method of `str` but those below gives plain text again, which counts as private."""

    parts: tuple[SentencePart, ...]

    def __new__(cls, text: str = "", parts: Iterable[SentencePart] = ()) -> Sentence:
        sentence = str.__new__(cls, text)
        sentence.parts = tuple(parts) or (SentencePart(str(text), "private"),)
        return sentence

    def __reduce__(self) -> tuple[type[Sentence], tuple[str, tuple[SentencePart, ...]]]:
        return Sentence, (str(self), self.parts)

    def __add__(self, other: Sentence) -> Sentence:  # type: ignore[override]
        return of_parts([*self.parts, *_parts_of(other)]) if isinstance(other, str) else NotImplemented

    def join(self, sentences: Iterable[Sentence]) -> Sentence:  # type: ignore[override]
        parts: list[SentencePart] = []
        for number, sentence in enumerate(sentences):
            if number:
                parts += self.parts
            parts += _parts_of(sentence)
        return of_parts(parts)

    def capitalize(self) -> Sentence:
        """Only the first letter changes."""
        first, *rest = self.parts
        return of_parts([first._replace(text=first.text[:1].upper() + first.text[1:]), *rest])

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> CoreSchema:
        """Validation keeps the marks of a stored sentence."""
        return core_schema.no_info_wrap_validator_function(
            lambda text, check: text if isinstance(text, Sentence) else Sentence(check(text)), core_schema.str_schema()
        )

    @property
    def is_marked(self) -> bool:
        """False for plain text, of which nothing is known."""
        return self.parts != Sentence(self).parts

    def split_at(self, length: int) -> tuple[Sentence, Sentence]:
        """The first `length` characters and the rest, each with its marks."""
        first, rest = [], []
        for part in self.parts:
            first.append(part._replace(text=part.text[:length]))
            rest.append(part._replace(text=part.text[length:]))
            length = max(0, length - len(part.text))
        return of_parts(first), of_parts(rest)

    def public(self, also: Collection[Audience] = ()) -> Sentence:
        """Without the private parts, but for those that the user shares `also`."""
        shown = {"public", *also}
        return Public("".join(p.text if p.audience in shown or not p.text else p.stand_in for p in self.parts))


class Public(Sentence):
    """A name that is nobody's secret: a dtype, a version, a stage, or a field or module of the model."""

    def __new__(cls, text: object) -> Public:
        return super().__new__(cls, str(text), [SentencePart(str(text), "public")])  # type: ignore[return-value]


class Private(Sentence):
    """Never shared: a folder, a host, a key's name. The public sees `stand_in`."""

    def __new__(cls, text: object, stand_in: str = LEFT_OUT) -> Private:
        return super().__new__(cls, str(text), [SentencePart(str(text), "private", stand_in)])  # type: ignore[return-value]


class UserText(Sentence):
    """A text, prompt, token or token id of the user's. Shared only with their texts."""

    def __new__(cls, text: object, stand_in: str = LEFT_OUT) -> UserText:
        return super().__new__(cls, str(text), [SentencePart(str(text), "texts", stand_in)])  # type: ignore[return-value]


class OutsideText(Sentence):
    """A server's reply, an exception or a line of a log. Shared only with the engines' errors."""

    def __new__(cls, text: object) -> OutsideText:
        return super().__new__(cls, str(text), [SentencePart(str(text), "errors")])  # type: ignore[return-value]


def say(template: str, /, *values: Sentence | float, **named: Sentence | float) -> Sentence:
    """Like `template.format(...)`."""
    parts, in_turn = [], iter(values)
    for literal, name, form, _ in string.Formatter().parse(template):
        parts.append(SentencePart(literal, "public"))
        if name is None:
            continue
        value = named[name] if name else next(in_turn)
        if isinstance(value, numbers.Real):
            parts.append(SentencePart(format(value, form or ""), "public"))
        else:
            parts += _parts_of(value)
    return of_parts(parts)


def paragraph(*sentences: Sentence | None) -> Sentence:
    """Those that are not empty, one after another."""
    return say(" ").join(sentence for sentence in sentences if sentence)


def said_by(error: BaseException) -> Sentence:
    """An error's message. Unless numdrift built it with `say`, it may quote anything."""
    is_ours = len(error.args) == 1 and isinstance(error.args[0], Sentence)
    return error.args[0] if is_ours else OutsideText(error)


def as_sentence(text: str) -> Sentence:
    """For text that a user's program may have written. If it has no marks, it is private."""
    return text if isinstance(text, Sentence) else Sentence(text)


def with_marks(content: dict[str, Any]) -> dict[str, Any]:
    """JSON keeps only a sentence's text, so its parts go under `marks`, at the same place as in `content`."""
    return {**content, "marks": _marks_of(content)}


def with_sentences(content: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `with_marks`. A text that was edited since is plain again."""
    return _marked({key: value for key, value in content.items() if key != "marks"}, content.get("marks"))


def _marks_of(value: object) -> object:
    if isinstance(value, Sentence) and value.is_marked:
        return [part[:2] if part.stand_in == LEFT_OUT else part for part in value.parts]
    if isinstance(value, (list, tuple)):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        return {str(key): marks for key, item in value.items() if (marks := _marks_of(item))}
    return None


def _marked(value: Any, marks: object) -> Any:
    if isinstance(value, str) and isinstance(marks, list):
        parts = _stored_parts().validate_python(marks)
        return Sentence(value, parts) if "".join(part.text for part in parts) == value else value
    if isinstance(value, list) and isinstance(marks, dict):
        return [_marked(item, marks.get(str(index))) for index, item in enumerate(value)]
    if isinstance(value, dict) and isinstance(marks, dict):
        return {key: _marked(item, marks.get(key)) for key, item in value.items()}
    return value


@functools.cache
def _stored_parts() -> TypeAdapter[list[SentencePart]]:
    return TypeAdapter(list[SentencePart])


def _parts_of(value: object) -> tuple[SentencePart, ...]:
    return value.parts if isinstance(value, Sentence) else Private(value).parts


def of_parts(parts: Iterable[SentencePart]) -> Sentence:
    merged: list[SentencePart] = []
    for is_public, run in itertools.groupby((part for part in parts if part.text), lambda p: p.audience == "public"):
        if is_public:
            merged.append(SentencePart("".join(part.text for part in run), "public"))
        else:
            merged += run
    return Sentence("".join(part.text for part in merged), merged)
