"""Compare a generator with the reference."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from numdrift.causes.catalogue import with_advice
from numdrift.causes.generators.proof import Diagnosis
from numdrift.causes.sampled import Rule
from numdrift.engines.bench import Bench
from numdrift.outputs.float32 import in_float32
from numdrift.outputs.logprobs.capturing import capture_generator
from numdrift.outputs.logprobs.conventions import convention_finding, convention_note
from numdrift.outputs.logprobs.diagnosis import can_search, find_causes
from numdrift.outputs.logprobs.errors import LogprobErrors
from numdrift.outputs.logprobs.findings import greedy_finding, logprobs_finding, token_ids_finding, unanswered
from numdrift.outputs.logprobs.sampling import sampling_finding, unstated_finding
from numdrift.outputs.measurement import Measurement
from numdrift.protocol.inputs import Input, as_given
from numdrift.records.results import HEALTHY, Finding
from numdrift.records.spec import EngineSpec

ABOUT_SAMPLES = ("logprob mode", "sampling", "unstated settings")


def by_text(tokens: pd.DataFrame, texts: list[Input]) -> pd.DataFrame:
    columns = {
        "logprobs": ("error", "size"),
        "error": ("error", "mean"),
        "max_error": ("error", "max"),
        "floor": ("floor", "mean"),
    }
    table = tokens.groupby("row").agg(**columns).reindex(range(len(texts))).rename_axis("row")
    return table.assign(noise_ratio=table["error"] / table["floor"], text=as_given(texts))


@dataclass(frozen=True, eq=False, repr=False)
class LogprobComparison(LogprobErrors, Measurement):
    """How far a generator's logprobs, greedy text and samples are from the reference's.

    `findings` has one finding for each question, and `finding` is the worst. `table` has a row for each prompt, and
    `tokens` one for each logprob.
    """

    logprob_mode: str = ""  # what sampled tokens' logprobs must be; empty for the engine's own convention
    search: Diagnosis | None = None  # for the cause of wrong logprobs; `Lab.diagnose` adds it
    wide: LogprobComparison | Finding | None = None  # a mixture of experts in float32, or why that could not run

    @property
    def table(self) -> pd.DataFrame:
        """A row for each of the user's texts, with the mean error of its logprobs."""
        return by_text(self.tokens, self.capture.inputs)

    @property
    def has_broken_values(self) -> bool:
        return bool(self.impossible.any() or not np.isfinite(self.tokens["error"]).all())

    @property
    def searches(self) -> dict[str, Diagnosis]:
        """By subject, as `figures.changes_tried` and `tables.changes_tried` take them."""
        own = {self.subject: self.search} if self.search else {}
        return own | (self.wide.searches if isinstance(self.wide, LogprobComparison) else {})

    def diagnosed(self, bench: Bench) -> LogprobComparison:
        """With a search for causes, where the logprobs are wrong and no cause is known yet.

        Near ties between experts raise the floor of half precision far, so such an engine also runs in float32.
        """
        if self.is_in_doubt:  # a cause would be a difference from what may be another model
            return self
        logprobs, found = self.findings[0], self
        if self.reference.facts["has_experts"] and logprobs.verdict != "defect" and not self.wide:
            wide = in_float32(bench, self, lambda spec: self._asked_again(bench, spec))
            found = replace(self, wide=wide.diagnosed(bench) if isinstance(wide, LogprobComparison) else wide)
        if self.search or logprobs.verdict in HEALTHY or logprobs.causes or not can_search(self):
            return found
        return replace(found, search=find_causes(self, bench))

    def _asked_again(self, bench: Bench, spec: EngineSpec) -> LogprobComparison:
        own = self.capture
        capture = capture_generator(bench, spec, own.inputs, own.asked, like=own, samples=False)
        return LogprobComparison(capture, self.reference)

    def evidence_for(self, finding: Finding) -> LogprobComparison:
        """The comparison that one of the `findings` rests on."""
        is_wide = finding.subject == f"{self.subject} / float32"
        return self.wide if is_wide and isinstance(self.wide, LogprobComparison) else self

    def answer(self, question: str) -> Finding | None:
        """One of: `logprobs`, `token ids`, `greedy text`, `logprob mode`, `sampling` or `unstated settings`."""
        return next((finding for finding in self.findings if finding.metrics["question"] == question), None)

    def _findings(self) -> list[Finding]:
        answers = {"logprobs": logprobs_finding(self, self.search)}
        if self.is_decode.any():
            answers |= {"token ids": token_ids_finding(self), "greedy text": greedy_finding(self)}
        if "sampled" in self.capture.generations:
            answers |= self._about_samples(answers["logprobs"])
        answers |= unanswered(self.capture)
        if isinstance(self.wide, Finding):
            answers["float32"] = self.wide
        findings = [
            replace(
                answer,
                subject=f"{self.subject} / {question}",
                metrics={**answer.metrics, "question": question},
                causes=with_advice(answer.causes, self.setup.software, {**self.spec.options, **self.settings}),
            )
            for question, answer in answers.items()
        ]
        if isinstance(self.wide, LogprobComparison):
            findings.append(replace(self.wide.findings[0], subject=f"{self.subject} / float32"))
        return findings

    def _about_samples(self, logprobs: Finding) -> dict[str, Finding]:
        if logprobs.verdict not in HEALTHY and logprobs.where != "sampler":
            reason = "The logprobs themselves are off, so the expected distribution of samples is not known."
            return dict.fromkeys(ABOUT_SAMPLES, Finding("", "not-run", reason))
        samples, rule = self.samples("sampled"), Rule.of(self.capture.generations["sampled"].settings)
        answers = [convention_finding(self, samples, rule, self.logprob_mode), sampling_finding(samples, rule)]
        del samples  # a vocabulary for each token
        return dict(zip(ABOUT_SAMPLES, [*answers, unstated_finding(self)]))

    @property
    def warnings(self) -> list[str]:
        mode = self.answer("logprob mode")
        note = mode and convention_note(self.subject, mode, self.logprob_mode)
        return [note] if note else []
