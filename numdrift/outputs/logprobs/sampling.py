"""Do a generator's samples follow the settings that the request states, and no others but the model's own?"""

from __future__ import annotations

from dataclasses import dataclass

from numdrift.causes import sampled
from numdrift.causes.catalogue import cause
from numdrift.measure.frequencies import FALSE_ALARM, Tally
from numdrift.outputs.logprobs.defaults import added_to_a_request, in_words, readings_of, shipped_defaults
from numdrift.outputs.logprobs.errors import LogprobErrors
from numdrift.outputs.logprobs.findings import disagreements
from numdrift.records.results import Finding
from numdrift.records.wording import count


def sampling_finding(samples: sampled.Samples, rule: sampled.Rule) -> Finding:
    tally = samples.tally(rule)
    settings = f"temperature {rule.temperature:g}, top-k {rule.top_k or 'off'} and top-p {rule.top_p:g}"
    metrics = {
        "draws": tally.draws,
        "counted": tally.counted,
        "outside": tally.outside,
        "p_value": tally.p_value,
        "false_alarm_rate": FALSE_ALARM,
    }
    if tally.fits:
        summary = (
            f"{tally.draws:,} tokens sampled with {settings} fit the expected distribution (p = {tally.p_value:.2g};"
            f" the test fails below {FALSE_ALARM:g})."
        )
        return Finding("", "rounding", summary, metrics=metrics)
    causes = sampled.sampling_causes(samples, rule)
    return Finding("", "defect", f"With {settings}, {tally.complaint()}.", "sampler", metrics, causes)


@dataclass(frozen=True)
class _Reading:
    """How well a request that states only the temperature follows these `defaults`."""

    defaults: dict[str, float]
    tally: Tally
    forks: int  # of greedy text, beyond those of a request that states everything

    @classmethod
    def of(cls, errors: LogprobErrors, defaults: dict[str, float]) -> _Reading:
        tally = errors.samples("unstated", defaults).tally(sampled.Rule.of({"temperature": 1.0, **defaults}))
        forks = len(disagreements(errors, "greedy unstated", defaults)) - len(disagreements(errors, "greedy"))
        return cls(defaults, tally, max(forks, 0))

    @property
    def fits(self) -> bool:
        return self.tally.fits and not self.forks


def _best_reading(errors: LogprobErrors, shipped: dict[str, float]) -> _Reading:
    tried = []
    for defaults in readings_of(shipped):
        tried.append(_Reading.of(errors, defaults))
        if tried[-1].fits:
            return tried[-1]
    return min(tried, key=lambda reading: (not reading.tally.fits, reading.tally.outside, -reading.tally.p_value))


def unstated_finding(errors: LogprobErrors) -> Finding:
    resolved = errors.capture.settings.get("defaults")
    metrics = {"defaults": resolved}
    if "unstated" not in errors.capture.generations:
        return Finding("", "identical", "The engine's defaults add no filter or penalty to a request.", metrics=metrics)
    shipped = shipped_defaults(errors.reference.model)
    foreign = {name: value for name, value in added_to_a_request(resolved or {}).items() if shipped.get(name) != value}
    reading, start = _best_reading(errors, shipped), "In a request that states only the temperature"
    tally = reading.tally
    if not reading.fits:
        return _other_defaults(errors, reading, foreign, shipped)
    if foreign:
        summary = f"{start}, the engine adds {in_words(foreign)}; {tally.draws:,} tokens are too few to see the effect."
        return Finding(
            "", "inconclusive", summary, "sampler", metrics, [cause("defaults", "suspected", _held(foreign))]
        )
    seen = f"{start}, {tally.draws:,} sampled tokens and the greedy text"
    if reading.defaults:
        summary = f"{seen} fit the model's own defaults ({in_words(reading.defaults)}), and show no other setting."
    elif shipped:
        summary = f"{seen} show no other setting. The model's own defaults ({in_words(shipped)}) are not applied."
    else:
        summary = f"{seen} show no other setting."
    return Finding("", "rounding", summary, metrics=metrics)


def _held(foreign: dict[str, float]) -> str:
    return f"The engine's defaults hold {in_words(foreign)}, which the model does not ask for."


def _other_defaults(
    errors: LogprobErrors, reading: _Reading, foreign: dict[str, float], shipped: dict[str, float]
) -> Finding:
    """For a request that follows neither its own settings nor the model's defaults."""
    rule, fitted = sampled.Rule(), ""
    if reading.tally.fits:
        effect = f"greedy text differs from Hugging Face's at {count(reading.forks, 'token')} that are no near ties"
        is_fixed = not disagreements(errors, "greedy")
    else:
        effect, is_fixed = reading.tally.complaint(), errors.samples("stated").tally(rule).fits
        fitted = "" if foreign else sampled.implicit_filter(errors.samples("unstated"), rule)
    summary = f"In a request that states only the temperature, {effect}."
    if shipped:
        summary += f" The model's own defaults ({in_words(shipped)}) do not explain that."
    detail = "It is gone once every setting is stated." if is_fixed else "Stating every setting does not fix it."
    if foreign:
        detail += f" {_held(foreign)}"
    elif fitted:
        detail += f" The tokens fit {fitted}."
    causes = [cause("defaults", "confirmed" if is_fixed else "suspected", detail)] if is_fixed or foreign else []
    shown_by = "greedy" if reading.tally.fits else "samples"
    metrics = {"defaults": errors.capture.settings.get("defaults"), "shown_by": shown_by}
    return Finding("", "defect", summary, "sampler", metrics, causes)
