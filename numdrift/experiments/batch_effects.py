"""Which property of the batch moves a text's vector?"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from numdrift.compare.setup import rounding_in
from numdrift.compare.vectors.comparison import Analysis, VectorComparison
from numdrift.compare.vectors.judging import compare_vectors
from numdrift.compare.vectors.probes import text_of_length
from numdrift.engines.bench import Bench
from numdrift.engines.spec import EngineSpec, short_names
from numdrift.inputs.texts import as_texts, check_sides
from numdrift.lab import AnyEngine, Lab
from numdrift.measure.curves import Curve
from numdrift.measure.verdict import largest
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Given, Input, are_pairs, as_given
from numdrift.records.errors import InputError, suggestion
from numdrift.records.results import HEALTHY, Finding
from numdrift.records.sentences import Public, Sentence, paragraph, say
from numdrift.records.wording import count, listing, size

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
    "slot": say("the number of texts before it in the batch"),
    "tokens in front": say("the number of tokens before it in the batch"),
    "batch size": say("the batch size"),
    "max_num_seqs": say("max_num_seqs"),
    "padding": say("the length of the longest other text"),
    "neighbours": say("the words of the other texts"),
}
SHAPES = {
    "growing": say("The error grows with it."),
    "stepped": say("The change comes in steps, as when another kernel is chosen."),
    "unrepeatable": say("The same request gives other bits each time."),
}
NEEDS_LIVE_ENGINE = say("Saved vectors cannot be sent again in other batches. Name a live engine.")
FOLLOWED_LENGTH = 12  # tokens; short texts show batch effects most
FRONT_TEXTS = 8
ROOMY_BATCH = 64  # holds the largest request
FLOOR_TEXTS = 12


@dataclass
class BatchLayout:
    """The requests for one level of a factor."""

    level: int
    requests: list[tuple[list[Input], list[int]]]  # texts, and the rows among them that are followed
    most_sequences: int | None = None


class BatchLayouts:
    """Batches around the followed texts, in which one factor changes and the others are held."""

    def __init__(self, bench: Bench, followed: list[Input]) -> None:
        self.followed = followed
        self.lengths = bench.reference.lengths(followed).tolist()
        self.limit = bench.reference.max_length
        self.filler: Callable[[int, int], Input] = functools.cache(
            lambda tokens, number: text_of_length(bench, min(tokens, self.limit), 67 * number, are_pairs(followed))
        )
        # The shortest text that a prompt and the special tokens leave room for
        self.unit = max(8, int(bench.reference.lengths([("a", "a") if are_pairs(followed) else "a"])[0]) + 2)

    def of(self, factor: str) -> list[BatchLayout]:
        layouts = {
            "slot": self._slot,
            "tokens in front": self._tokens_in_front,
            "batch size": self._batch_size,
            "max_num_seqs": self._max_num_seqs,
            "padding": self._padding,
            "neighbours": self._neighbours,
            "repetition": self._repetition,
        }
        return list(layouts[factor]())

    def _around(self, level: int, front: list[Input], behind: list[Input], most: int | None = None) -> BatchLayout:
        rows = list(range(len(front), len(front) + len(self.followed)))
        return BatchLayout(level, [(front + self.followed + behind, rows)], most)

    def _fillers(self, number: int, tokens: int) -> list[Input]:
        return [self.filler(tokens, index) for index in range(number)]

    def _slot(self) -> Iterator[BatchLayout]:
        """Groups of equal total length take turns in front, so every batch holds the same texts."""
        total = min(16 * self.unit, self.limit // 16 * 16)
        groups = {
            number: self._fillers(number, total // number) for number in (1, 2, 4, 8) if total // number >= self.unit
        }
        for number, front in groups.items():
            behind = [text for other, group in groups.items() if other != number for text in group]
            yield self._around(number, front, behind)

    def _tokens_in_front(self) -> Iterator[BatchLayout]:
        """Long and short texts trade places between front and back, so every batch holds the same texts."""
        longest = min(10 * self.unit, self.limit)
        long, short = self._fillers(FRONT_TEXTS, longest), self._fillers(FRONT_TEXTS, self.unit)
        for number in (0, 1, 2, 4, 8):
            tokens = number * longest + (FRONT_TEXTS - number) * self.unit
            yield self._around(tokens, long[:number] + short[number:], long[number:] + short[:number])

    def _batch_size(self) -> Iterator[BatchLayout]:
        yield BatchLayout(1, [([text], [0]) for text in self.followed])
        for texts in (4, 8, 16, 32):
            if texts > len(self.followed):
                yield self._around(texts, [], self._fillers(texts - len(self.followed), min(self.lengths)))

    def _max_num_seqs(self) -> Iterator[BatchLayout]:
        """The experiment that people run by hand. It changes batch size and tokens in front together."""
        for most in (1, 8, 32):
            yield self._around(most, self._fillers(32 - len(self.followed), max(self.lengths)), [], most)

    def _padding(self) -> Iterator[BatchLayout]:
        for tokens in sorted({min(max(self.lengths) * times, self.limit) for times in (1, 2, 3, 5, 8)}):
            yield self._around(tokens, [], [self.filler(tokens, 0)])

    def _neighbours(self) -> Iterator[BatchLayout]:
        for variant in range(4):
            requests = [
                ([self.filler(tokens, 2 * variant), text, self.filler(tokens, 2 * variant + 1)], [1])
                for text, tokens in zip(self.followed, self.lengths)
            ]
            yield BatchLayout(variant + 1, requests)

    def _repetition(self) -> Iterator[BatchLayout]:
        for run in range(4):
            yield self._around(run + 1, self._fillers(2, 2 * self.unit), [self.filler(3 * self.unit, 2)])


class BatchAnswer(NamedTuple):
    """One followed text in one request."""

    capture: Capture
    row: int

    @property
    def place(self) -> dict[str, int]:
        columns = {name: self.capture.per_text(name) for name in ("step", "slot", "offset", "padding")}
        return {name: int(values[self.row]) for name, values in columns.items() if values is not None}


@dataclass(frozen=True, eq=False, repr=False)
class BatchSweep(Analysis):
    """A few fixed texts' vectors while one factor of their batch changes. `curve` holds the vectors and errors."""

    comparison: VectorComparison  # of a plain request, which gives the floor
    curve: Curve
    curve_shape: str
    answers: list[list[BatchAnswer]]  # by level and text

    @property
    def factor(self) -> str:
        return self.curve.factor

    @property
    def shape(self) -> str:
        """What the curve looks like, such as "flat" or "growing", if the engine took the batches as they were sent."""
        return "not as laid out" if self._real_levels() else self.curve_shape

    @property
    def table(self) -> pd.DataFrame:
        """A row for each level and text, with where the engine really put the text, if it tells."""
        return pd.DataFrame(
            {
                "factor": self.factor,
                "level": level,
                "text": text,
                **answer.place,
                "error_over_floor": self.curve.errors[index, text],
                "moved_over_floor": self.curve.moves[index, text],
            }
            for index, level in enumerate(self.curve.levels)
            for text, answer in enumerate(self.answers[index])
        )

    @property
    def failing_batch(self) -> tuple[VectorComparison, list[int] | None]:
        errors = np.nan_to_num(self.curve.errors, nan=np.inf)
        level, text = np.unravel_index(errors.argmax(), errors.shape)
        return compare_vectors(self.reference, replace(self.answers[level][text].capture, origin=self.origin)), None

    def _real_levels(self) -> list[int]:
        """Empty unless the engine undid the change by sorting or splitting its batch."""
        column = {"slot": "slot", "tokens in front": "offset"}.get(self.factor)
        if not column or not self.answers[0][0].place:
            return []
        real = [answers[0].place[column] for answers in self.answers]
        return [] if len(set(real)) > len(real) / 2 else real

    def _findings(self) -> list[Finding]:
        curve, subject = self.curve, say("{} / {}", self.subject, Public(self.factor))
        if real := self._real_levels():
            reason = say(
                "The engine reorders or splits the batch, so {} stayed at {}.", IN_WORDS[self.factor], listing(real)
            )
            return [Finding(subject, "not-run", reason)]
        metrics = {
            "curve": self.shape,
            "factor": self.factor,
            "noise_ratio": largest(curve.moves.ravel()),
            "bit_patterns": len(set(curve.classes)),
            "levels": curve.levels,
            "error_over_floor": np.fmax.reduce(curve.errors, axis=1),
        }
        return [Finding(subject, curve.verdict, self._summary(), metrics=metrics)]

    def _when(self) -> Sentence:
        levels = self.curve.levels
        if self.factor == "repetition":
            return say("over {} of the same request", count(len(levels), "run"))
        if self.factor == "neighbours":
            return say("when {} change", IN_WORDS[self.factor])
        return say("as {} goes from {} to {}", IN_WORDS[self.factor], levels[0], levels[-1])

    def _summary(self) -> Sentence:
        curve, noun, when = self.curve, Public(self.curve.metric.noun), self._when()
        if curve.verdict == "identical":
            return say("A text's {} keeps the same bits {}.", noun, when)
        if np.isinf(curve.largest_move):
            return say("A text's {} becomes NaN, infinite or zero in some requests, {}.", noun, when)
        floor = largest(curve.floor) * np.sqrt(2)  # both vectors are rounded
        moves = say(
            "A text's {noun} moves by up to {move} {unit} {when}, and {rounding} explains about {floor}.",
            noun=noun,
            move=size(curve.largest_move),
            unit=Public(curve.metric.unit),
            when=when,
            rounding=rounding_in(self.comparison.precision),
            floor=size(floor),
        )
        sentences = [moves, SHAPES.get(self.shape)]
        if curve.verdict == "rounding":
            visible = curve.tolerance or floor * curve.limits.rounding
            sentences.append(say("A move smaller than {} would not show.", size(visible)))
        return paragraph(*sentences)


def chosen_factors(words: Sequence[str]) -> list[str]:
    known = {factor.replace("_", " "): factor for factor in FACTORS}
    wanted = [word.replace("_", " ").replace("-", " ") for word in words]
    for word in wanted:
        if word not in known:
            raise InputError(f"There is no factor `{word}`. {suggestion(word, FACTORS)}")
    return [factor for word, factor in known.items() if word in wanted or not wanted]


def short_texts(lab: Lab, texts: Sequence[Given], number: int = 3) -> list[Given]:
    """Those on which a fault of the batch weighs most."""
    inputs = as_texts(texts)
    check_sides(lab.model, inputs)
    distinct = list(dict.fromkeys(inputs))
    order = np.argsort(np.abs(lab.reference.lengths(distinct) - FOLLOWED_LENGTH), kind="stable")
    return as_given(distinct[row] for row in order[:number])


def sweep_batches(
    lab: Lab, engine: AnyEngine, followed: Sequence[Given], factors: Sequence[str] = ()
) -> Iterator[BatchSweep]:
    """Send the `followed` texts in batches that differ in one factor at a time. Yields a sweep for each factor."""
    inputs = as_texts(followed, "followed")
    check_sides(lab.model, inputs)
    spec, bench, layouts = lab.engine(engine), lab.bench, BatchLayouts(lab.bench, inputs)
    if not spec.is_live:
        raise InputError(NEEDS_LIVE_ENGINE)
    if spec.function and factors and "max_num_seqs" in chosen_factors(factors):
        raise InputError("A function has no `max_num_seqs` to change. Leave that factor out.")
    # One request must be one batch, whatever the engine's default.
    whole = spec
    if not spec.engine.makes_own_batches:
        whole = replace(spec, options={**spec.options, spec.engine.batch_key: ROOMY_BATCH})
    # Repetition first, since it qualifies the others; max_num_seqs last, since it restarts the engine.
    order = sorted(chosen_factors(factors), key=lambda factor: (factor != "repetition", factor == "max_num_seqs"))
    planned = {factor: layouts.of(factor) for factor in order if not (spec.function and factor == "max_num_seqs")}
    # The floor is a quantile, so it needs more texts than are followed.
    sample = inputs + [
        text_of_length(bench, FOLLOWED_LENGTH, 30 * number, are_pairs(inputs)) for number in range(FLOOR_TEXTS)
    ]
    plain = compare_vectors(lab.reference, replace(bench.capture(whole, sample), spec=spec))
    truth, floor = plain.truth[: len(inputs)], plain.floor[: len(inputs)]
    repeats = None
    for factor, levels in planned.items():
        answers = [_send(bench, whole, layout, keep_caches=factor == "repetition") for layout in levels]
        vectors = np.array([[answer.capture.vectors[answer.row] for answer in level] for level in answers])
        values = [layout.level for layout in levels]
        curve = Curve(
            factor, values, vectors, truth, floor, plain.limits, plain.tolerance, plain.quantized, plain.metric
        )
        if factor == "repetition":
            repeats = curve
        yield BatchSweep(plain, curve, curve.name(repeats), answers)


def _send(bench: Bench, spec: EngineSpec, layout: BatchLayout, keep_caches: bool) -> list[BatchAnswer]:
    if layout.most_sequences:
        spec = spec.changed(**{spec.engine.batch_key: layout.most_sequences})
    engine = bench.engine(spec)
    captures = [(replace(engine.embed(texts, keep_caches), spec=spec), rows) for texts, rows in layout.requests]
    return [BatchAnswer(capture, row) for capture, rows in captures for row in rows]


def batch_size_answers(sweeps: Sequence[BatchSweep]) -> list[Sentence]:
    """For each engine, the answer to the usual question."""
    by_size = [sweep for sweep in sweeps if sweep.factor == "batch size"]
    return [
        say("Does the error of {} grow with batch size? {}", name, _growth_in_words(own, sweeps))
        for own, name in zip(by_size, short_names([sweep.spec for sweep in by_size]))
    ]


def _growth_in_words(by_size: BatchSweep, sweeps: Sequence[BatchSweep]) -> Sentence:
    curve = by_size.curve
    moves = say("a {} moves by {} {}", Public(curve.metric.noun), size(curve.largest_move), Public(curve.metric.unit))
    if by_size.shape == "growing":
        return say("Yes. From 1 to {} texts, {}.", curve.levels[-1], moves)
    growing = [sweep.factor for sweep in sweeps if sweep.subject == by_size.subject and sweep.shape == "growing"]
    if indirect := [IN_WORDS[factor] for factor in growing if factor in ("slot", "tokens in front", "padding")]:
        return say("Not by itself, but it grows with {}, which is larger in larger batches.", listing(indirect))
    if by_size.verdict in HEALTHY:
        return say("No. From 1 to {} texts it stays within rounding error.", curve.levels[-1])
    return say("Not steadily, but between batch sizes {}.", moves)
