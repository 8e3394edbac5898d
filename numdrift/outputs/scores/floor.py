"""The rounding error of scores. One input's is a single draw, so all inputs share the worst and the mean."""

from __future__ import annotations

import numpy as np

from numdrift.engines.reference import SAMPLE, Reference
from numdrift.inputs.texts import read_with_origin
from numdrift.measure.metrics import ScoreMetric, score_metric
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Input, are_pairs, as_inputs
from numdrift.protocol.routing import TIE_WEIGHT, TIES
from numdrift.records.files import bundled

FEWEST_DRAWS, SHORT = 24, 200
PLAUSIBLE = 2.0  # in a logit; above that the reference itself has broken down in that dtype


def bundled_inputs(pairs: bool) -> list[Input]:
    return as_inputs(read_with_origin(bundled("data") / ("pairs.jsonl" if pairs else "texts.jsonl"))[0])


def metric_of(reference: Reference, *captures: Capture) -> ScoreMetric:
    stored = [(capture.vectors, capture.settings.get("dtype")) for capture in captures]
    return score_metric(reference.recipe.score_activations, stored)


def score_floor(reference: Reference, texts: list[Input], precision: str, device: str | None) -> tuple[float, float]:
    """The worst and the mean error of the reference in that precision. Too few inputs are joined by bundled ones."""
    sample = [texts[row] for row in reference.sample(texts)]
    if missing := max(0, FEWEST_DRAWS - len(set(sample))):
        sample += [text for text in bundled_inputs(are_pairs(texts)) if text.characters < SHORT and text not in sample][
            :missing
        ]
    exact, metric = reference.truth(sample), ScoreMetric("".join(reference.recipe.score_activations[-1:]))
    errors = metric.distance(reference.vectors(sample, precision, device), exact)
    if reference.facts["has_experts"]:
        errors = np.fmax(
            errors, TIE_WEIGHT * metric.distance(reference.vectors(sample, precision + TIES, device), exact)
        )
    if not 0 < errors.max() < PLAUSIBLE:
        return np.nan, np.nan
    factor = np.sqrt(2) if precision == "float32" and len(texts) > SAMPLE else 1  # the others' truth is float32
    return factor * float(errors.max()), factor * float(errors.mean())
