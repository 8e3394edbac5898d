"""Compare a generator with the reference, or with another generator."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from numdrift.causes.catalogue import with_advice
from numdrift.causes.generators.proof import Diagnosis
from numdrift.causes.sampled import Rule
from numdrift.engines.bench import Bench
from numdrift.engines.reference import Reference
from numdrift.engines.scoring import limits_for
from numdrift.measure.logprobs import logprob_ratio
from numdrift.measure.verdict import judge
from numdrift.outputs.logprobs.conventions import convention_finding, convention_note
from numdrift.outputs.logprobs.diagnosis import can_search, find_causes
from numdrift.outputs.logprobs.errors import PASSES, LogprobErrors, shared_length
from numdrift.outputs.logprobs.findings import differences, greedy_finding, logprobs_finding, token_ids_finding
from numdrift.outputs.logprobs.sampling import sampling_finding, unstated_finding
from numdrift.outputs.measurement import Measurement
from numdrift.outputs.setup import coarser, sides_of
from numdrift.records.errors import InputError
from numdrift.records.logprob_captures import LogprobCapture
from numdrift.records.results import HEALTHY, Finding
from numdrift.records.wording import count

ABOUT_SAMPLES = ("logprob mode", "sampling", "unstated settings")


def _by_text(tokens: pd.DataFrame, texts: list[str]) -> pd.DataFrame:
    columns = {
        "logprobs": ("error", "size"),
        "error": ("error", "mean"),
        "max_error": ("error", "max"),
        "floor": ("floor", "mean"),
    }
    table = tokens.groupby("row").agg(**columns).reindex(range(len(texts))).rename_axis("row")
    return table.assign(noise_ratio=table["error"] / table["floor"], text=texts)


@dataclass(frozen=True, eq=False, repr=False)
class LogprobComparison(LogprobErrors, Measurement):
    """How far a generator's logprobs, greedy text and samples are from the reference's.

    `findings` has one finding for each question, and `finding` is the worst. `table` has a row for each prompt, and
    `tokens` one for each logprob.
    """

    logprob_mode: str = ""  # what sampled tokens' logprobs must be; empty for the engine's own convention
    search: Diagnosis | None = None  # for the cause of wrong logprobs; `Lab.diagnose` adds it

    @property
    def table(self) -> pd.DataFrame:
        """A row for each of the user's texts, with the mean error of its logprobs."""
        return _by_text(self.tokens, self.capture.texts)

    @property
    def searches(self) -> dict[str, Diagnosis]:
        """By subject, as `figures.changes_tried` and `tables.changes_tried` take them."""
        return {self.subject: self.search} if self.search else {}

    def diagnosed(self, bench: Bench) -> LogprobComparison:
        """With a search for causes, where the logprobs are wrong and no cause is known yet."""
        logprobs = self.findings[0]
        if self.search or logprobs.verdict in HEALTHY or logprobs.causes or not can_search(self):
            return self
        return replace(self, search=find_causes(self, bench))

    def answer(self, question: str) -> Finding | None:
        """One of: `logprobs`, `token ids`, `greedy text`, `logprob mode`, `sampling` or `unstated settings`."""
        return next((finding for finding in self.findings if finding.metrics["question"] == question), None)

    def _findings(self) -> list[Finding]:
        answers = {"logprobs": logprobs_finding(self, self.search)}
        if self.is_decode.any():
            answers |= {"token ids": token_ids_finding(self), "greedy text": greedy_finding(self)}
        if "sampled" in self.capture.generations:
            answers |= self._about_samples(answers["logprobs"])
        return [
            replace(
                answer,
                subject=f"{self.subject} / {question}",
                metrics={**answer.metrics, "question": question},
                causes=with_advice(answer.causes, self.setup.software),
            )
            for question, answer in answers.items()
        ]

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


@dataclass(frozen=True, eq=False, repr=False)
class LogprobPair(Measurement):
    """Two generators' logprobs, for the tokens that both scored in the same context."""

    one: LogprobErrors
    other: LogprobErrors

    def __post_init__(self) -> None:
        if self.one.capture.generations["greedy"].prompts != self.other.capture.generations["greedy"].prompts:
            raise InputError(f"{self.subject}: the prompts differ. Capture both on the same, in the same order.")
        if self.tokens.empty:
            raise InputError(f"{self.subject}: no token has a logprob from both. Compare each with the reference.")

    @property
    def capture(self) -> LogprobCapture:
        return self.one.capture

    @property
    def reference(self) -> Reference:  # type: ignore[override]
        return self.one.reference

    @property
    def subject(self) -> str:
        return f"{self.spec.subject} against {self.other.capture.spec.subject}"

    @property
    def is_pair(self) -> bool:
        return True

    @cached_property
    def tokens(self) -> pd.DataFrame:
        """Two engines round independently, so their floors add in quadrature."""
        keys = ["pass", "row", "position", "token"]
        one, other = (side.tokens[side.tokens["pass"].isin(PASSES["greedy"])] for side in (self.one, self.other))
        both = one.merge(other, on=keys, suffixes=("", "_against"))
        sequences = (side.capture.generations["greedy"].sequences for side in (self.one, self.other))
        shared = np.array(list(map(shared_length, *sequences)))
        both = both[both["row"] < len(shared)]  # probe prompts depend on the engine
        both = both[both["position"] <= shared[both["row"].to_numpy(int)]]
        return both[[*keys, "logprob", "logprob_against"]].assign(
            floor=np.hypot(both["floor"], both["floor_against"]),
            error=(both["logprob"] - both["logprob_against"]).abs(),
        )

    @property
    def table(self) -> pd.DataFrame:
        return _by_text(self.tokens, self.capture.texts)

    def _findings(self) -> list[Finding]:
        error, floor = self.tokens["error"], self.tokens["floor"]
        precision, other = coarser(self.one.precision, self.other.precision), self.other.capture.spec.subject
        ratio, broken = logprob_ratio(error.to_numpy(), floor.to_numpy()), int((~np.isfinite(error)).sum())
        verdict = judge(
            ratio,
            limits_for(self.reference, precision),
            error=error.max(),
            tolerance=self.one.tolerance or self.other.tolerance,
            quantized=self.one.setup.quantized or self.other.setup.quantized,
            broken=broken > 0,
            same_bits=not error.any(),
        )
        if broken:
            summary = f"{broken} of {count(len(error), 'logprob')} are NaN or infinite on one side."
        elif verdict == "identical":
            summary = f"All {count(len(error), 'logprob')} have the same bits as {other}'s."
        else:
            summary = differences(verdict, other, error.mean(), error.max(), floor.mean(), precision)
        if verdict == "defect":
            summary += " This does not say which side is wrong; compare each with the reference for that."
        metrics = {"noise_ratio": ratio, "mean_error": error.mean(), "max_error": error.max(), "floor": floor.mean()}
        metrics |= {"floor_dtype": precision, "logprobs": len(error), **sides_of(self.capture, self.other.capture)}
        return [Finding(self.subject, verdict, summary, None, metrics)]
