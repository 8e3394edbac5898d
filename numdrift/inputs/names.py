"""What people call their columns, as `key_of` spells it."""

from __future__ import annotations

import re
from collections.abc import Mapping

TEXT_NAMES = ("text", "text_input", "prompt", "input")
OTHER_NAMES = ("texts", "inputs", "prompts", "sentence", "sentences", "content", "document", "passage", "query")

STEMS = ("sentence", "text", "sent", "s")
FIRST_NAMES = tuple(stem + end for stem in STEMS for end in ("1", "_1", "_a"))
SECOND_NAMES = tuple(stem + end for stem in STEMS for end in ("2", "_2", "_b"))

QUERY_NAMES = ("query", "queries", "query_text", "search_query", "question", "questions", "anchor")
# The likeliest first: of `question`, `context` and `answer`, a reranker takes the first two.
DOCUMENT_NAMES = (
    ("document", "documents", "document_text", "doc", "docs", "doc_text", "passage", "passages", "passage_text"),
    ("text", "texts", "content", "context", "contexts", "chunk", "chunks", "paragraph", "candidate", "candidates"),
    ("answer", "answers", "positive", "positives", "pos", "negative", "negatives", "neg"),
)
TWINS = (*zip(FIRST_NAMES, SECOND_NAMES), ("text", "text_pair"), ("premise", "hypothesis"))

MEDIA_NAME = re.compile(
    r"((\w+_)?(image|img|picture|photo|screenshot|audio|(?<!of_)speech|video|pixel_value|multi_?modal)|mm)s?"
    r"(_?(url|uri|path|file|filename|name|byte|data|base64|b64|input|embed|grid_thw|\d+)s?)?"
)


def is_document_name(name: str) -> bool:
    """By its last word, as in `hard_negatives` and `passage_2`, and not in `doc_id`."""
    last = name.rstrip("_0123456789").rpartition("_")[2]
    return name not in QUERY_NAMES and any(last in group for group in DOCUMENT_NAMES)


def pair_among(names: Mapping[int, str]) -> list[int]:
    """The columns of a pair's two sides, where the names leave no doubt. `names` are those of the columns of words."""

    def named(*wanted: str) -> list[int]:
        return [index for index, name in names.items() if name in wanted]

    queries = named(*QUERY_NAMES)
    documents = next(filter(None, (named(*group) for group in DOCUMENT_NAMES)), [])
    if queries and documents:
        candidates = [(queries, documents)]
    else:
        candidates = [(named(first), named(second)) for first, second in TWINS]
    pair = next((first + second for first, second in candidates if len(first) == len(second) == 1), [])
    # A `prompt` beside a question and its answer is the text, which was made of them.
    has_own_text = not set(named(*TEXT_NAMES)) <= set(pair)
    is_plain = pair and names[pair[0]] == "query" and names[pair[1]] in DOCUMENT_NAMES[0] + DOCUMENT_NAMES[1]
    return pair if is_plain or not has_own_text else []
