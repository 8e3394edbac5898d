"""What a model is given. Code that only passes inputs on, counts them or compares them never looks at their parts."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Union

Request = dict[str, Any]  # a conversation, as the fields of a chat request that decide its prompt
Given = Union[str, tuple[str, str], Request]  # an input as users and libraries write it; a pair is (query, document)


@dataclass(frozen=True, repr=False)
class Input:
    """A value with parts. Each kind of input is a subclass that says what its parts are, and how it is written."""

    __slots__ = ()  # a run may hold a million

    @staticmethod
    def of_text(text: str) -> Input:
        return TextInput(text)

    @staticmethod
    def of_pair(query: str, document: str) -> Input:
        return PairInput(query, document)

    @staticmethod
    def of(given: Input | Given) -> Input:
        return given if isinstance(given, Input) else Input.from_json(given)

    @staticmethod
    def from_json(value: object) -> Input:
        if isinstance(value, str):
            return TextInput(value)
        if isinstance(value, (list, tuple)) and len(value) == 2 and all(isinstance(side, str) for side in value):
            return PairInput(*value)
        if isinstance(value, dict) and isinstance(value.get("messages"), list):
            return Conversation(json.dumps(value, ensure_ascii=False))
        raise ValueError("an input is no text, no query with its document, and no conversation")

    @property
    def parts(self) -> tuple[str, ...]:
        """In the order in which the model reads them."""
        raise NotImplementedError

    def as_given(self) -> Given:
        raise NotImplementedError

    def to_json(self) -> str | list[str] | Request:
        given = self.as_given()
        return list(given) if isinstance(given, tuple) else given

    def __repr__(self) -> str:
        return f"Input({self.as_given()!r})"

    def __reduce__(self) -> tuple[type[Input], tuple[str, ...]]:
        """`copy` and `pickle` cannot set a frozen slot."""
        return type(self), self.parts

    @property
    def is_pair(self) -> bool:
        return isinstance(self, PairInput)

    @property
    def is_conversation(self) -> bool:
        return isinstance(self, Conversation)

    @property
    def request(self) -> Request:
        """A text is a user's only turn."""
        return {"messages": [{"role": "user", "content": self.text}]}

    @property
    def text(self) -> str:
        raise TypeError("This input has no text of its own.")

    @property
    def query(self) -> str:
        raise TypeError("This input has no query.")

    @property
    def document(self) -> str:
        raise TypeError("This input has no document.")

    @property
    def characters(self) -> int:
        return sum(map(len, self.parts))

    def with_prefix(self, prefix: str) -> Input:
        """A prompt goes in front of the first part."""
        first, *rest = self.parts
        return type(self)(prefix + first, *rest)  # type: ignore[call-arg]

    def in_one_string(self) -> str:
        """For showing, never for a model. `excerpt` makes one short line of it."""
        return " | ".join(self.parts)


@dataclass(frozen=True, repr=False)
class TextInput(Input):
    __slots__ = ("text",)
    text: str

    @property
    def parts(self) -> tuple[str]:
        return (self.text,)

    def as_given(self) -> str:
        return self.text


@dataclass(frozen=True, repr=False)
class PairInput(Input):
    """What a reranker scores."""

    __slots__ = ("document", "query")
    query: str
    document: str

    @property
    def parts(self) -> tuple[str, str]:
        return self.query, self.document

    def as_given(self) -> tuple[str, str]:
        return self.parts


@dataclass(frozen=True, repr=False)
class Conversation(Input):
    """What a chat model answers. Its JSON keeps the order of keys, which a template may show."""

    __slots__ = ("written",)
    written: str

    @property
    def request(self) -> Request:
        return json.loads(self.written)

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(text for message in self.request["messages"] for text in texts_of(message))

    def as_given(self) -> Request:
        return self.request

    def __reduce__(self) -> tuple[type[Input], tuple[str, ...]]:
        return Conversation, (self.written,)

    def with_prefix(self, prefix: str) -> Input:
        """A prompt becomes a system turn."""
        request, system = self.request, {"role": "system", "content": prefix}
        return Input.of({**request, "messages": [system, *request["messages"]]}) if prefix else self


def texts_of(message: dict[str, Any]) -> list[str]:
    """Its content is a text, a list of parts, or None."""
    content = message.get("content") or []
    return [content] if isinstance(content, str) else [part["text"] for part in content]


def in_chat(inputs: Iterable[Input], chat: bool = True) -> list[Input]:
    """With `chat`, each text as a user's turn."""
    return [Input.of(item.request) if chat and not item.is_conversation else item for item in inputs]


NO_TEXT = Input.of_text("")  # for a job that brings its own token ids


def as_inputs(given: Iterable[Input | Given]) -> list[Input]:
    """Unchecked. What a user hands over goes through `inputs.texts.as_texts`."""
    return [Input.of(item) for item in given]


def as_given(inputs: Iterable[Input]) -> list[Given]:
    return [item.as_given() for item in inputs]


def are_pairs(inputs: Sequence[Input]) -> bool:
    return bool(inputs) and inputs[0].is_pair
