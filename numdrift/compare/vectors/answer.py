"""One answer of an embedder or scorer, with the search for its causes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from numdrift.causes.diagnosis import THE_ENGINE, explain_embeddings, explain_scores
from numdrift.causes.explanation import Explanation
from numdrift.causes.families.wiring import with_the_fit
from numdrift.compare.setup import coarser, rounding_in, suspects_of, when_recorded
from numdrift.compare.vectors.comparison import VectorComparison
from numdrift.compare.vectors.judging import compare_vectors
from numdrift.compare.vectors.live import Repeats, SmallestBatch
from numdrift.measure.floor import EMULATED
from numdrift.outputs.stage import Look
from numdrift.records.progress import progress
from numdrift.records.results import HEALTHY, Cause, Verdict
from numdrift.records.sentences import Sentence, paragraph, say
from numdrift.records.wording import size


@dataclass(frozen=True, eq=False)
class AnsweredBatch:
    """What the engine answered to one batch of texts, and what that answer alone shows.

    The search starts only when it is needed, so that on one GPU the engine can first give all its answers.
    """

    compared: VectorComparison
    prompts: Sequence[str] = ()  # further prefixes to try
    smallest: SmallestBatch | None = None
    remark: Sentence = field(default_factory=Sentence)  # on how the batch differs from the user's
    look: Look = field(default_factory=Look)  # inside the engine

    @property
    def _stated(self) -> str | None:
        return self.compared.precision if self.compared.precision in EMULATED else self.compared.setup.dtype

    @cached_property
    def search(self) -> Explanation:
        reference, capture = self.compared.reference, self.compared.capture
        suspects = suspects_of(capture, reference, self.prompts, self.look.placement)
        progress(f"{self.compared.name}: trying known bugs")
        if reference.model.is_scorer:
            found = explain_scores(reference, capture, self._stated, suspects)
        else:
            found = explain_embeddings(reference, capture, self._stated, suspects, self.compared.quantized)
        return replace(found, look=self.look, causes=with_the_fit(found.causes, self.look.placement, THE_ENGINE))

    @property
    def is_accepted(self) -> bool:
        """By the user's own tolerance."""
        return bool(self.compared.tolerance) and self.compared.verdict in HEALTHY

    def _is_harmless(self, found: Cause) -> bool:
        """A lower dtype is no fault if none was promised, and a quantized engine's weights differ by design."""
        if self.compared.quantized and found.id in ("quantization", "precision", "weights"):
            return True
        return found.id == "precision" and self._stated is None

    @cached_property
    def _found(self) -> list[Cause]:
        """The search's causes, but for those that would mislead."""
        found = self.search.causes
        if self._stated is None:
            found = [each for each in found if each.id != "precision"] or found
        if self.compared.quantized:
            found = [each for each in found if each.id != "weights" or each.evidence == "confirmed"]
        return found

    @cached_property
    def _has_a_small_bug(self) -> bool:
        """A confirmed bug is a defect even where its error is as small as rounding error."""
        has_bug = any(each.evidence == "confirmed" and not self._is_harmless(each) for each in self._found)
        return has_bug and self.compared.verdict != "defect" and not self.is_accepted

    @property
    def _is_unlike_rounding(self) -> bool:
        """Weights that are stored in float32 and rounded on loading leave a pattern that can be recognized."""
        if self.compared.verdict != "rounding" or self.is_accepted or self._stated:
            return False
        return self.search.lower_precision is False and self.compared.reference.facts["stored_dtype"] == "float32"

    @property
    def verdict(self) -> Verdict:
        if self._has_a_small_bug:
            return "defect"
        return "inconclusive" if self._is_unlike_rounding else self.compared.verdict

    @cached_property
    def comparison(self) -> VectorComparison:
        """With the floor that the engine reaches once its bugs are accounted for."""
        compared, fit = self.compared, self.search.fit
        if fit is None:
            return compared
        if self._has_a_small_bug and not compared.failing.any():
            return replace(compared, floor=fit.floor.each, precision=fit.precision)
        is_finer = coarser(fit.precision, compared.precision) != fit.precision
        if compared.verdict == "defect" and self._stated is None and self.search.solved and is_finer:
            return compare_vectors(compared.reference, compared.capture, fit.precision)
        return compared

    @property
    def causes(self) -> list[Cause]:
        found, on_tf32 = self._found, self.compared.precision_causes
        if self.verdict == "rounding" and not self.is_accepted:
            found = [each for each in found if self._is_harmless(each)]
        return on_tf32 + [each for each in found if not (on_tf32 and each.id == "precision")]

    @property
    def summary(self) -> Sentence:
        compared = self.compared
        if self._has_a_small_bug:
            small = say(
                "The error is small (at most {}), but it is not rounding: a known bug reproduces it.",
                size(compared.max_error),
            )
            return paragraph(compared.impact, small, when_recorded(compared.capture))
        if not self._is_unlike_rounding:
            return self.comparison.summary
        if compared.quantized:
            advice = say("Set `tolerance` to have it judged.")
        else:
            advice = say("State the engine's `dtype` to settle it.")
        return say(
            "The relative error reaches {}, far too much for float32. It has the size of {}, but not its pattern. {}",
            size(compared.max_error),
            rounding_in(compared.precision),
            advice,
        )

    @property
    def is_explained(self) -> bool:
        return self.search.solved and any(each.evidence == "confirmed" and each.id != "state" for each in self.causes)

    def state_cause(self, repeats: Repeats) -> Cause | None:
        if self.is_explained or self.is_accepted:
            return None
        return repeats.state_cause(self.comparison.limits.defect, self.compared.capture.schedule is not None)
