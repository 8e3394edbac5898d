"""What a model is given. Code that only passes inputs on, counts them or compares them never looks at their parts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Union

Given = Union[str, tuple[str, str]]  # an input as users and libraries write it: a text, or (query, document)


class Part(NamedTuple):
    kind: Literal["text", "query", "document"]
    content: str


@dataclass(frozen=True, repr=False)
class Input:
    """A text, or a query with its document."""

    parts: tuple[Part, ...]

    @classmethod
    def of_text(cls, text: str) -> Input:
        return cls((Part("text", text),))

    @classmethod
    def of_pair(cls, query: str, document: str) -> Input:
        return cls((Part("query", query), Part("document", document)))

    @classmethod
    def of(cls, given: Input | Given) -> Input:
        return given if isinstance(given, Input) else cls.from_json(given)

    @classmethod
    def from_json(cls, value: object) -> Input:
        if isinstance(value, str):
            return cls.of_text(value)
        if isinstance(value, (list, tuple)) and len(value) == 2 and all(isinstance(side, str) for side in value):
            return cls.of_pair(*value)
        raise ValueError("an input is neither a text nor a query with its document")

    def to_json(self) -> str | list[str]:
        return list(self.strings) if self.is_pair else self.text

    def as_given(self) -> Given:
        return (self.query, self.document) if self.is_pair else self.text

    def __repr__(self) -> str:
        return f"Input({self.as_given()!r})"

    @property
    def is_pair(self) -> bool:
        return self.parts[0].kind == "query"

    @property
    def text(self) -> str:
        return self._content_of("text")

    @property
    def query(self) -> str:
        return self._content_of("query")

    @property
    def document(self) -> str:
        return self._content_of("document")

    def _content_of(self, kind: str) -> str:
        for part in self.parts:
            if part.kind == kind:
                return part.content
        raise TypeError(f"This input has no {kind}.")

    @property
    def strings(self) -> tuple[str, ...]:
        """The text alone, or the query and the document."""
        return tuple(part.content for part in self.parts)

    @property
    def characters(self) -> int:
        return sum(len(part.content) for part in self.parts)

    def with_prefix(self, prefix: str) -> Input:
        """A prompt goes in front of the text, or of the query."""
        first, *rest = self.parts
        return Input((Part(first.kind, prefix + first.content), *rest))

    def in_one_string(self) -> str:
        """For showing, never for a model. `excerpt` makes one short line of it."""
        return " | ".join(self.strings)


NO_TEXT = Input.of_text("")  # for a job that brings its own token ids


def as_inputs(given: Iterable[Input | Given]) -> list[Input]:
    """Unchecked. What a user hands over goes through `inputs.texts.as_texts`."""
    return [Input.of(item) for item in given]


def as_given(inputs: Iterable[Input]) -> list[Given]:
    return [item.as_given() for item in inputs]


def are_pairs(inputs: Sequence[Input]) -> bool:
    return bool(inputs) and inputs[0].is_pair
