"""Compare a generator with the reference, and gather the findings of every check."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from numdrift.causes.bias_finding import NO_CHECK
from numdrift.causes.catalogue import cause
from numdrift.causes.explanation import Explanation
from numdrift.compare.comparison import in_float32
from numdrift.compare.logprobs import boundaries
from numdrift.compare.logprobs.capturing import capture_generator
from numdrift.compare.logprobs.chat_logprobs import ANOTHER_PROMPT, chat_finding
from numdrift.compare.logprobs.passes import (
    DECODE_PASSES,
    SELF_COMPARISONS,
    STATES,
    GeneratorComparison,
    between_passes,
    listed,
    sequences_of,
    unanswered,
    why_unavailable,
    written_tokens,
)
from numdrift.compare.logprobs.quantization import cost_of_quantizing, gguf_finding
from numdrift.compare.logprobs.sampling import ABOUT_SAMPLES, SamplingChecks, convention_note
from numdrift.compare.logprobs.searching import find_causes, next_step, with_bias_check
from numdrift.compare.logprobs.state import StateCheck
from numdrift.compare.logprobs.stopping import stop_finding
from numdrift.compare.logprobs.text import Fork, forks_from_reference, greedy_finding
from numdrift.compare.logprobs.token_ids import TokenIdCheck
from numdrift.compare.measurement import Inquiry
from numdrift.compare.setup import setup_of
from numdrift.engines.bench import Bench
from numdrift.engines.logprob_replay import LogprobReplay, TokenSequence, noise_ratio
from numdrift.engines.reference import Reference
from numdrift.engines.spec import EngineSpec
from numdrift.measure.floor import EMULATED
from numdrift.measure.logprobs import importance_figures
from numdrift.measure.patterns import is_impossible
from numdrift.measure.verdict import Limits, judge
from numdrift.method.fit import fit
from numdrift.outputs.logprobs import Logprobs
from numdrift.records.captures import LogprobCapture
from numdrift.records.results import HEALTHY, Cause, Finding, Verdict, unjudged
from numdrift.records.sentences import Public, Sentence, paragraph, say
from numdrift.records.wording import listing, size

EARLIEST_ONSET = 8
LEFT_AS_LOGITS = 0.05  # of the error, if the values are read as logits
TEMPERATURE_LAST = say(
    "By a default of its own, llama.cpp applies the temperature behind top-p and min-p, where transformers applies it"
    " first. numdrift's requests stated that other order, as `samplers`; yours get it only if they do too."
)


def _place_of(sequence: TokenSequence, sequences: list[TokenSequence], same_prompt: list[int]) -> int:
    """Adds it, unless one with its prompt begins with it. Most passes write the same text, which is scored once."""
    for number in same_prompt:
        if sequences[number].ids[: len(sequence.ids)] == sequence.ids:
            return number
    same_prompt.append(len(sequences))
    sequences.append(sequence)
    return same_prompt[-1]


def compare_logprobs(capture: LogprobCapture, reference: Reference, logprob_mode: str = "") -> LogprobComparison:
    setup, tokens = setup_of(capture, reference), listed(capture)
    sequences: list[TokenSequence] = []
    by_prompt: dict[tuple[int, ...], list[int]] = defaultdict(list)
    numbers = np.zeros(len(tokens), int)  # of each token's sequence, since a row has other text in each generation
    for name in tokens["generation"].unique():
        own = (tokens["generation"] == name).to_numpy()
        places = np.array(
            [
                _place_of(one, sequences, by_prompt[tuple(one.ids[: one.start])])
                for one in sequences_of(capture.generations[name])
            ]
        )
        numbers[own] = places[tokens["row"][own] - capture.first_row(name)]
    replay = LogprobReplay(
        reference,
        dict(enumerate(sequences)),
        reference.device_for(setup.device),
        is_search=False,
        independent_tokens=len(tokens.drop_duplicates(["context", "token"])),
    )
    output = Logprobs(replay, tokens.assign(row=numbers), reference.recipe, setup.precisions)
    found = fit(output)
    return LogprobComparison(
        capture=capture,
        reference=reference,
        output=output,
        tokens=output.table(found).assign(row=tokens["row"]),
        precision=found.precision,
        tolerance=capture.spec.get("tolerance"),
        quantized=setup.quantized,
        logprob_mode=logprob_mode,
    )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LogprobComparison(GeneratorComparison):
    """How far a generator's logprobs, greedy text and samples are from the reference's.

    `findings` has one finding for each question, and `finding` is the worst. `table` has a row for each prompt, and
    `tokens` one for each logprob: `truth` is the reference's, and `floor` the reference's own error in that dtype.
    """

    output: Logprobs
    logprob_mode: str = ""  # what sampled tokens' logprobs must be; empty for the engine's own convention
    state_search: Explanation | None = None  # for the cause of a fault that needs some state
    wide: LogprobComparison | Finding | None = None  # a mixture of experts in float32, or why that could not run

    # The logprobs

    def ratio_of(self, errors: pd.Series) -> float:
        return noise_ratio(self.tokens, errors)

    @property
    def impossible(self) -> int:
        return int(is_impossible(self.counted["logprob"].to_numpy()).sum())

    @property
    def is_decode(self) -> pd.Series:
        return self.tokens["pass"].isin(DECODE_PASSES)

    def gaps(self, one: str, other: str) -> pd.Series:
        """Between two passes of the engine, for the same token in the same context."""
        return between_passes(self.tokens, one, other)

    @cached_property
    def counted(self) -> pd.DataFrame:
        """State and the chat endpoint have findings of their own."""
        return self.tokens[~self.tokens["generation"].isin([*STATES, "chat"])]

    @cached_property
    def right_parts(self) -> list[str]:
        """Of prefill and decode."""
        return [
            name for name, errors in self.parts.items() if self.verdict_on(self.tokens.loc[errors.index]) in HEALTHY
        ]

    def verdict_on(self, part: pd.DataFrame, ratio: float | None = None) -> Verdict:
        """On some of the tokens."""
        is_broken = not np.isfinite(part["error"]).all() or bool(is_impossible(part["logprob"].to_numpy()).any())
        return judge(
            self.ratio_of(part["error"]) if ratio is None else ratio,
            self.limits,
            error=part["error"].max(),
            tolerance=self.tolerance,
            quantized=self.quantized,
            broken=is_broken,
        )

    @property
    def blind_spot(self) -> Sentence:
        return say(
            "A mean error smaller than {} would not show, nor one below {} in one rare token.",
            size(self.smallest_visible_error),
            size(2 * self.limits.rounding * self.tokens["floor"].max()),
        )

    @property
    def _not_reached(self) -> dict[str, int]:
        longest = max(map(len, self.capture.main_sequences))
        return boundaries.not_reached(longest, self.reference, self.capture.settings)

    @property
    def remarks(self) -> list[Sentence]:
        if self.gap_verdict in HEALTHY:
            remarks = [self.about_quantization, boundaries.in_words(self._not_reached, "prompt")]
        else:
            remarks = [self._affected_parts(), self._onset(), self.about_quantization]
        if reason := why_unavailable(self.capture, "prefill"):
            remarks.append(say("Prompt logprobs were not checked: {}", reason))
        return remarks

    @cached_property
    def _quantization_cost(self) -> dict[str, float]:
        return cost_of_quantizing(self.output, self.counted, self.precision)

    @property
    def about_quantization(self) -> Sentence:
        if not self._quantization_cost:
            return super().about_quantization
        return say(
            "The reference has the quantized weights{}, so that is what the engine adds. Quantizing the weights costs"
            " {} on average and {} at most, against the original ones.",
            say(" and counts quantized activations as rounding")
            if self.reference.quantizes_activations
            else Sentence(),
            *map(size, self._quantization_cost.values()),
        )

    @property
    def _of_another_file(self) -> Finding | None:
        """Releases of llama.cpp count the bytes differently, so this only explains logprobs that are off."""
        served, own = self.settings.get("weight_bytes"), self.reference.facts["quantization"].get("bytes")
        if not (served and own and served != own) or self.gap_verdict in HEALTHY:
            return None
        problem = say(
            "The server has another file than `gguf`: its tensors take {:,} bytes, and not {:,}.", served, own
        )
        return unjudged(Sentence(), say("{} Name the file that it has loaded.", problem))

    @property
    def how_to_judge_quantized(self) -> Sentence:
        if self.settings.get("quantization") == "gguf":
            return say("To have it judged, name the server's file with `-p gguf FILE`.")
        return say("To have it judged, name the quantized checkpoint as the model, or set `tolerance`.")

    def _affected_parts(self) -> Sentence:
        if self.is_decode.nunique() < 2:
            return Sentence()
        if self.right_parts == ["prefill"]:
            return say("Decode is affected; prefill is within its limit.")
        if self.right_parts == ["decode"]:
            return say("Prefill is affected; decode is within its limit.")
        if self.right_parts:
            return Sentence()
        return say("Both prefill and decode are affected.")

    def _onset(self) -> Sentence:
        """A late start points to a window, a chunk, or the end of a table."""
        tokens = self.counted
        first = tokens["position"][~(tokens["error"] <= self.limits.defect * tokens["floor"].max())].min()
        if self.gap_verdict != "defect" or not first >= EARLIEST_ONSET:
            return Sentence()
        if not self.ratio_of(tokens["error"][tokens["position"] < first]) <= self.limits.rounding:
            return Sentence()
        onset = say("The first {:,.0f} tokens of every sequence are right.", first)
        sizes = boundaries.boundaries(self.reference.model.config, self.settings)
        edges = [say("{} ({:,} tokens)", Public(name), size) for name, size in sizes.items() if 0 <= first - size <= 2]
        return say("{} That is the end of {}.", onset, listing(edges)) if edges else onset

    @property
    def metrics(self) -> dict[str, Any]:
        metrics = super().metrics | {
            "ratio_by_pass": {str(name): self.ratio_of(own["error"]) for name, own in self.tokens.groupby("pass")},
            "importance": self.importance,
            "not_reached": self._not_reached,
            **self._quantization_cost,
        }
        for name, passes in SELF_COMPARISONS.items():
            if len(gaps := self.gaps(*passes)):
                metrics[name] = gaps.max()
        if self.gap_verdict not in HEALTHY and self.mean_error <= self.smallest_visible_error:
            metrics["shown_by"] = "bias" if self.bias.matters else "single tokens"
        return metrics

    @cached_property
    def _gives_logits(self) -> bool:
        """A logit also carries the error that all of a position's logits share, which normalizing removes."""
        if self.gap_verdict != "defect":
            return False
        compared = (self.is_decode if self.is_decode.any() else ~self.is_decode) & self.tokens.index.isin(
            self.counted.index
        )
        recipe, tokens = replace(self.reference.recipe, as_logits=True), self.output.tokens[compared]
        left = (tokens["logprob"] - self.output.replay.truth(recipe, tokens, self.precision)).abs()
        return bool(left.mean() < LEFT_AS_LOGITS * self.tokens["error"][compared].mean())

    @property
    def _guesses_the_prompts(self) -> bool:
        """The server has answered only conversations, and has told no ids of them."""
        capture = self.capture
        return "ids as a prompt" in capture.unavailable and not any(type(own.ids) is list for own in capture.exchanges)

    def _logprobs_finding(self) -> Finding:
        sentences, metrics = [self.summary], self.metrics
        causes: list[Cause] = self.precision_causes
        where = None
        if self._gives_logits:
            detail = say("The values are the model's logits, not its logprobs.")
            causes, where = [cause("logprob-mode", "confirmed", detail)], "sampler"
        else:
            causes, where = self.causes or causes, self.search.where if self.search else None
            sentences += self.about_causes
        is_open = self.gap_verdict not in HEALTHY and not any(own.evidence == "confirmed" for own in causes)
        if is_open and self._guesses_the_prompts:
            causes = [ANOTHER_PROMPT]
        if is_open and not self.quantized:
            metrics["next_notebook"], advice = next_step(self)
            sentences.append(advice)
        return Finding(Sentence(), self.gap_verdict, paragraph(*sentences), where, metrics, causes)

    # Greedy text and samples

    def _replay_of(self, name: str) -> LogprobReplay:
        sequences = dict(enumerate(sequences_of(self.capture.generations[name])))
        own = self.output.replay
        return replace(own, sequences=sequences, shared_sample=own.sample, exact=own.sample.exact_for(self.precision))

    @property
    def _likely_floor(self) -> float:
        """The worst floor among likely tokens. A prompt's unlikely ones have larger errors, and decide nothing."""
        return float(self.tokens["floor"][self.is_decode].max())

    @property
    def tie_margin(self) -> float:
        """Rounding can swap two likely tokens that are this close."""
        return 2 * self.tolerance if self.tolerance else self.limits.rounding * self._likely_floor

    def forks(self) -> list[list[Fork]]:
        """By prompt, every step at which the engine's greedy token is not the reference's, given the engine's text."""
        return forks_from_reference(
            self.capture.generations["greedy"], self._replay_of("greedy"), self.reference.recipe
        )

    def verdict_on_fork(self, margin: float) -> Verdict:
        ratio = margin / self.tie_margin if self.tolerance or not self.without_floor else np.nan
        return judge(ratio, Limits(1, 1), quantized=self.quantized and not self.tolerance)

    def _about_samples(self, logprobs: Finding) -> dict[str, Finding]:
        if logprobs.verdict not in HEALTHY and logprobs.where != "sampler":
            reason = say("The logprobs themselves are off, so the expected distribution of samples is not known.")
            return dict.fromkeys(ABOUT_SAMPLES, Finding(Sentence(), "not-run", reason))
        return self._sampling_checks.findings(self.logprob_mode)

    @property
    def _sampling_checks(self) -> SamplingChecks:
        return SamplingChecks(
            capture=self.capture,
            reference=self.reference,
            replay_of=self._replay_of,
            limits=self.limits,
            floor=self.typical_floor,
            tolerance=self.tolerance,
            slack=self.tolerance or self._likely_floor * (self.limits.rounding if self.precision == "float32" else 1),
            tie_margin=self.tie_margin,
        )

    @cached_property
    def importance(self) -> dict[str, dict[str, float]]:
        """What a trainer would see that is transformers in the engine's dtype, scoring whole sequences."""
        if not (generation := self.capture.generations.get("sampled")):
            return {}
        start, precision = len(generation.prompts[0]), "float32" if self.precision in EMULATED else self.precision
        sampled = written_tokens(generation)
        replay = self._replay_of("sampled")
        trainer = replay.values(self.reference.recipe, sampled, precision)
        request = {"sequences": generation.sequences, "start": start, "precision": precision, "device": replay.device}
        itself = self.reference.cached("stepwise", **request).arrays["logprobs"]
        return {
            "engine": importance_figures(trainer, sampled["logprob"].to_numpy()),
            "transformers": importance_figures(trainer, itself),
        }

    # All findings

    @cached_property
    def _token_ids(self) -> TokenIdCheck:
        return TokenIdCheck(self.capture, self.reference)

    @cached_property
    def state(self) -> StateCheck:
        return StateCheck(self)

    def _state_finding(self) -> Finding:
        has_draws = "drafted samples" in self.capture.generations and self.gap_verdict in HEALTHY
        drawn = self._sampling_checks.distribution_of("drafted samples") if has_draws else None
        return self.state.finding(drawn, self.state_search)

    def _answers(self) -> list[Finding]:
        if mistake := self._of_another_file:
            return [self._about("logprobs", mistake)]
        answers = {"logprobs": self._logprobs_finding()}
        if self.is_decode.any():
            greedy = self.capture.generations["greedy"]
            answers |= self._token_ids.findings
            answers["greedy text"] = greedy_finding(
                greedy, self.forks(), self.reference, self.other, self.tie_margin, self.verdict_on_fork
            )
        if "sampled" in self.capture.generations:
            answers |= self._about_samples(answers["logprobs"])
        if "chat" in self.capture.generations:
            answers["chat logprobs"] = chat_finding(self)
        if self.capture.stops:
            answers["end of text"] = stop_finding(self.capture, self.reference)
        if self.capture.generations.keys() & STATES:
            answers["state"] = self._state_finding()
        if self.reference.model.source.gguf:
            answers["GGUF file"] = gguf_finding(self.reference)
        answers |= unanswered(self.capture)
        if isinstance(self.wide, Finding):
            answers["float32"] = self.wide
        findings = [
            self._about(question, replace(answer, causes=self.advised(answer.causes)))
            for question, answer in answers.items()
        ]
        if isinstance(self.wide, LogprobComparison):
            findings.append(replace(self.wide.findings[0], subject=say("{} / float32", self.subject)))
        return findings

    @property
    def warnings(self) -> list[Sentence]:
        mode = self.answer("logprob mode")
        note = convention_note(self.name, mode) if mode and not self.logprob_mode else None
        order = TEMPERATURE_LAST if self.settings.get("temperature_last") and self.answer("sampling") else None
        return [*filter(None, (note, order)), *(self._token_ids.warnings if self.capture.exchanges else [])]

    def evidence_for(self, finding: Finding) -> LogprobComparison:
        """The comparison that one of the `findings` rests on."""
        is_wide = finding.subject == self.findings[-1].subject
        return self.wide if is_wide and isinstance(self.wide, LogprobComparison) else self

    # Diagnosis

    @property
    def searches(self) -> dict[Sentence, Explanation]:
        """By subject, as `figures.changes_tried` and `tables.changes_tried` take them."""
        own = {self.subject: self.search} if self.search else {}
        own |= {say("{} / state", self.subject): self.state_search} if self.state_search else {}
        return own | self.wide.searches if isinstance(self.wide, LogprobComparison) else own

    def diagnosed(self, inquiry: Inquiry) -> LogprobComparison:
        """With a search for causes, where the logprobs are wrong and no cause is known yet.

        Near ties between experts raise the floor of half precision far, so such an engine also runs in float32.
        """
        if self.is_in_doubt:  # a cause would be a difference from what may be another model
            return self
        wide, search = self.wide, self.search
        if self.reference.facts["has_experts"] and self.gap_verdict != "defect" and not wide:
            wide = in_float32(inquiry.bench, self, lambda spec: self._asked_again(inquiry.bench, spec))
            if isinstance(wide, LogprobComparison):
                wide = wide.diagnosed(inquiry)
        if not search and self._needs_a_search:
            search = find_causes(self, inquiry.bench)
        of_state = self.state_search
        if not of_state and self.capture.generations.keys() & STATES:
            of_state = self.state.explained()
        found = self
        if not (wide is self.wide and search is self.search and of_state is self.state_search):
            found = replace(self, wide=wide, search=search, state_search=of_state)
        return with_bias_check(found, inquiry.bias_tokens)

    def _asked_again(self, bench: Bench, spec: EngineSpec) -> LogprobComparison:
        own = self.capture
        capture = capture_generator(bench, spec, own.inputs, own.asked, like=own, samples=False)
        return compare_logprobs(capture, self.reference)

    @property
    def is_explained_without_search(self) -> bool:
        """A quantized engine differs by design."""
        return bool(self._gives_logits or self.quantized or self._of_another_file)

    @property
    def _needs_a_search(self) -> bool:
        if self.gap_verdict in HEALTHY or self.bias is not NO_CHECK or self.is_explained_without_search:
            return False
        return bool(self.not_finite or np.isfinite(self.ratio))
