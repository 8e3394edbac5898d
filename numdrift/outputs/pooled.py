"""Outputs with one line of values for each input: embeddings and scores."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from numdrift.engines.reference import SAMPLE, Reference, as_request
from numdrift.method.deadline import check_time
from numdrift.method.edits import Edit, Hypothesis, differs_by_row
from numdrift.method.fit import Entries, Fit, Gradients, Output
from numdrift.outputs.model import ModelOutput
from numdrift.protocol.architecture import NEAR_EXACT
from numdrift.protocol.capture import Capture
from numdrift.protocol.channel import unpack_rows
from numdrift.protocol.inputs import Input
from numdrift.protocol.recipe import Recipe

Rows = Sequence[int] | np.ndarray


class Pooled(ModelOutput):
    """Its entries are its rows."""

    def __init__(self, reference: Reference, capture: Capture, precisions: tuple[str, ...]) -> None:
        self.reference, self.recipe, self.capture, self.texts = reference, reference.recipe, capture, capture.inputs
        super().__init__(capture.vectors, np.arange(len(self.texts)), len(self.texts), precisions)
        self.device = reference.device_for(capture.settings.get("device"))
        self._replays: dict[tuple[Recipe, Input, str], np.ndarray] = {}
        self._lengths: dict[Hypothesis, np.ndarray] = {}

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.reference.lengths(self.texts)

    @cached_property
    def characters(self) -> np.ndarray:
        return np.array([text.characters for text in self.texts])

    @property
    def steps(self) -> np.ndarray | None:
        return self.capture.per_text("step")

    @cached_property
    def originals(self) -> np.ndarray:
        first: dict[bytes, int] = {}
        token_ids = self.reference.token_ids(self.texts)
        return np.array([first.setdefault(ids.tobytes(), row) for row, ids in enumerate(token_ids)])

    def jobs(self, hypothesis: Hypothesis, rows: Iterable[int]) -> list[tuple[Recipe, Input]]:
        if differs_by_row(hypothesis):
            return [(self.recipe_under(hypothesis, row), self.texts[row]) for row in rows]
        shared = self.recipe_under(hypothesis)
        return [(shared, self.texts[row]) for row in rows]

    def token_ids(self, hypothesis: Hypothesis, rows: Iterable[int]) -> list[np.ndarray]:
        return unpack_rows(self.reference.call("tokenize", **as_request(self.jobs(hypothesis, rows))).arrays)

    def lengths_under(self, hypothesis: Hypothesis) -> np.ndarray:
        if not hypothesis:
            return self.lengths
        if hypothesis not in self._lengths:
            self._lengths[hypothesis] = np.array([len(ids) for ids in self.token_ids(hypothesis, self.rows)])
        return self._lengths[hypothesis]

    def rows_with_the_engines_ids(self, hypothesis: Hypothesis) -> np.ndarray | None:
        if (reported := self.capture.token_ids) is None:
            return None
        return np.array([np.array_equal(*pair) for pair in zip(self.token_ids(hypothesis, self.rows), reported)])

    @cached_property
    def replayed_in(self) -> str:
        return NEAR_EXACT if self.reference.exact_for(self.texts, self.precisions[0]) == NEAR_EXACT else "float32"

    @cached_property
    def relative_noise(self) -> float:  # type: ignore[override]
        """A replay's last bits depend on which others share its products."""
        unquantized = NEAR_EXACT if self.reference.quantizes_activations else self.replayed_in
        return float(np.fmax(Output.relative_noise, 2 * self.reference.sample_errors(self.texts, unquantized)[0]))

    def replay_all(
        self, hypotheses: Sequence[Hypothesis], entries: Entries, precision: str = ""
    ) -> list[np.ndarray | None]:
        precision = precision or self.replayed_in
        keys = [[(*job, precision) for job in self.jobs(hypothesis, entries.tolist())] for hypothesis in hypotheses]
        if missing := list(dict.fromkeys(key for group in keys for key in group if key not in self._replays)):
            if any(hypotheses):
                check_time()
            request = as_request([key[:2] for key in missing])
            reply = self.reference.call("embed", **request, precision=precision, device=self.device).arrays
            self._replays.update(zip(missing, np.split(reply["values"], np.cumsum(reply["widths"])[:-1])))
        return [_stacked([self._replays[key] for key in group]) for group in keys]

    def replay(self, hypothesis: Hypothesis, rows: Rows, precision: str = "") -> np.ndarray | None:
        return self.replay_all([hypothesis], np.asarray(rows, int), precision)[0]

    def expected(self, hypothesis: Hypothesis) -> np.ndarray:
        values = (
            self.replay(hypothesis, self.rows) if hypothesis else self.reference.truth(self.texts, self.precisions[0])
        )
        assert values is not None
        return values

    def roundings(self, fit: Fit, entries: Entries) -> list[np.ndarray | None]:
        if len(self.texts) <= SAMPLE:  # the floor was measured on all of them
            rounded = self.reference.vectors(self.texts, fit.precision, self.device)[entries]
        else:
            rounded = self.reference.vectors([self.texts[row] for row in entries], fit.precision, self.device)
        return [rounded, *self.with_rounded_weights(fit.precision, entries)]

    def _vector_gradients(self, recipe: Recipe, rows: Rows, errors: np.ndarray, changes: Sequence[Edit]) -> Gradients:
        texts = [self.texts[row] for row in rows]
        return self._gradients("vector_gradients", recipe, changes, texts=texts, errors=errors)

    def rounded_and_exact(self, hypothesis: Hypothesis, rows: Rows, precision: str) -> list[np.ndarray | None]:
        """The edited model's values in that precision, and in one that is exact beside it."""
        exact = "float64" if precision == "float32" else self.replayed_in
        return [self.replay(hypothesis, rows, each) for each in (precision, exact)]


def replay_factor(precision: str) -> float:
    """Replays run in float32, so against a float32 engine both sides carry that rounding."""
    return float(np.sqrt(2)) if precision == "float32" else 1.0


def _stacked(vectors: list[np.ndarray]) -> np.ndarray | None:
    width = max(map(len, vectors))
    return np.stack([each if len(each) == width else np.full(width, np.nan) for each in vectors]) if width else None
