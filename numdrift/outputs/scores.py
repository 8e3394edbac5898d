"""A reranker's or classifier's scores. Errors are in logits, behind the activation that the engine seems to use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from numdrift.engines.reference import SAMPLE, Reference
from numdrift.inputs.texts import read_with_origin
from numdrift.measure.scores import ScoreMetric, score_limits, score_metric, score_ratio
from numdrift.measure.verdict import Limits, median
from numdrift.method.calibration import Calibration
from numdrift.method.edits import Edit, Hypothesis
from numdrift.method.fit import Component, Entries, Fit, Floor, Gradients
from numdrift.outputs.pooled import Pooled, replay_factor
from numdrift.protocol.architecture import TIE_WEIGHT, TIES
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Input, are_pairs, as_inputs
from numdrift.records.files import bundled
from numdrift.records.sentences import Sentence, say

SCREENED = 6
FLOOR_DRAWS = 24
FEWEST_DRAWS = 12
SHORT = 200  # characters
SMALLEST_FLOOR = 1e-7
LARGEST_FLOOR = 2.0  # in a logit; above that the reference itself has broken down in that dtype
FURTHEST = 40.0


class Scores(Pooled):
    kind = "scores"
    noun = entry_noun = "input"
    values_noun = say("scores")
    ends = (Component.TOKENIZER, Component.SCORING_HEAD)
    calibration = Calibration(
        independent_values=1,
        least_ratio=0.5,
        furthest=FURTHEST,
        gain=1.5,
        gain_of_a_guess=2.5,
        as_well=1.5,
        most_moves=4,
        wrong_above=0,  # the floor is that of the worst input, so most wrong scores lie under the limit
        clearly_wrong_above=1,
        shown_by_ids=("special-tokens", "text-normalization", "prompt", "truncation", "pair-order"),
        rival_margin=1.25,
        fewest_improved=6,
        least_removed=0.8,
        suspects_guesses=False,
    )

    def __init__(self, reference: Reference, capture: Capture, precisions: tuple[str, ...]) -> None:
        super().__init__(reference, capture, precisions)
        self._metrics: dict[tuple[str, ...], ScoreMetric] = {}

    def limits(self, precision: str) -> Limits:
        return score_limits(precision)

    def largest_error(self, amount: Sentence) -> Sentence:
        return say("largest error {} in a logit", amount)

    def metric(self, under: Hypothesis = ()) -> ScoreMetric:
        activations = self.recipe_under(under).score_activations
        if activations not in self._metrics:
            self._metrics[activations] = score_metric(activations, [(self.values, self.capture.settings.get("dtype"))])
        return self._metrics[activations]

    def coordinates(self, values: np.ndarray, under: Hypothesis = ()) -> np.ndarray:
        return np.clip(self.metric(under).logits(values), -FURTHEST, FURTHEST)

    def errors(self, expected: np.ndarray, entries: Entries, under: Hypothesis = ()) -> np.ndarray:
        """NaN for a broken score, and for all if the numbers of labels differ."""
        if expected.shape[1] != self.values.shape[1]:
            return np.full(len(entries), np.nan)
        errors = self.metric(under).distance(self.values[entries], expected)
        return np.where(self.judged[entries], np.nan_to_num(errors, nan=np.inf, posinf=np.inf), np.nan)

    def blur(self, under: Hypothesis = ()) -> np.ndarray:
        return self.metric(under).blur(self.values)

    def gradients(self, fit: Fit, entries: Entries, errors: np.ndarray, changes: Sequence[Edit]) -> Gradients:
        *earlier, last = self.recipe.score_activations or ("",)
        as_logits = (*earlier, *{"softmax": ["log_softmax"], "sigmoid": [], "": []}.get(last, [last]))
        return self._vector_gradients(replace(self.recipe, score_activations=as_logits), entries, errors, changes)

    def ratio(self, fit: Fit, entries: Entries) -> float:
        return score_ratio(fit.errors[entries], fit.floor.each[entries], float(fit.floor.usual[0]))

    def floor(self, hypothesis: Hypothesis, precision: str, errors: np.ndarray) -> Floor:
        """One input's rounding error is a single draw, so all inputs share the worst and the mean."""
        if not hypothesis:
            worst, mean = score_floor(self.reference, self.texts, precision, self.device)
        else:
            by_length = np.argsort(self.lengths, kind="stable")
            rows = by_length[np.unique(np.linspace(0, len(by_length) - 1, FLOOR_DRAWS).astype(int))]
            exact = self.rounded_and_exact(hypothesis, rows, precision)[1]
            metric = ScoreMetric(self.metric(hypothesis).activation)
            draws = _draws(self.reference, metric, lambda each: self.replay(hypothesis, rows, each), exact, precision)
            draws = np.nan_to_num(draws) * replay_factor(precision) * (1 if len(rows) >= FEWEST_DRAWS else 2)
            worst, mean = max(draws.max(), SMALLEST_FLOOR), max(draws.mean(), SMALLEST_FLOOR)
        return Floor(np.full(len(errors), worst), np.full(len(errors), mean))

    def choose(self, fit: Fit, held_out: np.ndarray) -> Entries:
        """The shortest of the wrong inputs. At least half of them are left."""
        errors = np.nan_to_num(fit.errors, nan=-1)
        wrong = np.flatnonzero(fit.ratios > fit.limits.defect)
        are_others_right = len(wrong) and median(errors) <= fit.limits.rounding * fit.floor.usual[0]
        if len(wrong) < 2 * SCREENED and not are_others_right:
            wrong = np.argsort(-errors, kind="stable")[: min(3 * SCREENED, int(self.judged.sum()))]
        distinct = self.distinct(wrong)
        chosen = sorted(distinct, key=lambda row: (held_out[row], max(self.lengths[row], 12)))
        return np.array(chosen[: min(SCREENED, max(1, len(distinct) // 2))])


def bundled_inputs(pairs: bool) -> list[Input]:
    return as_inputs(read_with_origin(bundled("data") / ("pairs.jsonl" if pairs else "texts.jsonl"))[0])


def score_floor(reference: Reference, texts: list[Input], precision: str, device: str | None) -> tuple[float, float]:
    """The worst and the mean error of the reference in that precision. Too few inputs are joined by bundled ones."""
    sample = [texts[row] for row in reference.sample(texts)]
    if missing := max(0, FLOOR_DRAWS - len(set(sample))):
        short = [text for text in bundled_inputs(are_pairs(texts)) if text.characters < SHORT and text not in sample]
        sample += short[:missing]
    metric, exact = ScoreMetric("".join(reference.recipe.score_activations[-1:])), reference.truth(sample, precision)
    draws = _draws(reference, metric, lambda each: reference.vectors(sample, each, device), exact, precision)
    if not 0 < draws.max() < LARGEST_FLOOR:
        return np.nan, np.nan
    factor = replay_factor(precision) if len(texts) > SAMPLE else 1  # outside the sample the truth is in float32
    return factor * float(draws.max()), factor * float(draws.mean())


def _draws(
    reference: Reference,
    metric: ScoreMetric,
    run: Callable[[str], np.ndarray | None],
    exact: np.ndarray | None,
    precision: str,
) -> np.ndarray:
    """Each input's rounding error, with what near ties between experts may cost it."""

    def error_in(arithmetic: str) -> np.ndarray:
        values = run(arithmetic)
        assert values is not None and exact is not None
        return metric.distance(values, exact)

    if reference.facts["has_experts"]:
        return np.fmax(error_in(precision), TIE_WEIGHT * error_in(precision + TIES))
    return error_in(precision)
