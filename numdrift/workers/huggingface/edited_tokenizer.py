"""The model's tokenizer, changed as a hypothesis asks."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from numdrift.protocol.text_edits import TOKENIZER_EDITS, TokenizerEdit


class EditedTokenizer:
    """One private tokenizer whose parts are swapped, since a large vocabulary takes seconds to copy."""

    def __init__(self, backend: tokenizers.Tokenizer, unknown_id: int | None) -> None:
        self.backend, self.unknown_id = backend, unknown_id
        backend.no_truncation()
        backend.no_padding()
        self.is_word_piece = isinstance(backend.model, tokenizers.models.WordPiece)
        self.normalizer = backend.normalizer or normalizers.Sequence([])
        self.pre_tokenizer = backend.pre_tokenizer or pre_tokenizers.Sequence([])
        self.longest_word = getattr(backend.model, "max_input_chars_per_word", 0)
        self.spells_out_specials = backend.encode_special_tokens
        self.applied: tuple[str, ...] = ()

    def ids(self, names: tuple[str, ...], text: str) -> tuple[int, ...]:
        edits = [TOKENIZER_EDITS[name] for name in names]
        if names != self.applied:
            self._apply(edits)
            self.applied = names
        text = functools.reduce(lambda text, edit: edit.before(text), edits, text)
        ids, unknown = self.backend.encode(text, add_special_tokens=False).ids, _last(edits, "unknown")
        if unknown == "dropped":
            return tuple(token for token in ids if token != self.unknown_id)
        if unknown == "merged":
            return tuple(b for a, b in itertools.pairwise([-1, *ids]) if not a == b == self.unknown_id)
        if unknown and self.is_word_piece and self.unknown_id in ids:
            words = self.backend.pre_tokenizer.pre_tokenize_str(self.backend.normalizer.normalize_str(text))
            return tuple(token for word, _ in words for token in self._pieces(word, unknown == "by character"))
        return tuple(ids)

    def _apply(self, edits: list[TokenizerEdit]) -> None:
        steps = [] if _last(edits, "skips_normalizer") else [self.normalizer]
        if steps and isinstance(steps[0], normalizers.BertNormalizer):
            steps[0] = copy.deepcopy(steps[0])
            for name, value in (setting for edit in edits for setting in edit.bert.items()):
                setattr(steps[0], name, value)
        if _last(edits, "recomposes"):
            steps.append(normalizers.NFC())
        if replaces := _last(edits, "replaces"):
            steps.append(normalizers.Replace(tokenizers.Regex(replaces[0]), replaces[1]))
        self.backend.normalizer, self.backend.pre_tokenizer = normalizers.Sequence(steps), self.pre_tokenizer
        self.backend.encode_special_tokens = _last(edits, "spells_out_specials") or self.spells_out_specials
        if self.is_word_piece:
            self.backend.model.max_input_chars_per_word = _last(edits, "longest_word") or self.longest_word
            if pattern := _last(edits, "splits_at"):
                splits = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")]
                self.backend.pre_tokenizer = pre_tokenizers.Sequence(splits)

    def _pieces(self, word: str, marks_unknown: bool) -> Iterator[int]:
        """The longest match at each place, continuing after a character that has none."""
        start = 0
        while start < len(word):
            prefix = self.backend.model.continuing_subword_prefix if start else ""
            ends = range(min(len(word), start + self.longest_word), start, -1)
            matches = ((self.backend.token_to_id(prefix + word[start:end]), end) for end in ends)
            unmatched = (self.unknown_id if marks_unknown else None, start + 1)
            token, start = next((match for match in matches if match[0] is not None), unmatched)
            if token is not None:
                yield token


def _last(edits: list[TokenizerEdit], name: str) -> Any:
    return next((value for edit in reversed(edits) if (value := getattr(edit, name))), None)
