"""One engine's vectors under investigation, and the replays (runs of the edited reference) made for them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from numdrift.causes.deadline import check_time
from numdrift.causes.edits import Edit, Hypothesis, edited
from numdrift.engines.reference import Reference, as_request
from numdrift.measure.errors import is_broken, relative_error, storage_error, unit
from numdrift.measure.floor import BEST_TEXTS, first_fitting, recipe_floor
from numdrift.measure.verdict import Limits, limits_of
from numdrift.protocol.capture import Capture
from numdrift.protocol.channel import unpack_rows
from numdrift.protocol.inputs import Input
from numdrift.protocol.recipe import Recipe
from numdrift.records.spec import DTYPES

FLOOR_SAMPLE, FLOOR_SAMPLE_TOKENS, WORST_IN_SAMPLE = 20, 900, 3
# No dtype's floor lies above these, so for a larger error it is not computed.
LARGEST_ROUNDING = {"float16": 0.03, "bfloat16": 0.2}
LEAST_ROUNDING = 0.15  # of a dtype's floor; an engine that computes in that dtype cannot do better
REPLAYED_AT_ONCE = 8  # hypotheses; the time limit is checked in between
QUANTIZER_TIES = 0.03  # of the quantization error; implementations round a few borderline weights differently


@dataclass
class Fit:
    """How well a hypothesis reproduces every text, in direction; the vectors' norms are checked last."""

    hypothesis: Hypothesis
    vectors: np.ndarray
    errors: np.ndarray  # NaN for rows that are not judged
    floor: np.ndarray
    precision: str  # whose floor that is: the stated dtype's, or a coarser one that the errors fit

    @property
    def ratios(self) -> np.ndarray:
        return self.errors / self.floor

    @property
    def limits(self) -> Limits:
        return limits_of(self.precision)

    @property
    def failing(self) -> np.ndarray:
        return np.flatnonzero(self.ratios > self.limits.rounding)


@dataclass
class Case:
    reference: Reference
    capture: Capture
    stated: str | None  # the precision that the engine should have; None if unknown
    checkpoint: tuple[str, ...] = ()  # the engine's, where it is not the reference's
    prompts: Sequence[str] = ()  # further prefixes to try
    quantized: bool = False  # as stated by the user
    engine_config: dict[str, Any] = field(default_factory=dict)  # as far as it is known
    used: list[int] = field(default_factory=list)  # rows used to choose an edit; the others are held out

    def __post_init__(self) -> None:
        self.texts, self.vectors = self.capture.inputs, self.capture.vectors.astype(np.float64)
        self.judged = ~is_broken(self.vectors)
        self.facts: dict[str, Any] = self.reference.facts
        self.device = self.reference.device_for(self.capture.settings.get("device"))
        self.lengths = self.reference.lengths(self.texts)
        self.rows = list(range(len(self.texts)))
        self._floor_rows = self.reference.sample(self.texts).tolist()
        self._replays: dict[tuple[Recipe, Input, str], np.ndarray] = {}
        self.ran: dict[Edit, bool] = {}  # each edit that was put in, and whether the model could run with it
        self.matching: Hypothesis = ()  # the last one that reproduced every text

    @property
    def precision(self) -> str:
        return self.stated or "float32"

    def reorder(self, order: np.ndarray) -> None:
        self.vectors, self.judged = self.vectors[order], self.judged[order]

    @cached_property
    def originals(self) -> np.ndarray:
        """For each row, the first one with the same token ids."""
        first: dict[bytes, int] = {}
        token_ids = self.reference.token_ids(self.texts)
        return np.array([first.setdefault(ids.tobytes(), row) for row, ids in enumerate(token_ids)])

    def distinct(self, rows: Iterable[int]) -> list[int]:
        """Without the copies of earlier ones among them, which prove nothing more."""
        given = np.fromiter(rows, int)
        return given[np.sort(np.unique(self.originals[given], return_index=True)[1])].tolist()

    @property
    def held_out(self) -> np.ndarray:
        return self.judged & ~np.isin(self.originals, self.originals[self.used])

    @cached_property
    def storage_error(self) -> np.ndarray:
        """The error that comes from how the vectors were saved, such as float16 or a few decimals."""
        return storage_error(self.vectors, self.capture.settings.get("stored_as", ""))

    def recipe(self, hypothesis: Hypothesis, row: int | None = None) -> Recipe:
        return edited(self.reference.recipe, hypothesis, row)

    def jobs(self, hypothesis: Hypothesis, rows: Sequence[int]) -> list[tuple[Recipe, Input]]:
        if any(item.by_row or item.only is not None for item in hypothesis):
            return [(self.recipe(hypothesis, row), self.texts[row]) for row in rows]
        shared = self.recipe(hypothesis)
        return [(shared, self.texts[row]) for row in rows]

    def token_ids(self, hypothesis: Hypothesis, rows: Sequence[int]) -> list[np.ndarray]:
        return unpack_rows(self.reference.call("tokenize", **as_request(self.jobs(hypothesis, rows))).arrays)

    def replay_all(
        self, hypotheses: Sequence[Hypothesis], rows: Sequence[int], precision: str = "float32"
    ) -> list[np.ndarray | None]:
        """Each hypothesis's vectors for `rows`; None where the model cannot run it."""
        replays = []
        for first in range(0, len(hypotheses), REPLAYED_AT_ONCE):
            some = hypotheses[first : first + REPLAYED_AT_ONCE]
            keys = [[(*job, precision) for job in self.jobs(hypothesis, rows)] for hypothesis in some]
            if missing := list(dict.fromkeys(key for group in keys for key in group if key not in self._replays)):
                check_time()
                request = as_request([key[:2] for key in missing])
                reply = self.reference.call("embed", **request, precision=precision, device=self.device).arrays
                self._replays.update(zip(missing, np.split(reply["values"], np.cumsum(reply["widths"])[:-1])))
            for hypothesis, group in zip(some, keys):
                replays.append(_stacked([self._replays[key] for key in group]))
                if hypothesis:
                    self.ran[hypothesis[-1]] = self.ran.get(hypothesis[-1], False) or replays[-1] is not None
        return replays

    def replay(self, hypothesis: Hypothesis, rows: Sequence[int], precision: str = "float32") -> np.ndarray | None:
        # The verdict has computed these already.
        if not hypothesis and precision == "float32":
            return self.reference.vectors(self.texts, precision, self.device)[list(rows)]
        if not hypothesis and list(rows) == self._floor_rows:
            return self.reference.vectors([self.texts[row] for row in rows], precision, self.device)
        return self.replay_all([hypothesis], rows, precision)[0]

    def directions(self, vectors: np.ndarray) -> np.ndarray:
        """Unit vectors over the engine's coordinates, so that width and norm do not hide other faults."""
        return unit(vectors[:, : self.vectors.shape[1]])

    def misfit(self, vectors: np.ndarray | None, rows: Sequence[int]) -> np.ndarray:
        if vectors is None or vectors.shape[1] < self.vectors.shape[1]:
            return np.where(self.judged[list(rows)], np.inf, np.nan)
        errors = relative_error(unit(self.vectors[list(rows)]), self.directions(vectors))
        return np.where(self.judged[list(rows)], np.nan_to_num(errors, nan=np.inf), np.nan)

    def assess(self, hypothesis: Hypothesis) -> Fit:
        vectors = self.replay(hypothesis, self.rows)
        assert vectors is not None, "only hypotheses that ran on the screening texts are assessed"
        errors = self.misfit(vectors, self.rows)
        coarser = DTYPES[DTYPES.index(self.precision) + 1 :] if self.precision in DTYPES else DTYPES[2:]
        plausible = [name for name in coarser if _of_best_texts(errors) < LARGEST_ROUNDING[name]]

        def against(precision: str) -> Fit:
            return Fit(hypothesis, vectors, errors, self.floor(hypothesis, precision, errors), precision)

        stated = against(self.precision)
        candidates = itertools.chain([stated], map(against, plausible))
        found = first_fitting(candidates, lambda fit: _of_best_texts(fit.ratios) <= fit.limits.rounding)
        if found is None or _of_best_texts(found.ratios) < LEAST_ROUNDING:
            return stated
        return found

    def sample(self, errors: np.ndarray) -> list[int]:
        """Rows spread over the lengths within a budget of tokens, and those that fit worst."""
        order = self.distinct(row for row in np.argsort(self.lengths, kind="stable").tolist() if self.judged[row])
        spread = np.array(order)[np.unique(np.linspace(0, len(order) - 1, FLOOR_SAMPLE).astype(int))]
        affordable = spread[: max(4, int((np.cumsum(self.lengths[spread]) <= FLOOR_SAMPLE_TOKENS).sum()))]
        worst = np.argsort(-np.nan_to_num(errors, nan=-1))[:WORST_IN_SAMPLE]
        return sorted({*affordable.tolist(), *(row for row in worst.tolist() if self.judged[row])})

    def floor(self, hypothesis: Hypothesis, precision: str, errors: np.ndarray) -> np.ndarray:
        """The edited recipe's own floor: first-token pooling, say, rounds more than the mean does."""
        rows = self._floor_rows if not hypothesis and precision == self.precision else self.sample(errors)
        rounded = self.replay(hypothesis, rows, precision)
        exact = self.replay(hypothesis, rows, "float64" if precision == "float32" else "float32")
        measured = np.full(len(rows), -1.0)
        if rounded is not None and exact is not None:
            measured = np.nan_to_num(relative_error(self.directions(rounded), self.directions(exact)), nan=-1)
        floor = recipe_floor(rows, measured, self.lengths, precision)
        if not hypothesis:
            floor = np.maximum(floor, self.reference.tie_floor(self.texts, precision, self.device))
        unquantized = tuple(item for item in hypothesis if item.cause != "quantization")
        if unquantized != hypothesis and (plain := self.replay(unquantized, rows)) is not None and exact is not None:
            floor = np.hypot(
                floor, QUANTIZER_TIES * np.nanmax(relative_error(self.directions(plain), self.directions(exact)))
            )
        # Replays run in float32, so against a float32 engine both sides carry that rounding.
        return np.hypot(floor * (np.sqrt(2) if precision == "float32" else 1), self.storage_error)


def _of_best_texts(values: np.ndarray) -> float:
    finite = values[np.isfinite(values)]
    return float(np.quantile(finite, BEST_TEXTS)) if len(finite) else np.inf


def _stacked(vectors: list[np.ndarray]) -> np.ndarray | None:
    width = max(map(len, vectors))
    return np.stack([v if len(v) == width else np.full(width, np.nan) for v in vectors]) if width else None
