"""What a model is given. Code that only passes inputs on, counts them or compares them never looks at their parts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Union

Given = Union[str, tuple[str, str]]  # an input as users and libraries write it: a text, or (query, document)


@dataclass(frozen=True, repr=False)
class Input:
    """A text, or a query with its document."""

    __slots__ = ("_given",)  # a run may hold a million
    _given: Given

    @classmethod
    def of_text(cls, text: str) -> Input:
        return cls(text)

    @classmethod
    def of_pair(cls, query: str, document: str) -> Input:
        return cls((query, document))

    @classmethod
    def of(cls, given: Input | Given) -> Input:
        return given if isinstance(given, Input) else cls.from_json(given)

    @classmethod
    def from_json(cls, value: object) -> Input:
        if isinstance(value, str):
            return cls(value)
        if isinstance(value, (list, tuple)) and len(value) == 2 and all(isinstance(side, str) for side in value):
            return cls.of_pair(*value)
        raise ValueError("an input is neither a text nor a query with its document")

    def to_json(self) -> str | list[str]:
        return list(self.strings) if self.is_pair else self.text

    def as_given(self) -> Given:
        return self._given

    def __repr__(self) -> str:
        return f"Input({self._given!r})"

    def __reduce__(self) -> tuple[type[Input], tuple[Given]]:
        """`copy` and `pickle` cannot set a frozen slot."""
        return Input, (self._given,)

    @property
    def is_pair(self) -> bool:
        return not isinstance(self._given, str)

    @property
    def text(self) -> str:
        if not isinstance(self._given, str):
            raise TypeError("This input is a query with its document, and no single text.")
        return self._given

    @property
    def query(self) -> str:
        return self._pair()[0]

    @property
    def document(self) -> str:
        return self._pair()[1]

    def _pair(self) -> tuple[str, str]:
        if isinstance(self._given, str):
            raise TypeError("This input is a single text, with no query and no document.")
        return self._given

    @property
    def strings(self) -> tuple[str, ...]:
        """The text alone, or the query and the document."""
        return (self._given,) if isinstance(self._given, str) else self._given

    @property
    def characters(self) -> int:
        return sum(map(len, self.strings))

    def with_prefix(self, prefix: str) -> Input:
        """A prompt goes in front of the text, or of the query."""
        return Input.of_pair(prefix + self.query, self.document) if self.is_pair else Input(prefix + self.text)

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
