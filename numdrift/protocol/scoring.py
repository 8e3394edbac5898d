"""A reranker's input. A query and its document travel as one text, so that all that handles texts handles pairs."""

from __future__ import annotations

SEPARATOR = "\ufdd0"  # Unicode reserves it for a program's internal use


def joined(query: str, document: str) -> str:
    return query + SEPARATOR + document


def parts_of(text: str) -> tuple[str, ...]:
    """The query and the document, or the text alone."""
    return tuple(text.split(SEPARATOR, 1))


def are_pairs(texts: list[str]) -> bool:
    return bool(texts) and SEPARATOR in texts[0]


def as_given(texts: list[str]) -> list:
    """As users and libraries write them: pairs as tuples."""
    return [parts_of(text) for text in texts] if are_pairs(texts) else list(texts)
