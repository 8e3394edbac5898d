"""The findings about one generator. Each answers one question."""

from __future__ import annotations

import numpy as np

from numdrift.causes import sampled
from numdrift.causes.catalogue import cause, with_advice
from numdrift.causes.tokens import special_token_change
from numdrift.measure.floor import EMULATED
from numdrift.measure.frequencies import FALSE_ALARM
from numdrift.protocol.channel import unpack_rows
from numdrift.records.results import Finding, Verdict
from numdrift.records.spec import QUANTIZED
from numdrift.records.wording import count, listing, size, times
from numdrift.studies.judging import named_floor, software_of, stated_dtype
from numdrift.studies.logprob_conventions import convention_finding
from numdrift.studies.logprob_judging import Aligned, Fork

COMPARISONS = {
    "alone_against_batched": ("decode, alone", "decode"),
    "prefill_against_decode": ("prefill", "decode"),
}


def findings_of(aligned: Aligned, expected_mode: str) -> list[Finding]:
    """`expected_mode` is empty where the user stated none."""
    logprobs = _logprobs(aligned)
    found = {"logprobs": logprobs, "token ids": _token_ids(aligned), "greedy text": _greedy(aligned)}
    if logprobs.verdict in ("defect", "inconclusive") and not logprobs.causes:
        reason = "The logits themselves are off, so the expected distribution is not known."
        found |= {name: Finding("", "not-run", reason) for name in ("logprob mode", "sampling", "unstated settings")}
    else:
        samples = aligned.samples("sampled")
        rule = sampled.Rule.of(aligned.capture.generations["sampled"].settings)
        found["logprob mode"] = convention_finding(aligned, samples, rule, expected_mode)
        found["sampling"] = _sampling(samples, rule)
        del samples  # a vocabulary for each token
        found["unstated settings"] = _unstated(aligned)
    for name, finding in found.items():
        finding.subject = f"{aligned.spec.subject} / {name}"
        finding.causes = with_advice(finding.causes, software_of(aligned.capture))
        finding.where = finding.where or ("sampler" if finding.causes and name != "token ids" else None)
    if recorded := aligned.capture.origin.get("recorded"):
        logprobs.summary += f" (From a capture recorded on {recorded}.)"
    return list(found.values())


def _verdict(aligned: Aligned, errors: np.ndarray) -> Verdict:
    if not np.isfinite(errors).all():
        return "defect"
    if tolerance := aligned.spec.get("tolerance"):
        return "rounding" if errors.max() <= tolerance else "defect"
    ratio, settings = aligned.ratio(errors), aligned.capture.settings
    verdict = "inconclusive" if np.isnan(ratio) else aligned.limits.verdict(ratio)
    quantized = settings.get("quantization") or settings.get("dtype") in QUANTIZED
    return "inconclusive" if quantized and verdict == "defect" else verdict


def _logprobs(aligned: Aligned) -> Finding:
    tokens, precision = aligned.tokens, aligned.precision
    errors, floor = tokens["error"].to_numpy(), tokens["floor"].to_numpy()
    by_pass = {str(name): aligned.ratio(group["error"]) for name, group in tokens.groupby("pass")}
    decode = tokens["pass"].str.startswith("decode")
    rank = ["rounding", "inconclusive", "defect"]
    verdict = max((_verdict(aligned, errors[part]) for part in (decode, ~decode) if part.any()), key=rank.index)
    ratio = float(np.fmax(aligned.ratio(errors[decode]), aligned.ratio(errors[~decode])))
    metrics = {
        "noise_ratio": ratio,
        "ratio_by_pass": by_pass,
        "mean_error": np.nanmean(errors),
        "max_error": np.nanmax(errors),
        "floor": floor.mean(),
        "floor_dtype": precision,
        "smallest_visible_error": aligned.limits.rounding * floor.mean(),
        "logprobs": len(errors),
        "importance": aligned.importance,
    }
    summary = (
        f"Over {count(len(errors), 'logprob')} the error is {times(ratio)} {named_floor(precision)} "
        f"(mean {size(metrics['mean_error'])} nats, worst {size(metrics['max_error'])})"
    )
    if broken := int((~np.isfinite(errors)).sum()):
        summary = f"{broken} of {count(len(errors), 'logprob')} are not finite"
    elif tolerance := aligned.spec.get("tolerance"):
        summary += f", {'within' if verdict == 'rounding' else 'above'} your tolerance of {size(tolerance)}"
    elif verdict == "rounding":
        summary += f"; a mean error below {size(metrics['smallest_visible_error'])} would not show"
    else:
        summary += "; by pass: " + listing([f"{name} {times(value)}" for name, value in by_pass.items()])
    if verdict == "defect" and not broken:
        mean, worst = size(metrics["mean_error"]), size(metrics["max_error"])
        summary = f"Logprobs differ from Hugging Face's by {mean} on average, and by up to {worst}. {summary}"
    summary += "." if stated_dtype(aligned.capture) else ". No dtype was stated, so the finest floor that fits is used."
    for name, passes in COMPARISONS.items():
        if len(gaps := aligned.gaps(*passes)):
            metrics[name] = gaps.max()
            summary += (
                f" {name.replace('_', ' ').capitalize()}:"
                f" {f'up to {size(gaps.max())}' if gaps.any() else 'the same bits'}."
            )
    if "prefill" in aligned.capture.unavailable:
        summary += f" Prompt logprobs were not checked: {aligned.capture.unavailable['prefill']}"
    finding = Finding("", verdict, summary, metrics=metrics)
    as_logits = (tokens["logprob"] - tokens["truth"] - tokens["log_total"]).abs()
    # A logit also carries the error that all of a row's logits share, which normalizing removes.
    if verdict == "defect" and as_logits[decode].mean() < 0.05 * errors[decode].mean():
        finding.causes = [cause("logprob-mode", "confirmed", "The values are the truth's logits, not its logprobs.")]
    elif precision in EMULATED and verdict == "rounding":
        finding.causes = [cause("precision", "suspected", f"The error fits {named_floor(precision)}, not float32's.")]
    return finding


def _token_ids(aligned: Aligned) -> Finding:
    capture, reference = aligned.capture, aligned.reference
    compared, only_counts = [], False
    for name, rows in capture.token_ids.items():
        reply = reference.cached("prompt_ids", texts=capture.texts[: len(rows)], chat=name == "chat")
        for row, (own, theirs) in enumerate(zip(unpack_rows(reply.arrays), rows)):
            only_counts |= isinstance(theirs, int)
            if theirs != (len(own) if isinstance(theirs, int) else own.tolist()):
                return _other_ids(aligned, name, row, own.tolist(), theirs)
        compared.append(count(len(rows), f"{name} prompt"))
    missing = [
        f" Not checked for {name} prompts: {capture.unavailable[name]}"
        for name in ("plain", "chat")
        if name in capture.unavailable
    ]
    if not compared:
        return Finding("", "not-run", "".join(missing).strip())
    what = "number of tokens (the server does not tell the ids)" if only_counts else "token ids"
    return Finding(
        "", "identical", f"The engine gives the reference's {what} for {listing(compared)}.{''.join(missing)}"
    )


def _other_ids(aligned: Aligned, kind: str, row: int, own: list[int], theirs: list[int] | int) -> Finding:
    number = theirs if isinstance(theirs, int) else len(theirs)
    summary = f"The engine makes {number} tokens of {kind} prompt {row}, and the reference {len(own)}."
    name, proven = "prompt" if kind == "chat" else "special-tokens", False
    if isinstance(theirs, list):
        first = int(np.append(np.not_equal(*zip(*zip(own, theirs))), True).argmax())
        summary += f" They differ from token {first} on."
        special = set(aligned.reference.cached("prompt_ids", texts=["a"], chat=False).body["special"])
        proven = [t for t in own if t not in special] == [t for t in theirs if t not in special]
        name = "special-tokens" if proven else "prompt" if kind == "chat" else "text-normalization"
        proven |= kind == "chat" and "plain" in aligned.capture.token_ids  # plain text agreed, so it is the template
    detail = {
        "prompt": "The engine applies a different chat template.",
        "special-tokens": "The number of tokens differs, most likely because of special tokens.",
    }
    if name == "special-tokens" and isinstance(theirs, list):
        names = aligned.reference.cached("decode", rows=[sorted(special)]).body["tokens"][0]
        detail[name] = f"The engine {special_token_change(own, theirs, dict(zip(sorted(special), names)))}."
    found = cause(name, "confirmed" if proven else "suspected", detail.get(name, "The text is tokenized differently."))
    shown = {
        "text": aligned.capture.texts[row],
        "reference_ids": own,
        "engine_ids": theirs if isinstance(theirs, list) else None,
    }
    return Finding(
        "", "defect", summary, "tokenizer", {"row": row, "chat": kind == "chat", "smallest_input": shown}, [found]
    )


def _disagreements(aligned: Aligned, name: str) -> list[Fork]:
    return [fork for row in aligned.forks(name) for fork in row if fork.margin > aligned.tie_margin]


def _greedy(aligned: Aligned) -> Finding:
    forks, rows = aligned.forks(), aligned.capture.generations["greedy"].rows
    forked, real = [row[0] for row in forks if row], _disagreements(aligned, "greedy")
    extent = f"{count(len(rows), 'text')} of up to {max(len(row.tokens) for row in rows)} tokens"
    if not forked:
        return Finding("", "identical", f"All {extent} are the float64 truth's.", metrics={"forks": 0})
    shown = max(real, key=lambda fork: fork.margin) if real else min(forked, key=lambda fork: fork.step)
    widest = max(fork.margin for row in forks for fork in row)
    metrics = {
        "forks": len(forked),
        "first_fork": min(f.step for f in forked),
        "largest_margin": widest,
        "tie_margin": aligned.tie_margin,
    }
    where = f"At token {shown.step} of text {shown.row} the truth prefers another token by {size(shown.margin)} nats"
    if real:
        quantized = _verdict(aligned, np.array([1e9])) == "inconclusive"
        summary = (
            f"{len(forked)} of {extent} fork. {where}: a real disagreement, since rounding can swap at most"
            f" {size(aligned.tie_margin)}."
        )
        return Finding("", "inconclusive" if quantized else "defect", summary, metrics=metrics)
    summary = (
        f"{len(forked)} of {extent} fork, all at near ties. {where}; rounding can swap up to"
        f" {size(aligned.tie_margin)}."
    )
    return Finding("", "rounding", summary, metrics=metrics)


def _sampling(samples: sampled.Samples, rule: sampled.Rule) -> Finding:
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
            f" false alarms at most {FALSE_ALARM:g})."
        )
        return Finding("", "rounding", summary, metrics=metrics)
    return Finding(
        "",
        "defect",
        f"With {settings}, {tally.complaint()}.",
        "sampler",
        metrics,
        sampled.sampling_causes(samples, rule),
    )


def _unstated(aligned: Aligned) -> Finding:
    resolved = aligned.capture.settings.get("defaults")
    slipped = {name: value for name, value in (resolved or {}).items() if name != "temperature"}
    named = ", ".join(f"{name}={value:g}" for name, value in slipped.items())
    metrics = {"defaults": resolved}
    if "unstated" not in aligned.capture.generations:
        return Finding(
            "", "identical", "The engine's resolved defaults add no filter or penalty to a request.", metrics=metrics
        )
    rule, samples = sampled.Rule(), aligned.samples("unstated")
    tally, forks = samples.tally(rule), _disagreements(aligned, "greedy unstated")
    start = "In a request that states only the temperature"
    if tally.fits and len(forks) <= len(_disagreements(aligned, "greedy")):
        if not slipped:
            return Finding(
                "",
                "rounding",
                f"{start}, {tally.draws:,} sampled tokens and the greedy text show no other setting.",
                metrics=metrics,
            )
        found = cause("defaults", "suspected", f"The engine's defaults hold {named}.")
        return Finding(
            "",
            "inconclusive",
            f"{start}, the engine adds {named}; {tally.draws:,} tokens are too few to see the effect.",
            None,
            metrics,
            [found],
        )
    metrics["shown_by"] = "greedy" if tally.fits else "samples"
    if tally.fits:
        effect, cured = (
            f"greedy text leaves the truth at {count(len(forks), 'clear choice')}",
            not _disagreements(aligned, "greedy"),
        )
    else:
        named = named or sampled.implicit_filter(samples, rule)
        effect, cured = tally.complaint(), aligned.samples("stated").tally(rule).fits
    detail = "It is gone once every setting is stated." if cured else "Stating every setting does not cure it."
    detail += f" {'The defaults hold' if slipped else 'The tokens fit'} {named}." if named else ""
    causes = [cause("defaults", "confirmed" if cured else "suspected", detail)] if cured or slipped else []
    return Finding("", "defect", f"{start}, {effect}.", "sampler", metrics, causes)
