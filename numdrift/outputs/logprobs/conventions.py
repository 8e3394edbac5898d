"""What an engine means by a sampled token's logprob: before the temperature, after it, or after the filters too."""

from __future__ import annotations

import numpy as np

from numdrift.causes.catalogue import cause
from numdrift.causes.sampled import CONVENTIONS, Rule, Samples
from numdrift.outputs.logprobs.errors import LogprobErrors
from numdrift.records.results import Finding
from numdrift.records.wording import size

IN_USE = ("raw", "tempered", "processed")  # healthy engines report these
VLLM_MODES = {"raw_logprobs": "raw", "processed_logprobs": "processed"}


def _acceptable(errors: LogprobErrors, stated: str) -> tuple[str, ...]:
    """The user's convention, or else the one that the engine says it follows, or else any that is in use."""
    if stated == "tempered" and errors.capture.origin.get("kind") == "hf":
        return ("raw",)  # `generate` has no tempered logprobs, so numdrift itself read the raw ones
    expected = stated or VLLM_MODES.get(str(errors.capture.settings.get("logprobs_mode")))
    return (expected,) if expected else IN_USE


def convention_finding(errors: LogprobErrors, samples: Samples, rule: Rule, stated: str) -> Finding:
    reported, acceptable = errors.sampled_logprobs, _acceptable(errors, stated)
    if broken := int((~np.isfinite(reported)).sum()):
        return Finding("", "defect", f"{broken} of {len(reported)} sampled tokens have no finite logprob.", "sampler")
    # Sampled tokens are rarer than greedy ones, and have larger errors; conventions lie much further apart.
    allowed = max(errors.tolerance or 0, errors.limits.defect * float(errors.tokens["floor"].mean()), 1e-3)
    gaps = {name: float(samples.errors(reported, rule, name).mean()) for name in (*acceptable, *CONVENTIONS)}
    best = min(gaps, key=gaps.__getitem__)
    limit = min(allowed, 2 * gaps[best] + allowed / errors.limits.defect)
    fitting = next((name for name in acceptable if gaps[name] <= limit), None)
    expected = fitting or min(acceptable, key=gaps.__getitem__)
    metrics = {"gap_by_convention": gaps, "expected_convention": expected}
    start = (
        f"At temperature {rule.temperature:g} the logprobs of sampled tokens are {size(gaps[expected])} on average from"
        f" {CONVENTIONS[expected]}"
    )
    if fitting:
        ending = ", as expected." if stated == fitting else "."
        return Finding("", "rounding", start + ending, metrics={**metrics, "convention": fitting})
    if gaps[best] > allowed:
        return Finding("", "defect", f"{start}, and fit no other convention.", "sampler", metrics)
    found = cause(
        "logprob-mode", "confirmed", f"They are {CONVENTIONS[best]}, to within {size(gaps[best])} on average."
    )
    return Finding("", "defect", f"{start}.", "sampler", {**metrics, "convention": best}, [found])


def convention_note(engine: str, finding: Finding, stated: str) -> str:
    """For a healthy engine whose logprobs are not the raw ones, where the user may not know it."""
    convention = finding.metrics.get("convention", "raw")
    if stated or finding.verdict != "rounding" or convention == "raw":
        return ""
    return (
        f"For sampled tokens {engine} reports {CONVENTIONS[convention]}. That is a convention and no fault, but such"
        " values cannot be compared with a trainer's raw logprobs, as the importance ratios here do. To require a"
        f" convention, set `logprob_mode` to `{convention}` or `raw`."
    )
