"""From an engine's vectors or scores to one finding with its causes. It is built once, when all evidence is in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from numdrift.causes.bias import can_hide_a_bias, check_bias
from numdrift.causes.bias_finding import NO_CHECK, BiasCheck
from numdrift.causes.dependence import ON_HISTORY, ON_NEIGHBOURS, Dependence
from numdrift.causes.diagnosis import THE_ENGINE
from numdrift.causes.evidence import rows_named
from numdrift.causes.explanation import NO_CONFIG, Explanation, cleared, what_is_known
from numdrift.compare.bias_sample import Budget
from numdrift.compare.measurement import Inquiry, is_worse
from numdrift.compare.setup import suspects_of, when_recorded
from numdrift.compare.vectors.answer import AnsweredBatch
from numdrift.compare.vectors.comparison import Analysis, VectorComparison
from numdrift.compare.vectors.impact import HIDDEN_STATES_ONLY
from numdrift.compare.vectors.live import Repeats, SmallestBatch
from numdrift.outputs.embeddings import Directions
from numdrift.outputs.scores import Scores
from numdrift.records.results import HEALTHY, Cause, Finding, Verdict
from numdrift.records.sentences import Public, Sentence, paragraph, say
from numdrift.records.wording import count, size

MOST_LISTED = 100
WORTH_TESTING = 3  # times the limit; a larger error is no small change of one module
NEXT_STEPS = {
    "triage": say("Next, run `triage` on the live engine, which adds probe texts and repeats."),
    "batch_effects": say("Next, run `batch_effects` to find which property of the batch matters."),
    "layer_trace": say("Next, run `layer_trace` to find the layer."),
}


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Analysis):
    """Why an engine's vectors or scores differ.

    `finding.causes` are the causes, each `confirmed` or `suspected`. `trials` has the bugs that were tried, and
    `comparison` the errors that they had to explain.
    """

    asked: VectorComparison  # the user's
    batch: AnsweredBatch  # the one that shows the fault best, which may be another
    repeats: Repeats | None = None
    wide: AnsweredBatch | None = None  # the same texts in float32
    untested: Sequence[Finding] = ()  # `not-run`, for checks that the engine could not take
    bias_tokens: int = 0

    @property
    def comparison(self) -> VectorComparison:  # type: ignore[override]
        return self.batch.comparison

    @property
    def search(self) -> Explanation:
        return self.batch.search

    @property
    def smallest(self) -> SmallestBatch | None:
        return self.batch.smallest

    @property
    def subject(self) -> Sentence:
        return self.asked.subject

    @property
    def name(self) -> Sentence:
        return self.asked.name

    @property
    def has_broken_values(self) -> bool:
        return self.comparison.has_broken_values

    @property
    def table(self) -> pd.DataFrame:
        return self.asked.table

    @property
    def trials(self) -> pd.DataFrame:
        """The best variant of each bug, and the error that is left with it, as a multiple of the floor."""
        return self.search.table_by_cause

    @property
    def warnings(self) -> list[Sentence]:
        return self.asked.warnings

    @property
    def notes(self) -> list[Sentence]:
        return self.asked.notes

    @property
    def failing_batch(self) -> tuple[VectorComparison, list[int] | None]:
        return self.comparison, self.smallest.rows if self.smallest else None

    @cached_property
    def other_token_ids(self) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """Row, reference's ids and engine's ids, for each text that the engine tokenizes differently."""
        pairs = zip(self.reference.token_ids(self.inputs), self.capture.token_ids or [])
        return [(row, ours, theirs) for row, (ours, theirs) in enumerate(pairs) if not np.array_equal(ours, theirs)]

    def concluded(self) -> Diagnosis:
        _ = self.findings  # the searches run now, under the caller's time limit
        return self

    def diagnosed(self, inquiry: Inquiry) -> Diagnosis:
        return self

    # What the evidence shows together

    @cached_property
    def _state(self) -> Cause | None:
        return self.batch.state_cause(self.repeats) if self.repeats else None

    @cached_property
    def bias(self) -> BiasCheck:
        """Of the user's texts, unless the verdict is settled without it."""
        asked, reference = self.asked, self.reference
        is_settled = self._state or self.batch.is_accepted or self.is_in_doubt or asked.is_broken
        if self.batch.verdict == "defect":
            is_settled = is_settled or bool(self.batch.causes) or not asked.ratio < WORTH_TESTING * asked.limits.defect
        if is_settled or asked.quantized or not can_hide_a_bias(asked.precision):
            return NO_CHECK
        rows = Budget.of(reference, self.bias_tokens).rows(pd.Series(asked.lengths[: len(asked.given_texts)]))
        output = (
            Scores(reference, asked.capture, (asked.precision,))
            if reference.model.is_scorer
            else Directions(reference, asked.capture, asked.precision)
        )
        return check_bias(output, rows, asked.precision, suspects_of(asked.capture, reference), THE_ENGINE).beside(
            self.batch.verdict
        )

    @property
    def _verdict(self) -> Verdict:
        if self._state:
            return "defect"
        return self.bias.verdict if is_worse(self.bias.verdict, self.batch.verdict) else self.batch.verdict

    @cached_property
    def _causes(self) -> list[Cause]:
        causes = [*self.bias.causes, *(own for own in self.batch.causes if self.bias.verdict != "defect")]
        if self._state:
            causes = [self._state]
        elif self.repeats:
            causes = [each for each in causes if each.id != "state"]  # the repeats refute that guess
            if self._verdict == "rounding" and not self._follows_neighbours and (kernel := self.repeats.kernel_cause()):
                causes.append(kernel)
        if not self.wide or self.wide.compared.verdict != "defect":
            return causes
        proven = {each.id for each in causes if each.evidence == "confirmed"}
        new = {each.id: each for each in self.wide.causes if each.evidence == "confirmed" and each.id not in proven}
        in_float32 = [replace(each, detail=say("In float32: {}", each.detail)) for each in new.values()]
        return [each for each in causes if each.id not in new] + in_float32

    @property
    def _follows_neighbours(self) -> bool:
        if self.repeats is None or self.batch.is_explained:
            return False
        return self.repeats.with_batch > self.comparison.limits.defect

    @property
    def follows(self) -> list[Dependence]:
        """What the unexplained error depends on."""
        if self._state:
            return [*self.search.follows, ON_HISTORY]
        return [*self.search.follows, ON_NEIGHBOURS] if self._follows_neighbours else self.search.follows

    @property
    def unexplained(self) -> list[int]:
        """The rows that are still wrong with all causes replayed."""
        return [] if self.bias.is_confirmed else self.search.unexplained

    @property
    def _has_confirmed_cause(self) -> bool:
        return any(each.evidence == "confirmed" for each in self._causes)

    @property
    def _is_explained(self) -> bool:
        return self._has_confirmed_cause and not self.unexplained

    @property
    def ruled_out(self) -> list[str]:
        """Bugs that would leave an error, where the engine is right or its error is explained without them."""
        if not (self.search.solved or self._verdict in HEALTHY):
            return []
        named = {each.id for each in self._causes}
        if self.bias.matters and not self.bias.is_confirmed:  # whatever has so small an effect would have fitted
            return []
        return [name for name in self.search.ruled_out if name not in named]

    @property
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
        return "layer_trace" if self.spec.engine.can_trace and not self.search.stage else None

    # The finding

    def _findings(self) -> list[Finding]:
        sentences, metrics, where = self._what_was_measured(), self._metrics(), None
        if self._verdict in HEALTHY:
            sentences.append(self.search.stopped)
        else:
            sentences += self._what_is_known() + self._what_is_left()
            metrics |= self._leads()
            where = self.search.where
        causes = self.comparison.advised(self._causes)
        return [Finding(self.subject, self._verdict, paragraph(*sentences), where, metrics, causes), *self.untested]

    def _what_was_measured(self) -> list[Sentence]:
        sentences = [HIDDEN_STATES_ONLY] if self.reference.model.is_generator else []
        if self._state and self._verdict != self.batch.verdict:
            assert self.repeats
            first = say("The first answer was not clearly wrong")
            sentences.append(say("{}, but repeated answers for the same text {}.", first, self.repeats.distance))
        elif self._verdict != self.batch.verdict:
            small = say("The error is at most {}, no more than rounding could give.", size(self.asked.max_error))
            first = small if self.batch.verdict in HEALTHY else self.asked.difference
            sentences += [first, *self.bias.sentences, self.asked.impact, when_recorded(self.asked.capture)]
        else:
            sentences += [self.batch.summary, self.batch.remark, *self.bias.sentences]
        if self.wide and self.wide.compared.verdict != "defect":
            error, verdict = size(self.wide.compared.max_error), Public(self.wide.compared.verdict)
            sentences.append(say("In float32 the error is at most {} ({}).", error, verdict))
        return sentences

    def _what_is_known(self) -> list[Sentence]:
        sentences = []
        if self.smallest and len(self.smallest.rows) == 1:
            sentences.append(say("One text, sent alone, is enough to show it."))
        elif self.smallest:
            sentences.append(say("It shows in a batch of {}.", count(len(self.smallest.rows), "text")))
        return [*sentences, self.search.place, what_is_known(self._causes, self.search.removed)]

    def _what_is_left(self) -> list[Sentence]:
        if self._is_explained or (self.bias.matters and self.bias.causes):
            return []
        if self.search.stopped:
            return [self.search.stopped]
        rows, sentences = self.unexplained, []
        are_few = 0 < 2 * len(rows) <= len(self.inputs)
        if rows and (are_few or self._has_confirmed_cause):
            sentences.append(say("Still unexplained: {}.", rows_named(rows)))
        if self.follows:
            sentences += [dependence.sentence for dependence in self.follows]
        elif are_few and len(rows) > 1:
            sentences.append(say("Those texts have no length, position or feature in common."))
        if not self.reference.facts["rebuilds"]:
            sentences.append(NO_CONFIG)
        if self._next_notebook:
            sentences.append(NEXT_STEPS[self._next_notebook])
        return sentences

    def _metrics(self) -> dict[str, Any]:
        metrics = self.comparison.metrics | self.search.metrics | cleared(self.search.ran, self.ruled_out)
        metrics |= self.bias.metrics
        metrics["probe_texts"] = len(set(self.inputs) - set(self.asked.given_texts))
        if self.capture.token_ids is not None:
            metrics["texts_with_other_token_ids"] = len(self.other_token_ids)
        if self.repeats:
            metrics |= self.repeats.metrics
        if self.wide:
            metrics["noise_ratio_float32"] = self.wide.compared.ratio
        return metrics

    def _leads(self) -> dict[str, Any]:
        leads: dict[str, Any] = {"unexplained_rows": self.unexplained[:MOST_LISTED]}
        if self.smallest:
            leads |= {"smallest_batch": self.smallest.rows, "smallest_batch_target": self.smallest.target}
        if not self._is_explained:
            factors = list(dict.fromkeys(dependence.factor for dependence in self.follows))
            leads |= {"follows": factors, "next_notebook": self._next_notebook}
        return leads


def explain(
    comparison: VectorComparison, prompts: Sequence[str] = (), untested: Sequence[Finding] = (), bias_tokens: int = 0
) -> Diagnosis:
    """Everything that the vectors alone can tell. `prompts` are further prefixes to try."""
    return Diagnosis(
        comparison, AnsweredBatch(comparison, prompts), untested=untested, bias_tokens=bias_tokens
    ).concluded()
