"""Are a generator's logprobs, token ids and greedy text the reference's? Each finding answers one of these."""

from __future__ import annotations

from typing import Any

import numpy as np

from numdrift.causes.catalogue import cause
from numdrift.causes.generators.proof import Diagnosis
from numdrift.causes.tokens import special_token_change
from numdrift.measure.floor import EMULATED
from numdrift.measure.verdict import Limits, judge
from numdrift.outputs.logprobs import boundaries
from numdrift.outputs.logprobs.diagnosis import next_step
from numdrift.outputs.logprobs.errors import SELF_COMPARISONS, Fork, LogprobErrors, shared_length
from numdrift.outputs.logprobs.patterns import pattern_in_words
from numdrift.outputs.setup import about_quantization, about_unknown_dtype, rounding_in, when_recorded
from numdrift.protocol.channel import unpack_rows
from numdrift.protocol.inputs import Input
from numdrift.records.logprob_captures import LogprobCapture
from numdrift.records.results import HEALTHY, Cause, Finding, Verdict, unjudged
from numdrift.records.wording import count, excerpt, listing, size

CONTEXT_TOKENS = 8  # shown in front of a fork
EARLIEST_ONSET = 8


def differences(verdict: Verdict, other: str, mean: float, worst: float, floor: float, precision: str) -> str:
    start = f"Logprobs match {other}'s: they differ" if verdict in HEALTHY else f"Logprobs differ from {other}'s"
    explained = f"{rounding_in(precision)} explains about {size(floor)} on average"
    return f"{start} by {size(mean)} on average and by {size(worst)} at most, and {explained}."


def logprobs_finding(errors: LogprobErrors, search: Diagnosis | None) -> Finding:
    tokens, precision = errors.tokens, errors.precision
    verdict = errors.verdict_of(tokens["error"], errors.ratio)
    between_passes = {name: errors.gaps(*passes) for name, passes in SELF_COMPARISONS.items()}
    metrics: dict[str, Any] = {
        "noise_ratio": errors.ratio,
        "ratio_by_pass": {str(name): errors.ratio_of(group["error"]) for name, group in tokens.groupby("pass")},
        "mean_error": tokens["error"].mean(),
        "max_error": tokens["error"].max(),
        "floor": tokens["floor"].mean(),
        "floor_dtype": precision,
        "smallest_visible_error": errors.limits.rounding * tokens["floor"].mean(),
        "logprobs": len(tokens),
        "importance": errors.importance,
        **{name: gaps.max() for name, gaps in between_passes.items() if len(gaps)},
    }
    sentences = [
        *_size_of_errors(errors, verdict),
        *_where_errors_are(errors, verdict),
        *_onset(errors, verdict),
        *about_quantization(errors.reference),
    ]
    if not errors.setup.dtype:
        sentences.append(about_unknown_dtype(errors.setup.stated, precision))
    metrics["not_reached"] = boundaries.not_reached(errors.capture, errors.reference)
    if metrics["not_reached"] and verdict in HEALTHY:
        sentences.append(boundaries.in_words(metrics["not_reached"]))
    if verdict not in HEALTHY and metrics["mean_error"] <= metrics["smallest_visible_error"]:
        metrics["shown_by"] = "single tokens"
    causes = _direct_causes(errors, verdict)
    where = "sampler" if verdict == "defect" and causes else None
    if search:
        causes, where = search.causes, search.where
        sentences += search.sentences()
        metrics |= search.metrics
    if verdict not in HEALTHY and not any(found.evidence == "confirmed" for found in causes):
        metrics["next_notebook"], advice = next_step(errors, search)
        sentences.append(advice)
    summary = " ".join(sentences) + when_recorded(errors.capture)
    if reason := errors.capture.unavailable.get("prefill"):
        summary += f" Prompt logprobs were not checked: {reason}"

    return Finding("", verdict, summary, where, metrics, causes)


def _direct_causes(errors: LogprobErrors, verdict: Verdict) -> list[Cause]:
    """Those that need no search."""
    tokens, decode = errors.tokens, errors.is_decode
    # A logit also carries the error that all of a row's logits share, which normalizing removes.
    as_logits = (tokens["logprob"] - tokens["truth"] - tokens["log_total"]).abs()
    compared = decode if decode.any() else ~decode
    if verdict == "defect" and as_logits[compared].mean() < 0.05 * tokens["error"][compared].mean():
        return [cause("logprob-mode", "confirmed", "The values are the model's logits, not its logprobs.")]
    if errors.precision in EMULATED and verdict == "rounding":
        detail = f"The error is too large for float32 and fits {EMULATED[errors.precision]}."
        return [cause("precision", "suspected", detail)]
    return []


def _size_of_errors(errors: LogprobErrors, verdict: Verdict) -> list[str]:
    error, floor = errors.tokens["error"], errors.tokens["floor"].mean()
    if broken := int((~np.isfinite(error)).sum()):
        return [f"{broken} of {count(len(error), 'logprob')} are NaN or infinite."]
    measured = differences(verdict, "Hugging Face", error.mean(), error.max(), floor, errors.precision)
    if impossible := int(errors.impossible.sum()):
        highest = size(errors.tokens["logprob"].max())
        return [f"{impossible:,} of {count(len(error), 'logprob')} are above 0 (up to {highest}), which is impossible."]
    if errors.pattern:
        measured = " ".join([measured, *pattern_in_words(errors.pattern, "text")])
    if errors.tolerance:
        return [
            measured,
            f"That is {'within' if verdict in HEALTHY else 'above'} your tolerance of {size(errors.tolerance)}.",
        ]
    if verdict == "rounding":
        mean, single = (size(errors.limits.rounding * bound) for bound in (floor, 2 * errors.tokens["floor"].max()))
        return [measured, f"A mean error smaller than {mean} would not show, nor one below {single} in one rare token."]
    if errors.setup.quantized:
        return [measured, "The engine is quantized, so some loss is expected. Set `tolerance` to have it judged."]
    if verdict == "inconclusive":
        return [measured, "That is more than healthy engines show, but too little to call a defect."]
    return [measured]


def _where_errors_are(errors: LogprobErrors, verdict: Verdict) -> list[str]:
    if verdict in HEALTHY or errors.is_decode.nunique() < 2:
        return []
    if errors.only_when_cached:
        return ["Only a repeated request is affected, whose prompt comes from the prefix cache."]
    if right := errors.right_parts:
        return [f"Only {'decode' if right == ['prefill'] else 'prefill'} is affected; {right[0]} is right."]
    return ["Both prefill and decode are affected."]


def _onset(errors: LogprobErrors, verdict: Verdict) -> list[str]:
    """A late start points to a window, a chunk, or the end of a table."""
    tokens = errors.tokens
    first = tokens["position"][~(tokens["error"] <= errors.limits.defect * tokens["floor"].max())].min()
    earlier = tokens["error"][tokens["position"] < first]
    if verdict != "defect" or not first >= EARLIEST_ONSET or not errors.ratio_of(earlier) <= errors.limits.rounding:
        return []
    return [f"The first {first:,.0f} tokens of every sequence are right."]


def token_ids_finding(errors: LogprobErrors) -> Finding:
    capture, reference = errors.capture, errors.reference
    compared: list[str] = []
    counted: list[str] = []
    for name, rows in capture.token_ids.items():
        reply = reference.cached("prompt_ids", texts=capture.inputs[: len(rows)], chat=name == "chat")
        for row, (own, theirs) in enumerate(zip(unpack_rows(reply.arrays), rows)):
            if theirs != (len(own) if isinstance(theirs, int) else own.tolist()):
                return _other_ids(errors, name, row, own.tolist(), theirs)
        (compared if _are_ids(rows) else counted).append(count(len(rows), f"{name} prompt"))
    sentences = []
    if compared:
        sentences.append(f"The engine gives Hugging Face's token ids for {listing(compared)}.")
    if counted:
        sentences.append(
            f"The server reports no token ids for {listing(counted)}, so they were not compared; only their number"
            " was, and it is Hugging Face's."
        )
    for name in ("plain", "chat"):
        if name in capture.unavailable:
            sentences.append(f"Not checked for {name} prompts: {capture.unavailable[name]}")
    return Finding("", "identical" if compared else "not-run", " ".join(sentences))


def _are_ids(rows: list[list[int] | int]) -> bool:
    return bool(rows) and all(isinstance(row, list) for row in rows)


def unanswered(capture: LogprobCapture) -> dict[str, Finding]:
    """By question, what a server left out of the generations that it was asked for."""
    found = {}
    if reason := capture.unavailable.get("new tokens"):
        found["new tokens"] = unjudged("", reason)
    if reason := capture.unavailable.get("long"):
        found["long prompts"] = Finding("", "not-run", f"The engine did not take numdrift's long prompts: {reason}")
    if reason := capture.unavailable.get("failed on long"):
        found["long prompts"] = unjudged("", f"The engine failed on numdrift's long prompts: {reason}")
    return found


def _other_ids(errors: LogprobErrors, kind: str, row: int, own: list[int], theirs: list[int] | int) -> Finding:
    number = theirs if isinstance(theirs, int) else len(theirs)
    summary = f"The engine splits {kind} prompt {row} into {count(number, 'token')}, and Hugging Face into {len(own)}."
    if isinstance(theirs, list):
        summary += f" They differ from token {shared_length(own, theirs)} on."
    shown = {
        "text": errors.capture.inputs[row].text,
        "reference_ids": own,
        "engine_ids": theirs if isinstance(theirs, list) else None,
    }
    metrics = {"row": row, "chat": kind == "chat", "smallest_input": shown}
    return Finding("", "defect", summary, "tokenizer", metrics, [_tokenizer_cause(errors, kind, own, theirs)])


def _tokenizer_cause(errors: LogprobErrors, kind: str, own: list[int], theirs: list[int] | int) -> Cause:
    if isinstance(theirs, list):
        special = set(errors.reference.cached("prompt_ids", texts=[Input.of_text("a")], chat=False).body["special"])
        if [token for token in own if token not in special] == [token for token in theirs if token not in special]:
            names = errors.reference.cached("decode", rows=[sorted(special)]).body["tokens"][0]
            change = special_token_change(own, theirs, dict(zip(sorted(special), names)))
            return cause("special-tokens", "confirmed", f"The engine {change}.")
    if kind == "chat":
        plain_text_agrees = isinstance(theirs, list) and _are_ids(errors.capture.token_ids.get("plain", []))
        evidence = "confirmed" if plain_text_agrees else "suspected"
        return cause("prompt", evidence, "The engine applies another chat template.")  # type: ignore[arg-type]
    if isinstance(theirs, int):
        return cause("special-tokens", "suspected", "The engine may add or leave out a special token.")
    return cause("text-normalization", "suspected", "The engine splits the text itself into other tokens.")


def disagreements(errors: LogprobErrors, name: str, defaults: dict[str, float] | None = None) -> list[Fork]:
    """The forks that neither rounding nor the penalties among `defaults` can explain."""
    return [fork for row in errors.forks(name, defaults) for fork in row if fork.margin > errors.tie_margin]


def greedy_finding(errors: LogprobErrors) -> Finding:
    forks, rows = errors.forks(), errors.capture.generations["greedy"].rows
    texts = f"{count(len(rows), 'greedy text')} of up to {max(len(row.tokens) for row in rows)} tokens"
    firsts = [row[0] for row in forks if row]
    if not firsts:
        return Finding("", "identical", f"Every token of {texts} is Hugging Face's choice too.", metrics={"forks": 0})
    widest = max((fork for row in forks for fork in row), key=lambda fork: fork.margin)
    has_floor = errors.tolerance or not np.isnan(errors.ratio)
    verdict = judge(
        widest.margin / errors.tie_margin if has_floor else np.nan,
        Limits(1, 1),
        quantized=errors.setup.quantized and not errors.tolerance,
    )
    metrics = {
        "forks": len(firsts),
        "first_fork": min(fork.step for fork in firsts),
        "largest_margin": widest.margin,
        "tie_margin": errors.tie_margin,
    }
    summary = f"In {len(firsts)} of {texts}, the engine picks another token than Hugging Face"
    gap, swappable = size(widest.margin), size(errors.tie_margin)
    if verdict == "rounding":
        summary += (
            f", but only at near ties. The two tokens' logprobs are at most {gap} apart, and rounding can swap tokens"
            f" up to {swappable} apart."
        )
    else:
        summary += (
            f". The gap between the two tokens' logprobs ({gap}, at token {widest.step} of text {widest.row}) is too"
            f" large for rounding, which can swap tokens up to {swappable} apart. {_in_words(errors, widest)}"
        )
    return Finding("", verdict, summary, metrics=metrics)


def _in_words(errors: LogprobErrors, fork: Fork) -> str:
    generation = errors.capture.generations["greedy"]
    at, ids = len(generation.prompts[fork.row]) + fork.step, generation.sequences[fork.row]
    pieces = errors.decoded(ids[:at][-CONTEXT_TOKENS:], [ids[at]], [fork.truth_top[0][0]])
    context, theirs, ours = (excerpt(piece, 120) for piece in pieces)
    return f'After "{context}", the engine picks "{theirs}" and Hugging Face picks "{ours}".'
