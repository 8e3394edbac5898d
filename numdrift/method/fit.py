"""An engine's output, and how well the reference reproduces it under a hypothesis. A comparison is `fit(output)`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property, partial
from typing import ClassVar, NamedTuple

import numpy as np

from numdrift.measure.floor import finest_fitting, median_fits
from numdrift.measure.verdict import Limits, largest
from numdrift.method.calibration import Calibration
from numdrift.method.edits import Edit, Hypothesis
from numdrift.records.results import Evidence
from numdrift.records.sentences import Sentence, say
from numdrift.records.wording import size

Entries = np.ndarray  # indices into an output's values


class Component(Enum):
    """What a family of causes may need of a model, or of the way in which it is run."""

    TOKENIZER = auto()  # the engine was given text
    POOLER = auto()
    SCORING_HEAD = auto()
    LANGUAGE_HEAD = auto()
    CAUSAL_ATTENTION = auto()
    ROTARY = auto()
    EXPERTS = auto()
    RECURRENCE = auto()
    ADAPTER = auto()


class Output(ABC):
    """An engine's values, grouped by input, which the reference can replay under any hypothesis.

    A row is one input. An entry is one vector, one input's scores, or one token's logprob. Rows, not entries, are
    held out. Where a method takes a hypothesis `under`, it says how values are read, such as behind a sigmoid.
    """

    kind: ClassVar[str]
    calibration: ClassVar[Calibration]
    noun: str  # what a row is called
    entry_noun: str
    values_noun = say("outputs")
    components: frozenset[Component]
    relative_noise = 3e-6  # of a replay

    def __init__(self, values: np.ndarray, row_of: np.ndarray, row_count: int, precisions: tuple[str, ...]) -> None:
        """`values` has a line for each entry. `precisions` are those that the engine may have, the finest first."""
        self.values, self.row_of, self.precisions = values, row_of, precisions
        self.rows, self.entries = list(range(row_count)), np.arange(len(values))
        self.numbers = self.rows  # by row, the number that the user knows it by
        self.judged = np.asarray(np.isfinite(values).all(1))  # by entry
        self.fits: dict[Hypothesis, Fit] = {}

    @abstractmethod
    def limits(self, precision: str) -> Limits: ...

    @abstractmethod
    def replay_all(self, hypotheses: Sequence[Hypothesis], entries: Entries) -> list[np.ndarray | None]:
        """The reference's values in float32 under each hypothesis; None where the model cannot run that way."""

    @abstractmethod
    def expected(self, hypothesis: Hypothesis) -> np.ndarray:
        """For all entries, as exactly as a verdict needs. The hypothesis is known to run."""

    @abstractmethod
    def floor(self, hypothesis: Hypothesis, precision: str, errors: np.ndarray) -> Floor:
        """The rounding error of the edited model itself, since a bug changes which values are sensitive."""

    @abstractmethod
    def choose(self, fit: Fit, held_out: np.ndarray) -> Entries:
        """A few wrong entries to try edits on, which leave enough of the `held_out` ones to prove an edit."""

    def glimpse(self, fit: Fit, entries: Entries) -> Entries | None:
        """A few clearly wrong ones among these entries that cost far less to replay than all, if there are any."""
        return None

    def coordinates(self, values: np.ndarray, under: Hypothesis = ()) -> np.ndarray | None:
        """The values where effects add up: a unit vector, a logit, a logprob. None if they have the wrong shape."""
        return values

    def errors(self, expected: np.ndarray, entries: Entries, under: Hypothesis = ()) -> np.ndarray:
        return np.abs(self.values[entries] - expected).mean(1)

    def blur(self, under: Hypothesis = ()) -> np.ndarray:
        """By entry, the error that the way of storing the values would hide."""
        return np.zeros(len(self.values))

    def noise(self, entries: Entries, under: Hypothesis = ()) -> float:
        """How far two replays may differ in a coordinate through float32 rounding alone."""
        coordinates = self.coordinates(self.values[entries], under)
        assert coordinates is not None
        return self.relative_noise * float(np.abs(coordinates).mean())

    def ratio(self, fit: Fit, entries: Entries) -> float:
        """The noise ratio of these entries together."""
        return largest(fit.errors[entries] / fit.floor.each[entries])

    def row_ratios(self, fit: Fit, entries: Entries) -> np.ndarray:
        """The noise ratio of each row, on these of its entries. NaN for a row that has none."""
        ratios = np.full(len(self.rows), np.nan)
        np.fmax.at(ratios, self.row_of[entries], fit.errors[entries] / fit.floor.each[entries])
        return ratios

    def precisions_to_try(self, errors: np.ndarray) -> Iterable[str]:
        """The last one stands if none fits."""
        return self.precisions

    def has_precision(self, fit: Fit) -> bool:
        """Whether rounding in the fit's precision explains the typical error."""
        return median_fits(fit.errors, float(np.nanmean(fit.floor.usual)), fit.limits)

    def floor_without(self, fit: Fit, rest: Hypothesis) -> Floor:
        """For a proof, which sets the fit beside the `rest` of its edits. Measuring that floor too may be costly."""
        return fit.floor

    def screening_floor(self, fit: Fit) -> np.ndarray:
        return fit.floor.each

    def is_close_for_rounding(self, found: Fit) -> bool:
        """Whether an edit that rounds leaves only its borderline values, if the floor does not hold those."""
        return False

    def leaves_a_pattern(self, fit: Fit, entries: Entries) -> bool:
        """Whether what a match leaves is unlike rounding."""
        return False

    def errors_in_words(self, fit: Fit, lacking: Fit, entries: Entries) -> Sentence:
        """With an edit, and without it."""
        before, after = largest(lacking.errors[entries]), self.largest_error(size(largest(fit.errors[entries])))
        return say("{}, down from {}", after, size(before)) if np.isfinite(before) else after

    def largest_error(self, amount: Sentence) -> Sentence:
        return say("largest error {}", amount)

    def rows_with_the_engines_ids(self, hypothesis: Hypothesis) -> np.ndarray | None:
        """By row, whether the edited tokenizer gives the ids that the engine reported. None if it reported none."""
        return None

    def usual_errors(self, fit: Fit) -> np.ndarray:
        """By entry, the size that its rounding error is expected to have."""
        return fit.floor.usual

    def roundings(self, fit: Fit, entries: Entries) -> list[np.ndarray | None]:
        """The reference's values with each kind of rounding that the engine may share."""
        raise NotImplementedError

    def coarser_rounding(self, fit: Fit, entries: Entries) -> CoarserRounding | None:
        return None

    def gradients(self, fit: Fit, entries: Entries, errors: np.ndarray, changes: Sequence[Edit]) -> Gradients:
        """From one backward pass, with `errors` as the gradient of these entries' coordinates."""
        raise NotImplementedError

    @cached_property
    def groups(self) -> np.ndarray:
        """By row, a number that it shares with those whose rounding error is related to its own."""
        return np.arange(len(self.rows))

    @cached_property
    def originals(self) -> np.ndarray:
        """By entry, a number that it shares with its copies: those that follow from the same tokens."""
        return self.row_of

    def distinct(self, entries: Iterable[int]) -> Entries:
        """Without the copies of entries of an earlier row, which prove nothing more."""
        given = np.fromiter(entries, int)
        _, first, group = np.unique(self.originals[given], return_index=True, return_inverse=True)
        return given[self.row_of[given] == self.row_of[given[first]][group]]

    def entries_of(self, rows: Iterable[int]) -> Entries:
        return np.flatnonzero(np.isin(self.row_of, list(rows)))

    def rows_of(self, entries: Entries) -> list[int]:
        return list(dict.fromkeys(self.row_of[entries].tolist()))


class CoarserRounding(NamedTuple):
    """The reference's values from a kernel that rounds more than the usual one, as the engine's errors suggest."""

    values: np.ndarray
    is_known: bool  # that the engine has it; otherwise its errors only have that size


class Gradients(NamedTuple):
    """For each row, the product of its errors with the effect of a factor on each module, and then of each change.

    A change's products are NaN if only a replay can tell its effect.
    """

    modules: list[str]
    linear: list[str]  # those that are linear layers
    products: np.ndarray


@dataclass(frozen=True)
class Floor:
    """By entry, the error that rounding alone gives."""

    each: np.ndarray  # what an entry's error is measured against
    usual: np.ndarray  # what it typically has; smaller where `each` is that of the worst entry
    without_ties: np.ndarray | None = None  # as `each`, but for near ties between experts
    signed: np.ndarray | None = None  # the reference's own error in that precision, where all entries were run in it

    @classmethod
    def of(cls, errors: np.ndarray) -> Floor:
        return cls(errors, errors)


@dataclass(frozen=True)
class Noise:
    """A rounding fault. No edit reproduces its values, so a detector matches its size and pattern."""

    cause: str
    action: Sentence  # completes "The engine ..."
    proof: Sentence
    evidence: Evidence | None  # None: only the size fits, which is no reason to name it


@dataclass(frozen=True, eq=False)
class Fit:
    output: Output
    hypothesis: Hypothesis
    expected: np.ndarray
    errors: np.ndarray  # by entry; NaN where it is not judged
    floor: Floor
    precision: str  # whose floor that is
    noise: Noise | None = None  # what has raised the floor

    @property
    def limits(self) -> Limits:
        return self.output.limits(self.precision)

    @cached_property
    def ratio(self) -> float:
        return self.output.ratio(self, self.output.entries)

    @cached_property
    def ratios(self) -> np.ndarray:
        """By row."""
        return self.output.row_ratios(self, self.output.entries)

    @property
    def failing(self) -> np.ndarray:
        return np.flatnonzero(self.ratios > self.limits.rounding)

    @property
    def has_sound_floor(self) -> bool:
        """Whether the engine may have this precision, or a proven rounding fault has raised the floor."""
        return self.noise.evidence == "confirmed" if self.noise else self.precision in self.output.precisions

    @property
    def is_solved(self) -> bool:
        return self.has_sound_floor and (self.ratio <= self.limits.rounding or self.output.is_close_for_rounding(self))

    def with_floor(self, floor: np.ndarray, precision: str) -> Fit:
        return replace(self, floor=Floor.of(floor), precision=precision)


def fit(output: Output, hypothesis: Hypothesis = ()) -> Fit:
    """Against the floor of the finest precision that explains the typical error."""
    if hypothesis not in output.fits:
        errors = output.errors(output.expected(hypothesis), output.entries, hypothesis)
        in_precision = partial(fit_in, output=output, hypothesis=hypothesis)
        output.fits[hypothesis] = finest_fitting(output.precisions_to_try(errors), in_precision, output.has_precision)
    return output.fits[hypothesis]


def fit_in(precision: str, output: Output, hypothesis: Hypothesis = ()) -> Fit:
    expected = output.expected(hypothesis)
    errors = output.errors(expected, output.entries, hypothesis)
    return Fit(output, hypothesis, expected, errors, output.floor(hypothesis, precision, errors), precision)
