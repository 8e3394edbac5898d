"""Vectors that point the right way, but have another width or length."""

from __future__ import annotations

import functools
import itertools

import numpy as np

from numdrift.causes.catalogue import cause
from numdrift.causes.families.pooler import pooled_by
from numdrift.measure.errors import norms
from numdrift.measure.verdict import median
from numdrift.method.case import Case
from numdrift.method.edits import Hypothesis, edit, with_edit
from numdrift.method.fit import Fit
from numdrift.outputs.embeddings import Directions
from numdrift.records.results import Cause, Evidence
from numdrift.records.sentences import say

CHOOSING_ROWS = 3
SAME_DIRECTION = ("mean", "mean_sqrt_len_tokens", "sum")
UNRELATED = 0.5  # an error of direction


def is_mostly_right(fit: Fit) -> bool:
    return fit.is_solved or (fit.has_sound_floor and 2 * len(fit.failing) < fit.output.judged.sum())


def width_and_length(case: Case[Directions], fit: Fit) -> tuple[list[Cause], np.ndarray]:
    """The causes of the vectors' width and length, and each text's error in length over the floor."""
    output = case.output
    edits, ratios = _fitting_edits(case, fit)
    are_right = not (ratios > fit.limits.rounding).any()
    can_be_checked = case.held_out.any() or not fit.hypothesis
    evidence: Evidence = "confirmed" if are_right and is_mostly_right(fit) and can_be_checked else "suspected"
    if are_right:
        outcome = say("every vector has the engine's width and norm")
    else:
        outcome = say("the norms of some vectors still differ")
    proof = say("With this change made to the Hugging Face model, {}.", outcome)
    causes = [cause(item.cause, evidence, say("The engine {}. {}", item.action, proof)) for item in edits]
    if fit.is_solved and not are_right:
        detail = say(
            "The directions match, but the engine's vectors are typically {:.4g} times as long as Hugging Face's."
            " No known normalization gives that.",
            median(norms(output.values) / norms(fit.expected[:, : output.values.shape[1]])),
        )
        causes.append(cause("normalization", "suspected", detail))
    return causes, ratios


def _fitting_edits(case: Case[Directions], fit: Fit) -> tuple[Hypothesis, np.ndarray]:
    output = case.output
    width, wanted = fit.expected.shape[1], output.values.shape[1]
    is_unrelated = width > wanted and not median(fit.errors) < UNRELATED  # narrower, but not the leading coordinates
    if width < wanted or is_unrelated:
        return (), np.zeros(len(output.rows))
    # Where directions are still wrong, the lengths need not match more closely than they do.
    floor = np.fmax(fit.floor.each, fit.errors / fit.limits.rounding)

    def ratios(extra: Hypothesis, rows: list[int]) -> np.ndarray:
        hypothesis = functools.reduce(with_edit, extra, fit.hypothesis)
        vectors = output.replay(hypothesis, rows) if extra else fit.expected[rows]
        assert vectors is not None
        off = np.abs(np.log(norms(output.values[rows]) / norms(vectors))) / floor[rows]
        return np.where(output.judged[rows], off, np.nan)

    options = _options(output, fit.hypothesis, width)
    fitting = (each for each in options if not (ratios(each, case.used[:CHOOSING_ROWS]) > fit.limits.rounding).any())
    extra = next(fitting, options[0])
    return extra, ratios(extra, output.rows)


def _options(output: Directions, hypothesis: Hypothesis, width: int) -> list[Hypothesis]:
    """Edits that change only the vectors' width and length, the simplest first."""
    recipe, wanted = output.recipe_under(hypothesis), output.values.shape[1]
    cuts: list[Hypothesis] = [()]
    if width > wanted:
        keeps = say("keeps the first {} of {} dimensions", wanted, width)
        endings = {True: say(", and normalizes them"), False: say(", and does not normalize them again")}
        cuts = []
        for before, ending in endings.items():
            action = keeps + ending if recipe.normalize else keeps
            cuts.append((edit("dimensions", action, dimensions=wanted, cut_before_normalizing=before),))
    if recipe.normalize:
        action = say("does not normalize its vectors to unit length, but Hugging Face does")
    else:
        action = say("normalizes its vectors to unit length, but Hugging Face does not")
    toggles: list[Hypothesis] = [(), (edit("normalization", action, normalize=not recipe.normalize),)]
    scales: list[Hypothesis] = [()]
    if len(recipe.pooling) == 1 and recipe.pooling[0] in SAME_DIRECTION:
        scales += [(pooled_by(mode, output.recipe.pooling),) for mode in SAME_DIRECTION if (mode,) != recipe.pooling]
    return sorted((cut + toggle + scale for scale, toggle, cut in itertools.product(scales, toggles, cuts)), key=len)
