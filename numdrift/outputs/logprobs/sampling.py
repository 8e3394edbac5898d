"""Do a generator's samples follow the settings that the request states, and no others?"""

from __future__ import annotations

from numdrift.causes import sampled
from numdrift.causes.catalogue import cause
from numdrift.measure.frequencies import FALSE_ALARM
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


def unstated_finding(errors: LogprobErrors) -> Finding:
    resolved = errors.capture.settings.get("defaults")
    added = ", ".join(f"{name}={value:g}" for name, value in (resolved or {}).items() if name != "temperature")
    metrics = {"defaults": resolved}
    if "unstated" not in errors.capture.generations:
        return Finding("", "identical", "The engine's defaults add no filter or penalty to a request.", metrics=metrics)
    rule, samples = sampled.Rule(), errors.samples("unstated")
    tally, forks = samples.tally(rule), disagreements(errors, "greedy unstated")
    start = "In a request that states only the temperature"
    if tally.fits and len(forks) <= len(disagreements(errors, "greedy")):
        if not added:
            summary = f"{start}, {tally.draws:,} sampled tokens and the greedy text show no other setting."
            return Finding("", "rounding", summary, metrics=metrics)
        summary = f"{start}, the engine adds {added}; {tally.draws:,} tokens are too few to see the effect."
        found = cause("defaults", "suspected", f"The engine's defaults hold {added}.")
        return Finding("", "inconclusive", summary, "sampler", metrics, [found])

    if tally.fits:
        effect = f"greedy text differs from Hugging Face's at {count(len(forks), 'token')} that are no near ties"
        is_fixed, fitted = not disagreements(errors, "greedy"), ""
    else:
        effect = tally.complaint()
        is_fixed, fitted = errors.samples("stated").tally(rule).fits, sampled.implicit_filter(samples, rule)
    detail = "It is gone once every setting is stated." if is_fixed else "Stating every setting does not fix it."
    if added:
        detail += f" The defaults hold {added}."
    elif fitted:
        detail += f" The tokens fit {fitted}."
    causes = [cause("defaults", "confirmed" if is_fixed else "suspected", detail)] if is_fixed or added else []
    shown_by = "greedy" if tally.fits else "samples"
    return Finding("", "defect", f"{start}, {effect}.", "sampler", {**metrics, "shown_by": shown_by}, causes)
