"""One engine's scores under investigation. Errors are in logits, behind the activation that the engine seems to use."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from numdrift.causes.case import Case, Fit
from numdrift.causes.edits import Edit, Hypothesis, with_edit
from numdrift.causes.screen import Screen
from numdrift.measure.metrics import ScoreMetric, score_metric
from numdrift.measure.scores import score_limits, score_ratio
from numdrift.measure.verdict import Limits
from numdrift.records.spec import DTYPES

FLOOR_ROWS, FEWEST_FOR_A_FLOOR = 24, 12
SMALLEST_FLOOR, FURTHEST = 1e-7, 40.0  # in a logit
SHORTLIST = 12


@dataclass
class ScoreFit(Fit):
    mean_floor: float = np.nan

    @property
    def limits(self) -> Limits:
        return score_limits(self.precision)

    @property
    def ratio(self) -> float:
        return score_ratio(self.errors, self.floor, self.mean_floor)

    @property
    def is_solved(self) -> bool:
        return self.ratio <= self.limits.rounding


class ScoreCase(Case):
    metric: ScoreMetric

    def __post_init__(self) -> None:
        super().__post_init__()
        self.judged = np.asarray(np.isfinite(self.vectors).all(1))
        self.read_as(self.reference.recipe.score_activations)

    def read_as(self, activations: tuple[str, ...]) -> None:
        self.metric = score_metric(activations, [(self.vectors, self.capture.settings.get("dtype"))])

    def directions(self, vectors: np.ndarray) -> np.ndarray:
        """For scores, their logits."""
        return np.clip(self.metric.logits(vectors), -FURTHEST, FURTHEST)

    def misfit(self, vectors: np.ndarray | None, rows: Sequence[int]) -> np.ndarray:
        errors = np.inf if vectors is None else self.metric.distance(self.vectors[list(rows)], vectors)
        return np.where(self.judged[list(rows)], np.nan_to_num(errors, nan=np.inf, posinf=np.inf), np.nan)

    def assess(self, hypothesis: Hypothesis) -> ScoreFit:
        """Against the floor of the stated dtype, or else of the most precise one that fits."""
        vectors = self.replay(hypothesis, self.rows)
        assert vectors is not None, "only hypotheses that ran on the screening inputs are assessed"
        errors = self.misfit(vectors, self.rows)
        for precision in [self.stated] if self.stated else DTYPES:
            worst, mean = self._rounding(hypothesis, precision)
            fit = ScoreFit(hypothesis, vectors, errors, np.full(len(errors), worst), precision, mean)
            if np.nanmedian(errors) <= fit.limits.rounding * mean:
                break
        return fit

    def _rounding(self, hypothesis: Hypothesis, precision: str) -> tuple[float, float]:
        """The edited model's own worst and mean error: a bug changes which logits are sensitive."""
        rows = np.argsort(self.lengths, kind="stable")[
            np.unique(np.linspace(0, len(self.rows) - 1, FLOOR_ROWS).astype(int))
        ]
        rounded = self.replay(hypothesis, rows.tolist(), precision)
        exact = self.replay(hypothesis, rows.tolist(), "float64" if precision == "float32" else "float32")
        assert rounded is not None and exact is not None
        errors = np.nan_to_num(ScoreMetric(self.metric.activation).distance(rounded, exact))
        # Replays run in float32, so against a float32 engine both sides carry that rounding.
        factor = (np.sqrt(2) if precision == "float32" else 1) * (1 if len(rows) >= FEWEST_FOR_A_FLOOR else 2)
        return factor * max(errors.max(), SMALLEST_FLOOR), factor * max(errors.mean(), SMALLEST_FLOOR)


class ScoreScreen(Screen):
    """Wherever a family of causes asks for one text, it gets all the screening inputs."""

    probed = None

    def scores_on(self, hypotheses: Sequence[Hypothesis], rows: Sequence[int]) -> np.ndarray:
        def score(vectors: np.ndarray | None) -> float:
            ratios = np.minimum(self.case.misfit(vectors, rows), FURTHEST) / self.floor[list(rows)]
            return np.inf if vectors is None else float(np.log(np.maximum(ratios, 0.5)).mean())

        return np.array([score(vectors) for vectors in self.case.replay_all(hypotheses, rows)])

    def scores(self, hypotheses: Sequence[Hypothesis], rows: Sequence[int] = ()) -> np.ndarray:
        return self.scores_on(hypotheses, self.rows)

    def best(self, edits: Iterable[Edit], keep: int = 1, rows: Sequence[int] | None = None) -> list[Edit]:
        """Of very many, two inputs first draw up a shortlist."""
        candidates = list(dict.fromkeys(edits))
        if len(candidates) > 2 * SHORTLIST:
            rough = self.scores_on([with_edit(self.hypothesis, item) for item in candidates], self.rows[:2])
            candidates = [candidates[index] for index in sorted(np.argsort(rough, kind="stable")[:SHORTLIST])]
        return super().best(candidates, keep)
