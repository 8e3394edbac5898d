"""One generator against another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from numdrift.engines.bench import Bench
from numdrift.engines.reference import Reference
from numdrift.engines.scoring import Scorer, TokenSequence, limits_for, patterns_of
from numdrift.measure.floor import first_fitting
from numdrift.measure.logprobs import logprob_ratio
from numdrift.measure.patterns import Pattern, is_impossible
from numdrift.measure.scale import TAIL, USUAL_IN_LOGPROBS, Scale, usual_between, wide_limits
from numdrift.measure.shared_rounding import Outputs, unshared_part
from numdrift.measure.verdict import Limits, judge, largest
from numdrift.outputs.logprobs.comparison import LogprobComparison, by_text
from numdrift.outputs.logprobs.errors import PASSES, part_of
from numdrift.outputs.logprobs.findings import differences, unanswered
from numdrift.outputs.logprobs.patterns import pattern_in_words
from numdrift.outputs.measurement import Measurement
from numdrift.outputs.pairs import sides
from numdrift.outputs.pairs.alignment import aligned, listed, own_movement
from numdrift.outputs.pairs.text import greedy_finding, sample_findings, token_ids_finding
from numdrift.outputs.setup import coarser, when_recorded
from numdrift.records.errors import InputError
from numdrift.records.logprob_captures import LogprobCapture
from numdrift.records.results import HEALTHY, Finding, Verdict
from numdrift.records.spec import DTYPES
from numdrift.records.wording import count, listing, size

PARTS = {"prefill": "prefill", "decode": "decode", "cached": "decode after a cached prompt"}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LogprobPair(Measurement):
    """How far a generator's logprobs, token ids and greedy text are from those of the capture `against`.

    `tokens` has a row for each logprob that both gave for the same token behind the same tokens. A side that differs
    from the reference counts in `verdict`, also if the other does too. `between` is the gap alone.
    """

    capture: LogprobCapture
    against: LogprobCapture
    reference: Reference
    tokens: pd.DataFrame
    precision: str
    quantized: bool
    must_be_identical: bool
    judged: Sequence[LogprobComparison] = ()  # each side against the reference
    scale: Scale | None = None  # takes the place of the floors where there is no reference

    @property
    def by_engine(self) -> Sequence[LogprobComparison]:
        return self.judged

    @cached_property
    def between(self) -> LogprobPair:
        return replace(self, judged=()) if self.judged else self

    @property
    def table(self) -> pd.DataFrame:
        return by_text(self.tokens, self.capture.inputs)

    @property
    def tolerance(self) -> float | None:
        return sides.tolerance_of((self.capture, self.against))

    @property
    def limits(self) -> Limits:
        return self.scale.limits if self.scale else limits_for(self.reference, self.precision)

    @cached_property
    def _by_part(self) -> dict[str, tuple[float, Pattern]]:
        """The noise ratio of the errors' size, and their worst pattern."""
        table, found = self.tokens.assign(truth=self.tokens["logprob_against"]), {}
        for name, errors in table["error"].fillna(np.inf).groupby(part_of(table)):
            pattern = patterns_of(table, errors).worst
            if not self.scale:
                found[str(name)] = logprob_ratio(errors.to_numpy(), table["floor"].to_numpy()), pattern
                continue
            # An estimated floor is the same for every token, so under it a healthy engine shows weak patterns too.
            is_clear = pattern.ratio > self.limits.defect
            found[str(name)] = self.scale.ratio_of(errors.mean(), errors.max()), pattern if is_clear else Pattern(0.0)
        return found

    @property
    def ratios(self) -> dict[str, float]:
        """By part: `prefill`, `decode`, and `cached` for a repeated request."""
        return {name: float(np.maximum(by_size, pattern.ratio)) for name, (by_size, pattern) in self._by_part.items()}

    @property
    def impossible(self) -> int:
        """How many logprobs are above 0 on a side. With a reference, that side's own finding says so."""
        values = self.tokens[["logprob", "logprob_against"]].to_numpy()
        return int(is_impossible(values).any(1).sum()) if self.scale else 0

    @property
    def ratio(self) -> float:
        return largest(np.array(list(self.ratios.values())))

    def verdict_of(self, ratio: float, error: float, same_bits: bool = False) -> Verdict:
        return judge(
            ratio,
            self.limits,
            error=error,
            tolerance=self.tolerance,
            quantized=self.quantized,
            broken=not np.isfinite(error),
            same_bits=same_bits,
            complete=not self.scale or self.scale.can_pass(ratio),
            exact=self.must_be_identical,
        )

    @property
    def logprobs_verdict(self) -> Verdict:
        errors = self.tokens["error"].fillna(np.inf)
        return self.verdict_of(self.ratio, np.inf if self.impossible else errors.max(), not errors.any())

    def verdict_on_fork(self, margin: float) -> Verdict:
        """`margin` is by how much the sides disagree about two tokens, each of which has its own error."""
        worst = TAIL * self.scale.floor if self.scale else self.tokens["floor"].max()
        return self.verdict_of(margin / 2 / worst, margin / 2)

    def diagnosed(self, bench: Bench) -> LogprobPair:
        if self.verdict in HEALTHY:
            return self
        return replace(self, judged=[side.diagnosed(bench) for side in self.judged])

    def answer(self, question: str) -> Finding | None:
        """`logprobs`, `token ids` or `greedy text`."""
        return next((finding for finding in self.findings if finding.metrics["question"] == question), None)

    def _findings(self) -> list[Finding]:
        answers = {"logprobs": self._about_logprobs()}
        answers |= token_ids_finding(self.capture, self.against)
        answers |= greedy_finding(self.capture, self.against, self.reference, self.verdict_on_fork)
        answers |= sample_findings(self.judged)
        if self.scale:  # with a reference, the sides' own findings say it
            answers |= unanswered(self.against) | unanswered(self.capture)
        verdicts = {question: answer.verdict for question, answer in answers.items()}
        hidden = [
            own
            for side in self.judged
            for own in side.findings
            if sides.hidden_by_agreement(verdicts.get(own.metrics["question"]), own, side.setup.quantized)
        ]
        return [*(self._with_sides(question, answer) for question, answer in answers.items()), *hidden]

    def _with_sides(self, question: str, answer: Finding) -> Finding:
        captures, sentences = (self.capture, self.against), [answer.summary]
        own = [(side.subject, found) for side in self.judged if (found := side.answer(question))]
        verdicts = [found.verdict for _, found in own] if len(own) == 2 else []
        is_main, is_healthy = question == "logprobs", answer.verdict in (*HEALTHY, "not-run")
        if verdicts and (is_main or not is_healthy):
            sentences.append(sides.which_side(answer.verdict, captures, verdicts))
        if self.scale and is_main:
            sentences.append(sides.without_reference(answer.verdict, self.against.spec.subject, self.scale))
        causes = [] if is_healthy else sides.causes_of(own)
        if is_main and not is_healthy and self.spec.is_live and not any(c.evidence == "confirmed" for c in causes):
            sentences.append(sides.NEXT_STEP)
        where = None if is_healthy else answer.where or next((found.where for _, found in own if found.where), None)
        metrics = {**answer.metrics, "question": question, **sides.metrics_of(captures, verdicts)}
        metrics["model_parts"] = [part for _, found in own for part in found.metrics.get("model_parts", [])]
        summary = " ".join(sentences) + (when_recorded(self.capture) or when_recorded(self.against)) * is_main
        return Finding(f"{self.subject} / {question}", answer.verdict, summary, where, metrics, causes)

    def _about_logprobs(self) -> Finding:
        error, floor, verdict = self.tokens["error"], self.tokens["floor"].mean(), self.logprobs_verdict
        other, total = self.against.spec.subject, count(len(error), "logprob")
        if broken := int((~np.isfinite(error)).sum()):
            sentences = [f"{broken} of {total} are NaN or infinite on one side."]
        elif self.impossible:
            sentences = [f"{self.impossible:,} of {total} are above 0 on a side, which no probability gives."]
        elif verdict == "identical":
            sentences = [f"All {total} have the same bits as {other}'s."]
        else:
            sentences = [differences(verdict, other, error.mean(), error.max(), floor, self.precision)]
            sentences += self._remarks(verdict)
        metrics: dict[str, Any] = {"noise_ratio": self.ratio, "ratio_by_part": self.ratios, "logprobs": len(error)}
        metrics |= {"mean_error": error.mean(), "max_error": error.max(), "floor": floor, "floor_dtype": self.precision}
        metrics |= {"own_movement": self.scale.movement} if self.scale else {}
        return Finding("", verdict, " ".join(sentences), None, metrics)

    def _remarks(self, verdict: Verdict) -> list[str]:
        error = self.tokens["error"]
        if self.must_be_identical:
            return [f"The same bits were expected, and {int((error > 0).sum()):,} of {len(error):,} differ."]
        if self.tolerance:
            return [f"That is {'within' if verdict in HEALTHY else 'above'} your tolerance of {size(self.tolerance)}."]
        if verdict == "rounding":
            visible = size(self.limits.rounding * self.tokens["floor"].mean())
            return [f"A mean difference smaller than {visible} would not show."]
        affected = [PARTS[name] for name, ratio in self.ratios.items() if ratio > self.limits.rounding]
        remarks = [f"It shows only in {listing(affected)}."] * (0 < len(affected) < len(self.ratios))
        by_size, pattern = max(self._by_part.values(), key=lambda part: np.fmax(part[0], part[1].ratio))
        if pattern.ratio > max(by_size, self.limits.rounding):
            remarks += pattern_in_words(pattern, "prompt")
        return remarks + ["One side is quantized, so some loss is expected."] * self.quantized

    @property
    def notes(self) -> list[str]:
        if not self.judged:
            return ["Sampling was not compared, since random draws can only be tested against the reference."]
        has_samples = all(side.answer("sampling") for side in self.judged)
        return ["Random draws cannot be compared, so each side's were tested against the reference."] * has_samples


def _outputs(side: LogprobComparison) -> Outputs:
    """The logprobs of its greedy texts."""
    greedy, recipe = side.capture.generations["greedy"], side.reference.recipe
    sequences = [TokenSequence(ids, len(prompt)) for prompt, ids in zip(greedy.prompts, greedy.sequences)]
    tokens = side.tokens[side.tokens["pass"].isin(PASSES["greedy"]) & (side.tokens["row"] < len(sequences))]
    scorer = Scorer(side.reference, dict(enumerate(sequences)), side.device, is_search=False)
    with_rounded_weights = scorer.values(replace(recipe, weights=side.precision), tokens, "float64")
    engine, exact, in_dtype = tokens[["logprob", "truth", "rounded"]].to_numpy().T
    return Outputs(engine, exact, with_rounded_weights, in_dtype)


def compare_generators(
    reference: Reference, capture: LogprobCapture, against: LogprobCapture, mode: str = "", exact: bool = False
) -> LogprobPair:
    """Two engines round independently, so their floors add in quadrature. With `exact`, any changed bit is a defect."""
    captures = (capture, against)
    sides.refuse_other_texts(*captures)
    names = f"{capture.spec.subject} and {against.spec.subject}"
    if reference.runs and capture.generations["greedy"].prompts != against.generations["greedy"].prompts:
        raise InputError(f"{names} were given different prompts. Capture both with the same `chat` and model.")
    judged = (
        sides.judged_alone(captures, lambda side: LogprobComparison(side, reference, mode)) if reference.runs else []
    )
    tables = [listed(side) for side in captures]
    for table, side in zip(tables, judged):
        table["floor"] = side.tokens["floor"]
    tokens = aligned(*tables).drop(columns="context")
    if tokens.empty:
        raise InputError(f"{names} have no logprob for the same token behind the same tokens. Compare them live.")
    shared: dict[str, Any] = {"capture": capture, "against": against, "reference": reference}
    if judged:
        part = unshared_part(list(map(_outputs, judged))) if sides.share_rounded_weights(reference, judged) else 1.0
        return LogprobPair(
            **shared,
            tokens=tokens.assign(floor=part * np.hypot(tokens["floor"], tokens.pop("floor_against"))),
            precision=coarser(*(side.precision for side in judged)),
            quantized=any(side.setup.quantized for side in judged),
            must_be_identical=exact,
            judged=judged,
        )

    def by_scale(unstated: str) -> LogprobPair:
        precisions, quantized = sides.precisions_of(captures, reference, unstated)
        precision = coarser(*precisions)
        scale = Scale(usual_between(USUAL_IN_LOGPROBS, *precisions), own_movement(tables[1]), wide_limits(precision))
        table = tokens.assign(floor=scale.floor)
        return LogprobPair(
            **shared, tokens=table, precision=precision, quantized=quantized, must_be_identical=exact, scale=scale
        )

    def fits(pair: LogprobPair) -> bool:
        return bool(tokens["error"].median() <= pair.limits.rounding * pair.tokens["floor"].mean())

    return first_fitting(map(by_scale, DTYPES[:-1]), fits) or by_scale(DTYPES[-1])
