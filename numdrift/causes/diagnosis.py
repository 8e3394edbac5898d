"""From an engine's vectors to its causes, each confirmed or suspected, with the evidence in words."""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from numdrift.causes import pooler, rows
from numdrift.causes.case import Case, Fit
from numdrift.causes.catalogue import CATALOGUE, cause
from numdrift.causes.deadline import OutOfTime, check_time, stopped_after
from numdrift.causes.edits import Edit, Hypothesis, with_edit
from numdrift.causes.order import order_cause
from numdrift.causes.proof import causes_of_edit
from numdrift.causes.search import Explanation, Search, has_sound_floor, is_solved
from numdrift.causes.trials import UNFINISHED
from numdrift.measure.errors import norms
from numdrift.measure.verdict import largest, limits_of, median
from numdrift.records.results import Cause

FINISHING_ROWS = 3

LONGEST_LABEL = 44


@dataclass
class Trial:
    """A hypothesis and the error it leaves, as a multiple of the floor."""

    cause: str
    action: str
    ratio: float
    label: str  # the action in at most LONGEST_LABEL characters, without any text of the user's


@dataclass
class Diagnosis:
    causes: list[Cause] = field(default_factory=list)
    solved: bool = False  # nothing is left above the floor
    precision: str = "float32"  # of the floor that the ratios refer to
    residual: Fit | None = None
    left: float = np.nan  # the worst noise ratio after all causes
    unedited: float = np.nan  # the typical ratio on the screening texts, as for the trials
    trials: list[Trial] = field(default_factory=list)
    by_size: str = ""  # a cause that is emulated in size only, and so has raised the floor
    lower_precision: bool | None = None  # whether a lower dtype's signature was found; None if it was not in question
    limit: float = 0  # the largest ratio that is a match, if not that of vectors
    removed: float = np.nan  # the share of the error that the causes' edits remove
    ran: dict[Edit, bool] = field(default_factory=dict)  # each edit that was put in, and whether the model could run it
    stopped: str = ""  # why the search ended early, and what to do

    @property
    def matching(self) -> float:
        return self.limit or limits_of(self.precision).rounding

    @property
    def model_parts(self) -> list[str]:
        """The model's own fields, values and modules that the causes name."""
        return sorted({name for item in (self.residual.hypothesis if self.residual else ()) for name in item.names})

    @property
    def where(self) -> str | None:
        return next((w for c in self.causes if c.evidence == "confirmed" and (w := CATALOGUE[c.id].where)), None)


def within_time(case: Case, search: Callable[[], Diagnosis]) -> Diagnosis:
    """The search's diagnosis. If its time runs out, nothing is confirmed and nothing is ruled out."""
    try:
        check_time()
        found = search()
    except OutOfTime:
        leads: list[Cause | None] = [
            cause(item.cause, "suspected", f"The engine {item.action}. {UNFINISHED}", item.remedy)
            for item in case.matching
        ]
        return Diagnosis(merged(leads), precision=case.precision, stopped=stopped_after(sum(case.ran.values())))
    return replace(found, ran=case.ran, removed=_share_removed(case, found.residual))


def _share_removed(case: Case, fit: Fit | None) -> float:
    if fit is None or not fit.hypothesis:
        return np.nan
    before = case.misfit(case.replay((), case.rows), case.rows)
    known = np.isfinite(before) & np.isfinite(fit.errors)
    return float(1 - fit.errors[known].sum() / before[known].sum()) if before[known].any() else np.nan


@np.errstate(all="ignore")  # broken rows and exact matches divide by zero, and both are expected
def diagnose(case: Case) -> Diagnosis:
    if not case.judged.any():
        return Diagnosis(merged([rows.overflow(case, ())]), precision=case.precision)
    explanation, fit, of_edits = _supported(case, Search(case))
    noise = explanation.noise
    last_edits, norm_ratios = _width_and_norm(case, fit)
    right_norms = not (norm_ratios > fit.limits.rounding).any()
    right_directions = is_solved(case, explanation)
    is_mostly_right = right_directions or (
        has_sound_floor(case, explanation) and 2 * len(fit.failing) < case.judged.sum()
    )
    solved = right_directions and right_norms

    found: list[Cause | None] = []
    if explanation.order is not None:
        found.append(order_cause(case, explanation.order, solved))
    found += of_edits
    is_proven = is_mostly_right and right_norms and bool(case.held_out.any() or not fit.hypothesis)
    found += [_width_or_norm_cause(item, right_norms, is_proven) for item in last_edits]
    if right_directions and not right_norms:
        found.append(_unknown_scale(case, fit))
    if noise and noise.evidence:
        evidence = noise.evidence if is_mostly_right else "suspected"
        found.append(cause(noise.cause, evidence, f"The engine {noise.action}. {noise.proof}"))
    found.append(rows.overflow(case, fit.hypothesis))
    if not solved and not (noise and noise.cause == "running-sum"):
        found.append(rows.signs_of_state(case, fit))
    if not (right_directions or any(found) or case.quantized):
        found.append(rows.other_checkpoint(case, fit))
    return Diagnosis(
        causes=merged(found),
        solved=solved,
        precision=case.precision,
        residual=fit,
        left=largest(np.fmax(fit.ratios, norm_ratios)),
        unedited=explanation.unedited,
        trials=_trials(explanation),
        by_size=noise.cause if noise and noise.evidence else "",
        lower_precision=noise.proven if noise and noise.cause == "precision" else None,
    )


def merged(found: list[Cause | None]) -> list[Cause]:
    """One cause for each id, with the details of all its edits, the confirmed ones first."""
    by_id: dict[str, list[Cause]] = {}
    for item in filter(None, found):
        by_id.setdefault(item.id, []).append(item)
    causes = []
    for group in by_id.values():
        confirmed = " ".join(item.detail for item in group if item.evidence == "confirmed")
        suspected = " ".join(item.detail for item in group if item.evidence == "suspected")
        detail = f"{confirmed} Only suspected: {suspected}" if confirmed and suspected else confirmed or suspected
        causes.append(replace(group[0], evidence="confirmed" if confirmed else "suspected", detail=detail))
    return causes


def _width_or_norm_cause(item: Edit, right_norms: bool, is_proven: bool) -> Cause:
    if right_norms:
        proof = "With this change made to the Hugging Face model, every vector has the engine's width and norm."
    else:
        proof = "With this change made to the Hugging Face model, the norms of some vectors still differ."
    return cause(item.cause, "confirmed" if is_proven else "suspected", f"The engine {item.action}. {proof}")


def _unknown_scale(case: Case, fit: Fit) -> Cause:
    scale = median(norms(case.vectors) / norms(fit.vectors[:, : case.vectors.shape[1]]))
    detail = (
        f"The directions match, but the engine's vectors are typically {scale:.4g} times as long as Hugging Face's."
        " No known normalization gives that."
    )
    return cause("normalization", "suspected", detail)


def _supported(case: Case, search: Search) -> tuple[Explanation, Fit, list[Cause]]:
    """The explanation without the edits that only lowered the error by chance, its fit, and its edits' causes."""
    explanation = search.run()
    while True:
        explanation = search.with_quantization(explanation)
        is_sound = has_sound_floor(case, explanation)
        is_named = explanation.noise and explanation.noise.evidence
        fit = explanation.final if is_sound or is_named else search.strict(explanation.fit)
        found = {item: causes_of_edit(case, fit, item, is_sound) for item in fit.hypothesis}
        if all(found.values()) or is_solved(case, explanation):
            return explanation, fit, [entry for entries in found.values() for entry in entries]
        explanation = search.reduced(explanation, tuple(item for item, entries in found.items() if entries))


def _width_and_norm(case: Case, fit: Fit) -> tuple[Hypothesis, np.ndarray]:
    """The edits that match the vectors' width and norm, and each text's error in norm over the floor."""
    if fit.vectors.shape[1] < case.vectors.shape[1]:
        return (), np.zeros(len(case.rows))
    # Where directions are still wrong, the norms need not match more closely than they do.
    floor = np.fmax(fit.floor, fit.errors / fit.limits.rounding)

    def combined(extra: Hypothesis) -> Hypothesis:
        hypothesis = fit.hypothesis
        for item in extra:
            hypothesis = with_edit(hypothesis, item)
        return hypothesis

    def ratios(extra: Hypothesis, chosen: list[int]) -> np.ndarray:
        vectors = case.replay(combined(extra), chosen)
        assert vectors is not None
        with np.errstate(all="ignore"):
            off = np.abs(np.log(norms(case.vectors[chosen]) / norms(vectors))) / floor[chosen]
        return np.where(case.judged[chosen], off, np.nan)

    options = pooler.width_and_norm_edits(case, fit.hypothesis, fit.vectors.shape[1])
    chosen = case.used[:FINISHING_ROWS]
    fitting = (extra for extra in options if not (ratios(extra, chosen) > fit.limits.rounding).any())
    extra = next(fitting, options[0])
    if extra and fit.vectors.shape[1] > case.vectors.shape[1] and not median(fit.errors) < 0.5:
        return (), np.zeros(len(case.rows))  # narrower, but not the leading coordinates
    return extra, ratios(extra, case.rows)


def _trials(explanation: Explanation) -> list[Trial]:
    best: dict[str, Trial] = {}
    for item, ratio in explanation.first_round.items():
        label = textwrap.shorten(item.label, LONGEST_LABEL, placeholder="…")
        best.setdefault(item.cause, Trial(item.cause, item.action, ratio, label))
    return list(best.values())
