"""Do a generator's samples follow the settings that the request states, and no others but the model's own?

And what does the engine mean by a sampled token's logprob: before the temperature, after it, or after the filters too?
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from numdrift.causes.catalogue import cause
from numdrift.causes.sampled import CONVENTIONS, Rule, Samples, implicit_filter, sampling_causes
from numdrift.compare.logprobs.text import forks_from_reference
from numdrift.engines.kinds import made_by
from numdrift.engines.logprob_replay import LogprobReplay
from numdrift.engines.reference import Reference
from numdrift.inputs.declared import read_json
from numdrift.inputs.model import Model, locate
from numdrift.measure.statistics import FALSE_ALARM, Tally
from numdrift.measure.verdict import Limits
from numdrift.protocol.capture import UNKNOWN_TO_TRANSFORMERS, active
from numdrift.protocol.recipe import Recipe
from numdrift.records.captures import LogprobCapture
from numdrift.records.results import Cause, Finding
from numdrift.records.sentences import Public, Sentence, paragraph, say
from numdrift.records.wording import code, count, size

ABOUT_SAMPLES = ("logprob mode", "sampling", "unstated settings")
LOGPROB_MODES = ("raw", "tempered", "processed")  # the conventions that healthy engines follow
PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
DEFAULTS_FILE = "generation_config.json"
CLOSEST_CONVENTIONS = 1e-3  # a mean error that is always allowed
Defaults = dict[str, float]


def generation_config(model: Model) -> dict[str, Any]:
    """Older models have its fields in config.json."""
    folder, _ = locate(model.source, [DEFAULTS_FILE])
    return read_json(folder / DEFAULTS_FILE) or model.config


def shipped_defaults(model: Model) -> Defaults:
    """An engine may apply them to a request, or not."""
    return _added_to_a_request(generation_config(model))


def _added_to_a_request(defaults: Defaults) -> Defaults:
    """Those that change what is sampled. numdrift's requests always state the temperature."""
    return {name: value for name, value in active(defaults).items() if name != "temperature"}


def _listed(defaults: Defaults) -> Sentence:
    return say(", ").join(say("{}={:g}", Public(name), value) for name, value in defaults.items())


@dataclass(frozen=True)
class DefaultsTried:
    """How well a request that states only the temperature follows these `defaults`."""

    defaults: Defaults
    tally: Tally
    forks: int  # of greedy text, beyond those of a request that states everything

    @property
    def fits(self) -> bool:
        return self.tally.fits and not self.forks


@dataclass(frozen=True, kw_only=True)
class SamplingChecks:
    """For an engine whose logprobs are right, so that the reference tells what it should draw."""

    capture: LogprobCapture
    reference: Reference
    replay_of: Callable[[str], LogprobReplay]  # by the name of a generation
    limits: Limits
    floor: float  # the mean rounding error of a logprob
    tolerance: float | None
    slack: float  # how far rounding may move one likely token's logprob
    tie_margin: float

    def findings(self, logprob_mode: str) -> dict[str, Finding]:
        samples, rule = self._samples("sampled", {}), Rule.of(self.capture.generations["sampled"].settings)
        found = {
            "logprob mode": self._convention(samples, rule, logprob_mode),
            "sampling": _distribution(samples, rule),
        }
        del samples  # a vocabulary for each token
        return found | {"unstated settings": self._unstated_settings()}

    def distribution_of(self, name: str) -> Finding:
        return _distribution(self._samples(name, {}), Rule.of(self.capture.generations[name].settings))

    def _with_penalties(self, defaults: Defaults) -> Recipe:
        penalties: dict[str, Any] = {name: defaults[name] for name in PENALTIES if defaults.get(name)}
        return replace(self.reference.recipe, **penalties)

    def _samples(self, name: str, defaults: Defaults) -> Samples:
        logits = self.replay_of(name).whole_logits(self._with_penalties(defaults))
        tokens = np.array([token for written in self.capture.generations[name].rows for token in written.tokens])
        return Samples(logits, tokens.clip(0, logits.shape[1] - 1), self.slack)

    def _disagreements(self, name: str, defaults: Defaults) -> int:
        """The forks of greedy text that neither rounding nor the penalties among `defaults` can explain."""
        generation = self.capture.generations[name]
        forks = forks_from_reference(generation, self.replay_of(name), self._with_penalties(defaults))
        return sum(fork.margin > self.tie_margin for own in forks for fork in own)

    def _convention(self, samples: Samples, rule: Rule, stated: str) -> Finding:
        """Against the user's convention, or else the one that the engine says it follows, or else any in use."""
        rows = self.capture.generations["sampled"].rows
        reported = np.array([logprob for written in rows for logprob in written.logprobs], float)
        if broken := int((~np.isfinite(reported)).sum()):
            summary = say("{} of {} sampled tokens have no finite logprob.", broken, len(reported))
            return Finding(Sentence(), "defect", summary, "sampler")
        known = made_by(self.capture.origin).logprob_convention(stated, self.capture.settings)
        acceptable = (known,) if known else LOGPROB_MODES
        # Sampled tokens are rarer than greedy ones, and have larger errors; conventions lie much further apart.
        allowed = max(self.tolerance or 0, self.limits.defect * self.floor, CLOSEST_CONVENTIONS)
        gaps = {name: float(samples.errors(reported, rule, name).mean()) for name in (*acceptable, *CONVENTIONS)}
        best = min(gaps, key=gaps.__getitem__)
        limit = min(allowed, 2 * gaps[best] + allowed / self.limits.defect)
        fitting = next((name for name in acceptable if gaps[name] <= limit), None)
        expected = fitting or min(acceptable, key=gaps.__getitem__)
        metrics = {"gap_by_convention": gaps, "expected_convention": expected}
        start = say(
            "At temperature {:g} the logprobs of sampled tokens are {} on average from {}",
            rule.temperature,
            size(gaps[expected]),
            Public(CONVENTIONS[expected]),
        )
        if fitting:
            summary = say("{}, as expected.", start) if stated == fitting else say("{}.", start)
            return Finding(Sentence(), "rounding", summary, metrics={**metrics, "convention": fitting})
        if gaps[best] > allowed:
            return Finding(Sentence(), "defect", say("{}, and fit no other convention.", start), "sampler", metrics)
        detail = say("They are {}, to within {} on average.", Public(CONVENTIONS[best]), size(gaps[best]))
        found = cause("logprob-mode", "confirmed", detail)
        return Finding(Sentence(), "defect", say("{}.", start), "sampler", {**metrics, "convention": best}, [found])

    def _closest_defaults(self, shipped: Defaults) -> DefaultsTried:
        """Healthy engines apply all of a model's defaults, those that transformers knows, or none."""
        known = {name: value for name, value in shipped.items() if name not in UNKNOWN_TO_TRANSFORMERS}
        tried: list[DefaultsTried] = []
        for defaults in (shipped, known, {}):
            if any(defaults == earlier.defaults for earlier in tried):
                continue
            tally = self._samples("unstated", defaults).tally(Rule.of({"temperature": 1.0, **defaults}))
            forks = self._disagreements("greedy unstated", defaults) - self._disagreements("greedy", {})
            tried.append(DefaultsTried(defaults, tally, max(forks, 0)))
            if tried[-1].fits:
                return tried[-1]
        return min(tried, key=lambda each: (not each.tally.fits, each.tally.outside, -each.tally.p_value))

    def _unstated_settings(self) -> Finding:
        resolved = self.capture.settings.get("defaults")
        metrics = {"defaults": resolved}
        if "unstated" not in self.capture.generations:
            summary = say("The engine's defaults add no filter or penalty to a request.")
            return Finding(Sentence(), "identical", summary, metrics=metrics)
        shipped = shipped_defaults(self.reference.model)
        added = _added_to_a_request(resolved or {})
        foreign = {name: value for name, value in added.items() if shipped.get(name) != value}
        closest, start = self._closest_defaults(shipped), say("In a request that states only the temperature")
        if not closest.fits:
            effect, causes = self._other_defaults(closest, foreign)
            summary = say("{}, {}.", start, effect)
            if shipped:
                summary = say("{} The model's own defaults ({}) do not explain that.", summary, _listed(shipped))
            shown_by = "greedy" if closest.tally.fits else "samples"
            return Finding(Sentence(), "defect", summary, "sampler", {**metrics, "shown_by": shown_by}, causes)
        draws = closest.tally.draws
        if foreign:
            summary = say(
                "{}, the engine adds {}; {:,} tokens are too few to see the effect.", start, _listed(foreign), draws
            )
            suspected = cause("defaults", "suspected", _held(foreign))
            return Finding(Sentence(), "inconclusive", summary, "sampler", metrics, [suspected])
        seen = say("{}, {:,} sampled tokens and the greedy text", start, draws)
        if closest.defaults:
            applied = _listed(closest.defaults)
            summary = say("{} fit the model's own defaults ({}), and show no other setting.", seen, applied)
        elif shipped:
            summary = say(
                "{} show no other setting. The model's own defaults ({}) are not applied.", seen, _listed(shipped)
            )
        else:
            summary = say("{} show no other setting.", seen)
        return Finding(Sentence(), "rounding", summary, metrics=metrics)

    def _other_defaults(self, closest: DefaultsTried, foreign: Defaults) -> tuple[Sentence, list[Cause]]:
        """What shows that a request follows neither its own settings nor the model's defaults, and the cause."""
        if closest.tally.fits:
            forks = count(closest.forks, "token")
            effect = say("greedy text differs from Hugging Face's at {} that are no near ties", forks)
            is_fixed = not self._disagreements("greedy", {})
        else:
            effect, is_fixed = closest.tally.complaint(), self._samples("stated", {}).tally(Rule()).fits
        if not (is_fixed or foreign):
            return effect, []
        if is_fixed:
            detail = say("It is gone once every setting is stated.")
        else:
            detail = say("Stating every setting does not fix it.")
        if foreign:
            detail = paragraph(detail, _held(foreign))
        elif not closest.tally.fits and (fitted := implicit_filter(self._samples("unstated", {}), Rule())):
            detail = paragraph(detail, say("The tokens fit {}.", fitted))
        return effect, [cause("defaults", "confirmed" if is_fixed else "suspected", detail)]


def _held(foreign: Defaults) -> Sentence:
    return say("The engine's defaults hold {}, which the model does not ask for.", _listed(foreign))


def _distribution(samples: Samples, rule: Rule) -> Finding:
    tally, top_k = samples.tally(rule), rule.top_k or say("off")
    settings = say("temperature {:g}, top-k {} and top-p {:g}", rule.temperature, top_k, rule.top_p)
    metrics = {
        "draws": tally.draws,
        "counted": tally.counted,
        "outside": tally.outside,
        "p_value": tally.p_value,
        "false_alarm_rate": FALSE_ALARM,
    }
    if not tally.fits:
        summary = say("With {}, {}.", settings, tally.complaint())
        return Finding(Sentence(), "defect", summary, "sampler", metrics, sampling_causes(samples, rule))
    summary = say(
        "{draws:,} tokens sampled with {settings} fit the expected distribution (p = {p_value:.2g}; the test fails"
        " below {limit:g}).",
        draws=tally.draws,
        settings=settings,
        p_value=tally.p_value,
        limit=FALSE_ALARM,
    )
    return Finding(Sentence(), "rounding", summary, metrics=metrics)


def convention_note(engine: Sentence, finding: Finding) -> Sentence | None:
    """For a healthy engine whose logprobs are not the raw ones, which the user may not know."""
    convention = finding.metrics.get("convention", "raw")
    if finding.verdict != "rounding" or convention == "raw":
        return None
    return say(
        "For sampled tokens {} reports {}. That is a convention and no fault, but such values cannot be compared with a"
        " trainer's raw logprobs, as the importance ratios here do. To require a convention, set `logprob_mode` to {}"
        " or `raw`.",
        engine,
        Public(CONVENTIONS[convention]),
        code(convention),
    )
