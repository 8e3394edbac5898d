"""Batches around fixed texts, in which one factor changes and the others are held."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from numdrift.engines.bench import Bench
from numdrift.outputs.embeddings.probing import text_of_length
from numdrift.protocol.inputs import Input, are_pairs

FACTORS = ("slot", "tokens in front", "batch size", "max_num_seqs", "padding", "neighbours", "repetition")
LEVEL_NAMES = {
    "slot": "texts before it\n(same token count)",
    "tokens in front": "tokens before it\n(same text count)",
    "batch size": "texts in the batch\n(it goes first)",
    "max_num_seqs": "max_num_seqs\n(it goes last)",
    "padding": "longest other text,\nin tokens",
    "neighbours": "other texts of the\nsame lengths",
    "repetition": "run of the\nsame request",
}
IN_WORDS = {
    "slot": "the number of texts before it in the batch",
    "tokens in front": "the number of tokens before it in the batch",
    "batch size": "the batch size",
    "max_num_seqs": "max_num_seqs",
    "padding": "the length of the longest other text",
    "neighbours": "the words of the other texts",
}
FRONT_TEXTS = 8


@dataclass
class Layout:
    level: int
    requests: list[tuple[list[Input], list[int]]]  # texts, and the rows among them that are followed
    most_sequences: int | None = None


class Layouts:
    def __init__(self, bench: Bench, followed: list[Input]) -> None:
        self.followed = followed
        self.lengths = bench.reference.lengths(followed).tolist()
        self.limit = bench.reference.max_length
        self.filler: Callable[[int, int], Input] = functools.cache(
            lambda tokens, number: text_of_length(bench, min(tokens, self.limit), 67 * number, are_pairs(followed))
        )
        # The shortest text that a prompt and the special tokens leave room for
        self.unit = max(8, int(bench.reference.lengths([("a", "a") if are_pairs(followed) else "a"])[0]) + 2)

    def of(self, factor: str) -> list[Layout]:
        return list(getattr(self, "_" + factor.replace(" ", "_"))())

    def _around(self, level: int, front: list[Input], behind: list[Input], most: int | None = None) -> Layout:
        rows = list(range(len(front), len(front) + len(self.followed)))
        return Layout(level, [(front + self.followed + behind, rows)], most)

    def _fillers(self, count: int, tokens: int) -> list[Input]:
        return [self.filler(tokens, number) for number in range(count)]

    def _slot(self) -> Iterator[Layout]:
        """Groups of equal total length take turns in front, so every batch holds the same texts."""
        total = min(16 * self.unit, self.limit // 16 * 16)
        groups = {count: self._fillers(count, total // count) for count in (1, 2, 4, 8) if total // count >= self.unit}
        for count, front in groups.items():
            yield self._around(
                count, front, [text for other, group in groups.items() if other != count for text in group]
            )

    def _tokens_in_front(self) -> Iterator[Layout]:
        """Long and short texts trade places between front and back, so every batch holds the same texts."""
        size = min(10 * self.unit, self.limit)
        long, short = self._fillers(FRONT_TEXTS, size), self._fillers(FRONT_TEXTS, self.unit)
        for count in (0, 1, 2, 4, 8):
            tokens = count * size + (FRONT_TEXTS - count) * self.unit
            yield self._around(tokens, long[:count] + short[count:], long[count:] + short[:count])

    def _batch_size(self) -> Iterator[Layout]:
        yield Layout(1, [([text], [0]) for text in self.followed])
        for size in (4, 8, 16, 32):
            if size > len(self.followed):
                yield self._around(size, [], self._fillers(size - len(self.followed), min(self.lengths)))

    def _max_num_seqs(self) -> Iterator[Layout]:
        """The experiment that people run by hand. It changes batch size and tokens in front together."""
        for most in (1, 8, 32):
            yield self._around(most, self._fillers(32 - len(self.followed), max(self.lengths)), [], most)

    def _padding(self) -> Iterator[Layout]:
        for tokens in sorted({min(max(self.lengths) * times, self.limit) for times in (1, 2, 3, 5, 8)}):
            yield self._around(tokens, [], [self.filler(tokens, 0)])

    def _neighbours(self) -> Iterator[Layout]:
        for variant in range(4):
            requests = [
                ([self.filler(tokens, 2 * variant), text, self.filler(tokens, 2 * variant + 1)], [1])
                for text, tokens in zip(self.followed, self.lengths)
            ]
            yield Layout(variant + 1, requests)

    def _repetition(self) -> Iterator[Layout]:
        for run in range(4):
            yield self._around(run + 1, self._fillers(2, 2 * self.unit), [self.filler(3 * self.unit, 2)])
