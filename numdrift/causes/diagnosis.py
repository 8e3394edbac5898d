"""From an engine's vectors to its causes, each confirmed or suspected, with the evidence in words."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from numdrift.causes import pooler, rows
from numdrift.causes.case import Case, Fit
from numdrift.causes.catalogue import CATALOGUE, cause
from numdrift.causes.edits import Hypothesis, with_edit
from numdrift.causes.network import other_checkpoint
from numdrift.causes.order import describe_order
from numdrift.causes.proof import causes_of_edit
from numdrift.causes.search import Explanation, Search, has_sound_floor, is_solved
from numdrift.measure.errors import norms
from numdrift.measure.verdict import largest, median
from numdrift.records.results import Cause

FINISHING_ROWS = 3


@dataclass
class Trial:
    """A hypothesis and the error it leaves, as a multiple of the floor."""

    cause: str
    action: str
    ratio: float


@dataclass
class Diagnosis:
    causes: list[Cause] = field(default_factory=list)
    solved: bool = False  # nothing is left above the floor
    precision: str = "float32"  # of the floor that the ratios refer to
    residual: Fit | None = None
    left: float = np.nan  # the worst noise ratio after all causes
    unedited: float = np.nan  # the typical ratio on the screening texts, as for the trials
    trials: list[Trial] = field(default_factory=list)
    by_size: str = ""  # the cause that replays in size only, and so has raised the floor
    lower_precision: bool | None = None  # whether a lower dtype's signature was found; None if it was not in question

    def add(self, new: Cause | None) -> None:
        """One entry for each cause; two edits of one cause share it."""
        old = next((known for known in self.causes if new and known.id == new.id), None)
        if new and not old:
            self.causes.append(new)
        elif new and old and new.evidence == old.evidence:
            old.detail += " " + new.detail
        elif new and old:
            proven, other = (new, old) if new.evidence == "confirmed" else (old, new)
            old.evidence, old.detail = "confirmed", f"{proven.detail} Only suspected: {other.detail}"

    @property
    def where(self) -> str | None:
        return next((w for c in self.causes if c.evidence == "confirmed" and (w := CATALOGUE[c.id].where)), None)


@np.errstate(all="ignore")  # broken rows and exact matches divide by zero, and both are expected
def diagnose(case: Case) -> Diagnosis:
    diagnosis = Diagnosis(precision=case.precision)
    if not case.judged.any():
        diagnosis.add(rows.overflow(case, ()))
        return diagnosis
    explanation, fit, of_edits = _supported(case, Search(case))
    fault = explanation.noise
    finishing, length_ratios = _finishing(case, fit)
    right_lengths = not (length_ratios > fit.limits.rounding).any()
    right_directions = is_solved(case, explanation)
    is_mostly_right = right_directions or (
        has_sound_floor(case, explanation) and 2 * len(fit.failing) < case.judged.sum()
    )
    diagnosis.solved, diagnosis.residual = right_directions and right_lengths, fit
    diagnosis.left = largest(np.fmax(fit.ratios, length_ratios))
    diagnosis.unedited, diagnosis.trials = explanation.unedited, _trials(explanation)

    if explanation.order is not None:
        proof = (
            "Put back, every row matches to the floor." if diagnosis.solved else "Put back, they still do not match."
        )
        detail = f"The engine {describe_order(case, explanation.order)}. {proof}"
        diagnosis.add(cause("order", "confirmed" if diagnosis.solved else "suspected", detail))
    for found in of_edits:
        diagnosis.add(found)
    for item in finishing:
        proof = "Widths and lengths then match on every text." if right_lengths else "Some lengths still differ."
        proven = is_mostly_right and right_lengths and bool(case.held_out.any() or not fit.hypothesis)
        diagnosis.add(cause(item.cause, "confirmed" if proven else "suspected", f"The engine {item.action}. {proof}"))
    if right_directions and not right_lengths:
        scale = median(norms(case.vectors) / norms(fit.vectors[:, : case.vectors.shape[1]]))
        detail = f"The directions are right, but the lengths fit no known normalization (typically {scale:.4g} times)."
        diagnosis.add(cause("normalization", "suspected", detail))
    if fault:
        diagnosis.lower_precision = fault.proven if fault.cause == "precision" else None
    if fault and fault.evidence:
        diagnosis.by_size = fault.cause
        evidence = fault.evidence if is_mostly_right else "suspected"
        diagnosis.add(cause(fault.cause, evidence, f"The engine {fault.action}. {fault.proof}"))
    diagnosis.add(rows.overflow(case, fit.hypothesis))
    if not diagnosis.solved and not (fault and fault.cause == "running-sum"):
        diagnosis.add(rows.signs_of_state(case, fit))
    if not (right_directions or diagnosis.causes or case.quantized):
        diagnosis.add(other_checkpoint(case, fit))
    return diagnosis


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


def _finishing(case: Case, fit: Fit) -> tuple[Hypothesis, np.ndarray]:
    """The edits that settle width and length, and each text's error of length over the floor."""
    if fit.vectors.shape[1] < case.vectors.shape[1]:
        return (), np.zeros(len(case.rows))
    # Where directions are still wrong, lengths need only be as right as those are.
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

    options = pooler.finishings(case, fit.hypothesis, fit.vectors.shape[1])
    chosen = case.used[:FINISHING_ROWS]
    fitting = (extra for extra in options if not (ratios(extra, chosen) > fit.limits.rounding).any())
    extra = next(fitting, options[0])
    if extra and fit.vectors.shape[1] > case.vectors.shape[1] and not median(fit.errors) < 0.5:
        return (), np.zeros(len(case.rows))  # narrower, but not the leading coordinates
    return extra, ratios(extra, case.rows)


def _trials(explanation: Explanation) -> list[Trial]:
    best: dict[str, Trial] = {}
    for item, ratio in explanation.first_round.items():
        best.setdefault(item.cause, Trial(item.cause, item.action, ratio))
    return list(best.values())
