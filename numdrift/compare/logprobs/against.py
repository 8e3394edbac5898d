"""One generator against another. Two logprobs are comparable only for the same token behind the same tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from numdrift.compare.logprobs.capturing import GenerationSettings, capture_generator, with_given_text
from numdrift.compare.logprobs.comparison import LogprobComparison, compare_logprobs
from numdrift.compare.logprobs.passes import (
    CACHED,
    GIVEN,
    PLACE,
    SELF_COMPARISONS,
    GeneratorComparison,
    between_passes,
    listed,
    unanswered,
)
from numdrift.compare.logprobs.sampling import ABOUT_SAMPLES
from numdrift.compare.logprobs.text import forks_between, greedy_finding
from numdrift.compare.logprobs.token_ids import token_ids_between
from numdrift.compare.measurement import Inquiry
from numdrift.compare.pair import (
    Between,
    Pair,
    as_other_side,
    judged_alone,
    precisions_of,
    refuse_other_models,
    refuse_other_texts,
    second_run,
    tolerance_of,
)
from numdrift.compare.setup import coarser
from numdrift.engines.bench import Bench
from numdrift.engines.keys import DTYPES
from numdrift.engines.kinds.file import read_recorded
from numdrift.engines.logprob_replay import noise_ratio, patterns_of
from numdrift.engines.reference import Reference
from numdrift.engines.spec import EngineSpec, short_names
from numdrift.measure.floor import finest_fitting, median_fits
from numdrift.measure.patterns import is_impossible
from numdrift.measure.scale import TAIL, USUAL_IN_LOGPROBS, Scale, WeightRounding, usual_between, wide_limits
from numdrift.measure.verdict import judge
from numdrift.records.captures import LogprobCapture, load_logprob_capture
from numdrift.records.errors import InputError
from numdrift.records.results import HEALTHY, Finding, Verdict
from numdrift.records.sentences import Sentence, say
from numdrift.records.wording import code, listing, size

PARTS = {"prefill": say("prefill"), "decode": say("decode"), "cached": say("decode after a cached prompt")}
SUFFIXES = ("", "_against")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LogprobGap(GeneratorComparison):
    """How far a generator's logprobs, token ids and greedy text are from those of the capture `against`.

    `tokens` has a row for each logprob that both gave for the same token behind the same tokens.
    """

    pair: Pair[LogprobCapture]

    def ratio_of(self, errors: pd.Series) -> float:
        if not self.scale:
            return noise_ratio(self.tokens, errors)
        errors = errors.fillna(np.inf)
        by_size, by_pattern = self.scale.ratio_of(errors.mean(), errors.max()), patterns_of(self.tokens, errors).worst
        # Under an estimated floor only a clear pattern counts.
        return max(by_size, by_pattern.ratio) if by_pattern.ratio > self.limits.defect else by_size

    @property
    def impossible(self) -> int:
        """With a reference, that side's own finding says so."""
        if not self.scale:
            return 0
        return int(is_impossible(self.tokens[["logprob", "logprob_against"]].to_numpy()).any(1).sum())

    @property
    def same_bits(self) -> bool:
        return not (self.changed or self.not_finite)

    @property
    def blind_spot(self) -> Sentence:
        return say("A mean difference smaller than {} would not show.", size(self.smallest_visible_error))

    @property
    def remarks(self) -> list[Sentence]:
        affected = [PARTS[name] for name, ratio in self.ratios.items() if ratio > self.limits.rounding]
        if self.gap_verdict in HEALTHY or not 0 < len(affected) < len(self.ratios):
            return []
        return [say("It shows only in {}.", listing(affected))]

    @property
    def metrics(self) -> dict[str, Any]:
        return super().metrics | {"ratio_by_part": self.ratios}

    @property
    def _worst_floor(self) -> float:
        return TAIL * self.scale.floor if self.scale else float(self.tokens["floor"].max())

    @property
    def tie_margin(self) -> float:
        """Rounding can swap two tokens that are this close, since each has its own error."""
        return 2 * (self.tolerance or self.limits.rounding * self._worst_floor)

    def _verdict_on_fork(self, margin: float) -> Verdict:
        ratio = margin / 2 / self._worst_floor
        return judge(
            ratio,
            self.limits,
            error=margin / 2,
            tolerance=self.tolerance,
            quantized=self.quantized,
            broken=not np.isfinite(margin),
            complete=not self.scale or self.scale.can_pass(ratio),
            exact=self.must_be_identical,
        )

    def _answers(self) -> list[Finding]:
        against = self.pair.against
        answers = {"logprobs": Finding(Sentence(), self.gap_verdict, self.summary, None, self.metrics)}
        if token_ids := token_ids_between(self.capture, against, self.reference):
            answers["token ids"] = token_ids
        greedy = self.capture.generations["greedy"]
        if forks := forks_between(greedy, against.generations["greedy"]):
            answers["greedy text"] = greedy_finding(
                greedy, forks, self.reference, self.other, self.tie_margin, self._verdict_on_fork
            )
        answers |= self._about_samples()
        if self.scale:  # with a reference, the sides' own findings say it
            answers |= unanswered(against) | unanswered(self.capture)
        return [self._about(question, answer) for question, answer in answers.items()]

    def _about_samples(self) -> dict[str, Finding]:
        """Only where the reference tells the sides apart."""
        names, found = short_names([self.spec, self.pair.against.spec]), {}
        for question in ABOUT_SAMPLES:
            answers = [(name, answer) for name, side in zip(names, self.judged) if (answer := side.answer(question))]
            wrong = [say("In {}: {}", name, answer.summary) for name, answer in answers if answer.verdict == "defect"]
            conventions = [answer.metrics["convention"] for _, answer in answers if "convention" in answer.metrics]
            if len(wrong) == 1:
                found[question] = Finding(Sentence(), "defect", wrong[0], "sampler")
            elif len(set(conventions)) == 2:
                own, theirs = map(code, conventions)
                summary = say("The logprobs of sampled tokens are {} here, and {} on the other side.", own, theirs)
                found[question] = Finding(Sentence(), "defect", summary, "sampler")
        return found

    @property
    def notes(self) -> list[Sentence]:
        if not self.judged:
            return [say("Sampling was not compared, since random draws can only be tested against the reference.")]
        if all(side.answer("sampling") for side in self.judged):
            return [say("Random draws cannot be compared, so each side's were tested against the reference.")]
        return []

    def diagnosed(self, inquiry: Inquiry) -> LogprobGap:
        if self.verdict in HEALTHY:
            return self
        diagnoses = {number: side.diagnosed(inquiry) for number, side in enumerate(self.judged)}
        return replace(self, pair=replace(self.pair, diagnoses=diagnoses))


def generator_against(
    bench: Bench, capture: LogprobCapture, other: LogprobCapture | EngineSpec, mode: str, exact: bool
) -> LogprobGap:
    """Has the other side answer what the first was asked. Where they fork, a live side scores the other's text."""
    refuse_other_models(bench.model, capture.spec, other if isinstance(other, EngineSpec) else other.spec)
    if isinstance(other, EngineSpec):
        with as_other_side():
            other = _generated_like(bench, second_run(other, capture.spec), capture, mode)
    refuse_other_texts(capture, other)
    if capture.main_sequences != other.main_sequences:
        if other.spec.is_live and not other.spec.function:
            other = with_given_text(bench, other, capture.main_sequences)
        elif capture.spec.is_live and not capture.spec.function:
            capture = with_given_text(bench, capture, other.main_sequences)
    return compare_generators(bench.reference, capture, other, mode, exact)


def _generated_like(bench: Bench, spec: EngineSpec, like: LogprobCapture, mode: str) -> LogprobCapture:
    if not spec.is_live:
        saved = replace(read_recorded(spec, load_logprob_capture), spec=spec)
        bench.check_origin(saved)
        return saved
    written = max(1, *(len(row.tokens) for row in like.generations["greedy"].rows))
    asked = like.asked or GenerationSettings.checked({"new_tokens": written})
    return capture_generator(bench, spec, like.inputs, asked, mode, like=like, samples="sampled" in like.generations)


def compare_generators(
    reference: Reference, capture: LogprobCapture, against: LogprobCapture, mode: str = "", exact: bool = False
) -> LogprobGap:
    """With `exact`, any changed bit is a defect."""
    captures = (capture, against)
    refuse_other_texts(*captures)
    if not reference.runs:
        return _by_scale(reference, capture, against, exact)
    if capture.generations["greedy"].prompts != against.generations["greedy"].prompts:
        names = say("{} and {}", capture.spec.subject, against.spec.subject)
        raise InputError(say("{} were given different prompts. Capture both with the same `chat` and model.", names))
    judged = judged_alone(captures, lambda side: compare_logprobs(side, reference, mode))
    columns = ["pass", *PLACE, "chosen", "logprob", "floor"]
    tokens = _aligned([side.tokens[columns] for side in judged], captures)
    between = Between.of(judged, _weight_rounding)
    tokens["floor"] = between.floor(tokens["floor"], tokens.pop("floor_against"))
    return LogprobGap(
        capture=capture,
        reference=reference,
        tokens=tokens,
        precision=between.precision,
        tolerance=tolerance_of(captures),
        quantized=between.quantized,
        pair=Pair(against, exact, judged),
    )


def _weight_rounding(side: LogprobComparison) -> WeightRounding:
    is_greedy = side.tokens["generation"] == "greedy"
    recipe = replace(side.reference.recipe, weights=side.precision)
    with_rounded_weights = side.output.replay.truth(recipe, side.output.tokens[is_greedy], side.precision)
    engine, exact, in_dtype = side.tokens.loc[is_greedy, ["logprob", "truth", "rounded"]].to_numpy().T
    return WeightRounding(engine, exact, with_rounded_weights, in_dtype)


def _by_scale(reference: Reference, capture: LogprobCapture, against: LogprobCapture, exact: bool) -> LogprobGap:
    captures = (capture, against)
    tables = [listed(side).drop(columns="generation") for side in captures]
    tokens, movement = _aligned(tables, captures), _own_movement(tables[1])

    def assuming(unstated: str) -> LogprobGap:
        precisions, quantized = precisions_of(captures, reference, unstated)
        precision = coarser(*precisions)
        scale = Scale(usual_between(USUAL_IN_LOGPROBS, *precisions), movement, wide_limits(precision))
        return LogprobGap(
            capture=capture,
            reference=reference,
            tokens=tokens.assign(floor=scale.floor),
            precision=precision,
            tolerance=tolerance_of(captures),
            quantized=quantized,
            pair=Pair(against, exact, scale=scale),
        )

    errors = tokens["error"].to_numpy()
    return finest_fitting(DTYPES, assuming, lambda gap: median_fits(errors, gap.typical_floor, gap.limits))


def _own_movement(tokens: pd.DataFrame) -> float | None:
    """The mean gap between an engine's own passes, for those furthest apart. None if no token was scored twice."""
    by_passes = [between_passes(tokens, *passes) for passes in SELF_COMPARISONS.values()]
    means = [gaps.mean() for gaps in by_passes if len(gaps)]
    return float(np.nan_to_num(max(means))) if means else None


def _aligned(tables: Sequence[pd.DataFrame], captures: Sequence[LogprobCapture]) -> pd.DataFrame:
    """Like passes are set against each other. Behind a fork, one side's text meets the other's scores of it."""
    one, other = tables
    if any((side["pass"] == CACHED).any() for side in tables):
        one, other = _with_cached(one), _with_cached(other)
    matched = _own(one).merge(_own(other), on=["pass", *PLACE], suffixes=SUFFIXES)
    parts = [
        matched,
        _unmatched(one, matched).merge(_given(other), on=PLACE, suffixes=SUFFIXES),
        _given(one).merge(_unmatched(other, matched), on=PLACE, suffixes=SUFFIXES),
    ]
    both = pd.concat(parts, ignore_index=True).drop(columns=["chosen_against", "context"])
    if both.empty:
        names = say("{} and {}", *(capture.spec.subject for capture in captures))
        raise InputError(say("{} have no logprob for the same token behind the same tokens. Compare them live.", names))
    return both.assign(truth=both["logprob_against"], error=(both["logprob"] - both["logprob_against"]).abs())


def _own(side: pd.DataFrame) -> pd.DataFrame:
    return side[side["pass"] != GIVEN]


def _given(side: pd.DataFrame) -> pd.DataFrame:
    return side[side["pass"] == GIVEN].drop(columns="pass")


def _unmatched(side: pd.DataFrame, matched: pd.DataFrame) -> pd.DataFrame:
    keys, own = ["pass", *PLACE], _own(side)
    return own[~pd.MultiIndex.from_frame(own[keys]).isin(pd.MultiIndex.from_frame(matched[keys]))]


def _with_cached(side: pd.DataFrame) -> pd.DataFrame:
    """An engine without a prefix cache answers a repeated request as it did the first."""
    if (side["pass"] == CACHED).any():
        return side
    return pd.concat([side, side[side["pass"] == "decode"].assign(**{"pass": CACHED})], ignore_index=True)
