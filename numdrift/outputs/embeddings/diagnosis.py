"""From an engine's vectors to one finding with its causes. The finding is built once all evidence is in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from numdrift.causes import diagnosis as causes
from numdrift.causes.case import Case
from numdrift.causes.catalogue import with_advice
from numdrift.causes.dependence import Dependence, dependences, rows_named
from numdrift.causes.scores import search as scores
from numdrift.causes.scores.case import ScoreCase
from numdrift.causes.trials import NO_CONFIG, cleared, what_is_known
from numdrift.engines.local import checkpoint_of, config_given
from numdrift.measure.floor import EMULATED
from numdrift.measure.verdict import largest
from numdrift.outputs.embeddings.comparison import Analysis, Comparison, compare_in
from numdrift.outputs.embeddings.probing import SmallestBatch
from numdrift.outputs.embeddings.sentences import HIDDEN_STATES_ONLY, precision_causes
from numdrift.outputs.setup import coarser, rounding_in, when_recorded
from numdrift.records.results import HEALTHY, Cause, Finding, Verdict
from numdrift.records.wording import count, progress, size

MOST_LISTED = 100


@dataclass(frozen=True)
class Conclusion:
    """What the evidence so far shows. More evidence gives a new one."""

    verdict: Verdict
    summary: str
    causes: list[Cause]
    metrics: dict[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Analysis):
    """Why an engine's vectors differ.

    `finding.causes` are the causes, each `confirmed` or `suspected`. `trials` has the bugs that were tried, and
    `comparison` the errors that they had to explain.
    """

    comparison: Comparison
    search: causes.Diagnosis
    conclusion: Conclusion
    asked: Comparison  # the user's. A fault may show only in another request, which is then `comparison`
    follows: list[Dependence] = field(default_factory=list)  # what the unexplained error depends on
    unexplained: list[int] = field(default_factory=list)  # rows that are still wrong with all causes replayed
    smallest: SmallestBatch | None = None
    untested: list[Finding] = field(default_factory=list)  # `not-run`, for checks that the engine could not take

    @property
    def subject(self) -> str:
        return self.asked.subject

    @property
    def has_broken_values(self) -> bool:
        return self.comparison.has_broken_values

    @property
    def table(self) -> pd.DataFrame:
        return self.asked.table

    @property
    def trials(self) -> pd.DataFrame:
        """The best variant of each bug, and the error that is left with it, as a multiple of the floor."""
        rows = [(trial.cause, trial.action.replace("`", ""), trial.ratio) for trial in self.search.trials]
        return pd.DataFrame(rows, columns=["cause", "action", "ratio"])

    @property
    def warnings(self) -> list[str]:
        return self.asked.warnings

    @property
    def notes(self) -> list[str]:
        return self.asked.notes

    @property
    def failing_batch(self) -> tuple[Comparison, list[int] | None]:
        return self.comparison, self.smallest.rows if self.smallest else None

    @cached_property
    def other_token_ids(self) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """Row, reference's ids and engine's ids, for each text that the engine tokenizes differently."""
        pairs = zip(self.reference.token_ids(self.capture.inputs), self.capture.token_ids or [])
        return [(row, ours, theirs) for row, (ours, theirs) in enumerate(pairs) if not np.array_equal(ours, theirs)]

    @property
    def ruled_out(self) -> list[str]:
        """Bugs that would leave an error, where the engine is right or its error is explained without them."""
        if not (self.search.solved or self.conclusion.verdict in HEALTHY):
            return []
        named = {cause.id for cause in self.conclusion.causes} | {self.search.by_size}
        limit = self.search.matching
        return [
            trial.cause for trial in self.search.trials if limit < trial.ratio < np.inf and trial.cause not in named
        ]

    def _findings(self) -> list[Finding]:
        return [self._main_finding(), *self.untested]

    def _main_finding(self) -> Finding:
        found = self.conclusion
        metrics = {
            **found.metrics,
            "noise_ratio_explained": self.search.left,
            "probe_texts": len(set(self.capture.inputs) - set(self.asked.given_texts)),
            **cleared(self.search.ran, self.ruled_out),
            "search_stopped": bool(self.search.stopped),
            "model_parts": self.search.model_parts,
        }
        if self.capture.token_ids is not None:
            metrics["texts_with_other_token_ids"] = len(self.other_token_ids)
        on_tf32 = [c for c in found.causes if c in precision_causes(self.comparison)]  # they bring their own advice
        others = [c for c in found.causes if c not in on_tf32]
        settings = {**self.comparison.spec.options, **self.comparison.capture.settings}
        advised = on_tf32 + with_advice(others, self.comparison.setup.software, settings)
        start = [HIDDEN_STATES_ONLY, found.summary] if self.comparison.reference.model.is_generator else [found.summary]
        if found.verdict in HEALTHY:
            summary = " ".join([*start, self.search.stopped]).rstrip()
            return Finding(self.subject, found.verdict, summary, None, metrics, advised)
        summary = " ".join([*start, *self._what_is_known(), *self._what_is_left()])
        return Finding(self.subject, found.verdict, summary, self.search.where, metrics | self._leads(), advised)

    @property
    def _confirmed(self) -> list[str]:
        return [cause.id for cause in self.conclusion.causes if cause.evidence == "confirmed"]

    @property
    def _is_explained(self) -> bool:
        return bool(self._confirmed) and not self.unexplained

    def _what_is_known(self) -> list[str]:
        sentences = []
        if self.smallest and len(self.smallest.rows) == 1:
            sentences.append("One text, sent alone, is enough to show it.")
        elif self.smallest:
            sentences.append(f"It shows in a batch of {count(len(self.smallest.rows), 'text')}.")
        return [*sentences, what_is_known(self.conclusion.causes, self.search.removed)]

    def _what_is_left(self) -> list[str]:
        if self._is_explained:
            return []
        if self.search.stopped:
            return [self.search.stopped]
        rows, sentences = self.unexplained, []
        are_few = 0 < 2 * len(rows) <= len(self.capture.inputs)
        if rows and (are_few or self._confirmed):
            sentences.append(f"Still unexplained: {rows_named(rows)}.")
        if self.follows:
            sentences += [dependence.sentence for dependence in self.follows]
        elif are_few and len(rows) > 1:
            sentences.append("Those texts have no length, position or feature in common.")
        if not self.reference.facts["rebuilds"]:
            sentences.append(NO_CONFIG)
        if notebook := self._next_notebook():
            sentences.append(NEXT_STEPS[notebook])
        return sentences

    def _leads(self) -> dict[str, Any]:
        leads: dict[str, Any] = {"unexplained_rows": self.unexplained[:MOST_LISTED]}
        if self.smallest:
            leads |= {"smallest_batch": self.smallest.rows, "smallest_batch_target": self.smallest.target}
        if not self._is_explained:
            factors = list(dict.fromkeys(dependence.factor for dependence in self.follows))
            leads |= {"follows": factors, "next_notebook": self._next_notebook()}
        return leads

    def _next_notebook(self) -> str | None:
        """Only a notebook that can take this engine."""
        if not self.spec.is_live:
            return "triage"
        if self.spec.function:
            return None
        factors = {dependence.factor for dependence in self.follows}
        shows_alone = self.smallest is not None and len(self.smallest.rows) == 1
        if "history" in factors or (factors & {"position", "neighbours"} and not shows_alone):
            return "batch_effects"
        return "layer_trace" if self.spec.kind in ("vllm", "hf") else None


NEXT_STEPS = {
    "triage": "Next, run `triage` on the live engine, which adds probe texts and repeats.",
    "batch_effects": "Next, run `batch_effects` to find which property of the batch matters.",
    "layer_trace": "Next, run `layer_trace` to find the layer.",
}


def explain(comparison: Comparison, prompts: Sequence[str] = ()) -> Diagnosis:
    """Everything that the vectors alone can tell. `prompts` are further prefixes to try."""
    reference, capture = comparison.reference, comparison.capture
    held = checkpoint_of(comparison.spec, reference.model)
    other = () if held.source == reference.model.source else held.checkpoint
    stated = comparison.precision if comparison.precision in EMULATED else comparison.setup.dtype
    is_scorer = reference.model.is_scorer
    case = (ScoreCase if is_scorer else Case)(
        reference, capture, stated, other, prompts, comparison.quantized, config_given(comparison.spec, reference.model)
    )
    progress(f"{comparison.subject}: trying known bugs")
    search = causes.within_time(
        case, lambda: scores.diagnose(case) if isinstance(case, ScoreCase) else causes.diagnose(case)
    )
    follows, unexplained = [], []
    if search.residual and not (search.solved and case.judged.all()):
        follows, unexplained = (
            dependences(case, search.residual, of_vectors=not is_scorer),
            search.residual.failing.tolist(),
        )
    shown, conclusion = _conclude(comparison, case, search)
    return Diagnosis(shown, search, conclusion, comparison, follows, unexplained)


def _conclude(comparison: Comparison, case: Case, search: causes.Diagnosis) -> tuple[Comparison, Conclusion]:
    """A confirmed bug is a defect even where its error is as small as rounding error.

    The comparison that comes back has the floor which the engine reaches once its bugs are accounted for.
    """
    found, harmless, fit = search.causes, set(), search.residual
    if case.stated is None:  # a lower dtype is no fault if none was promised
        harmless.add("precision")
        found = [cause for cause in found if cause.id != "precision"] or found
    if comparison.quantized:  # its weights differ by design, so a guess about them would mislead
        harmless |= {"quantization", "precision", "weights"}
        found = [cause for cause in found if cause.id != "weights" or cause.evidence == "confirmed"]
    has_bug = any(cause.evidence == "confirmed" and cause.id not in harmless for cause in found)
    is_accepted = comparison.tolerance and comparison.verdict in HEALTHY
    known = precision_causes(comparison)
    verdict, summary = comparison.verdict, comparison.summary
    if verdict == "defect":
        if (
            case.stated is None
            and search.solved
            and fit
            and coarser(fit.precision, comparison.precision) != fit.precision
        ):
            comparison = compare_in(fit.precision, comparison.reference, comparison.capture)
            summary = comparison.summary
    elif has_bug and not is_accepted:
        verdict = "defect"
        summary = (
            f"{comparison.impact} The error is small (at most {size(largest(comparison.errors))}), but it"
            f" is not rounding: a known bug reproduces it.{when_recorded(comparison.capture)}"
        )
        if fit and not comparison.failing.any():
            comparison = replace(comparison, floor=fit.floor, precision=fit.precision)
    elif verdict == "rounding" and not is_accepted:
        # Weights that are stored in float32 and rounded on loading leave a pattern that can be recognized.
        if case.stated is None and search.lower_precision is False and case.facts["stored_dtype"] == "float32":
            verdict = "inconclusive"
            advice = (
                "Set `tolerance` to have it judged."
                if comparison.quantized
                else "State the engine's `dtype` to settle it."
            )
            summary = (
                f"The relative error reaches {size(largest(comparison.errors))}, far too much for float32. It has the"
                f" size of {rounding_in(comparison.precision)}, but not its pattern. {advice}"
            )
        else:
            found = [cause for cause in found if cause.id in harmless]
    found = known + [cause for cause in found if cause.id not in {first.id for first in known}]
    return comparison, Conclusion(verdict, summary, found, comparison.metrics)
