"""The finding for one sampler path."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from numdrift.measure.filters import BEST_LOST, EDGE, EMPTIED, TOO_FEW, TOO_MANY, RowVerdict
from numdrift.measure.frequencies import FALSE_ALARM, Tally
from numdrift.measure.verdict import Limits
from numdrift.protocol.sampling import FilterCase
from numdrift.records.results import Finding, Verdict
from numdrift.records.sampler_captures import PathRecord, SamplerCapture
from numdrift.records.spec import EngineSpec
from numdrift.records.wording import count, listing, size
from numdrift.samplers import judging
from numdrift.samplers.grid import filters_in_words
from numdrift.samplers.judging import PROBLEMS_IN_WORDS, JudgedTrial

FEW_DRAWS = 20  # per row
# The code behind each of vLLM's paths, under names that hold for every release that has the path.
VLLM_FUNCTIONS = {
    "pytorch": "the PyTorch version of vLLM's `apply_top_k_top_p`",
    "cpu": "the CPU shortcut of vLLM's `apply_top_k_top_p`",
    "cpu kernel": "vLLM's `apply_top_k_top_p_cpu`",
    "triton": "vLLM's `apply_top_k_top_p_triton`",
    "triton small-batch": "vLLM's `apply_top_k_top_p_triton`",
    "gumbel": "vLLM's `gumbel_sample`",
    "flashinfer": "vLLM's `flashinfer_sample`",
}


@dataclass
class PathResult:
    spec: EngineSpec
    capture: SamplerCapture
    record: PathRecord
    judged: list[JudgedTrial]  # the test cases, without the shrunk ones
    finding: Finding

    def worst_layout_case(self) -> JudgedTrial | None:
        """A case that the layout spoils, preferably one that gives NaN, and then the input of vLLM's bug report."""
        hit = [item for item in self.judged if item.hurt_by_layout]
        return max(hit, key=lambda i: (bool(i.trial.outcome.nan_rows), i.trial.case.kind == "reported"), default=None)


def edge_of(spec: EngineSpec) -> Limits:
    return Limits(spec.get("tolerance"), spec.get("tolerance")) if spec.get("tolerance") else EDGE


def production_note(spec: EngineSpec, capture: SamplerCapture, place: str) -> str:
    """Which paths the engine itself chooses, `place` being "on a GPU" or "on this CPU"."""
    taken = _choices_in_words(capture.production[place])
    start = f"When serving top-p requests {place}, {spec.subject} uses"
    if place != "on a GPU":
        return f"{start} {taken}."
    if not capture.environment.get("flashinfer_by_default"):  # it is off unless asked for, or the capture does not say
        return f"{start} {taken}, unless it samples with FlashInfer."
    return (
        f"{start} FlashInfer by default. Otherwise it uses {taken}. That happens when FlashInfer is off or unusable,"
        " or when a batch has a seeded request or returns processed logprobs (in the V2 runner, also when it has a"
        " greedy request)."
    )


def _choices_in_words(choices: list[tuple[int, str]]) -> str:
    if not choices:
        return "a path that numdrift could not determine"
    *smaller, (start, last) = choices
    if not smaller:
        return f"the path `{last}`"
    parts = [
        f"`{name}` for batches of up to {count(end - 1, 'row')}" for (_, name), (end, _) in zip(smaller, choices[1:])
    ]
    return f"the path {listing([*parts, f'`{last}` from {start:,} rows on'])}"


def concluded(spec: EngineSpec, capture: SamplerCapture, record: PathRecord) -> PathResult:
    judged = [JudgedTrial(trial, edge_of(spec)) for trial in record.of("grid")]
    return PathResult(spec, capture, record, judged, _finding(spec, capture, record, judged))


def _finding(spec: EngineSpec, capture: SamplerCapture, record: PathRecord, judged: list[JudgedTrial]) -> Finding:
    subject = f"{spec.subject} / {record.name}"
    if not judged:
        return Finding(subject, "not-run", record.how or "None of the test cases uses this path.")
    if not any(item.plain for item in judged):
        return Finding(subject, "not-run", f"It raised an error on every test case: {judged[0].plain_outcome.error}")
    rows, tally = [row for item in judged for row in item.rows or item.plain], judging.tally_of(judged)
    shrunk = [JudgedTrial(trial, edge_of(spec)) for trial in record.of("smallest")]
    metrics = {**_metrics(judged, rows, tally), "smallest_cases": [as_metrics(item) for item in shrunk]}
    function = _function(capture, record)
    verdict, outcome = _faults(function, rows, tally, metrics) or _without_faults(rows, tally)
    if verdict != "defect" and not all(item.plain for item in judged):
        verdict = "inconclusive"
    sentences = [
        as_sentence(function, shrunk),
        outcome,
        *_how_measured(spec, capture, record),
        _errors(judged),
    ]
    causes = [*judging.layout_cause(judged), *judging.filter_causes(judged)]
    if verdict == "rounding":
        causes += judging.ties_cause(judged)
    where = "sampler" if verdict == "defect" else None
    return Finding(subject, verdict, " ".join(filter(None, sentences)), where, metrics, causes)


def _function(capture: SamplerCapture, record: PathRecord) -> str:
    kind = capture.origin.get("kind")
    if kind in ("vllm", "vllm-kernel"):
        return VLLM_FUNCTIONS.get(record.name, "vLLM's sampler")
    return "the filter made of `TopKLogitsWarper` and `TopPLogitsWarper`" if kind == "hf" else "the filter"


def _metrics(judged: list[JudgedTrial], rows: list[RowVerdict], tally: Tally) -> dict[str, Any]:
    wrong = [row for row in rows if row.state == "wrong"]
    metrics: dict[str, Any] = {
        "cases": len(judged),
        "rows": len(rows),
        "wrong_rows": len(wrong),
        "emptied_rows": sum(row.kept == 0 for row in rows),
        "best_token_lost": sum(row.kept == 0 or row.problem == BEST_LOST for row in rows),
        "invalid_json_cases": sum(bool(item.trial.outcome.json_error) for item in judged),
        "stray_writes": sum(item.trial.outcome.stray_writes for item in judged),
        "raised_cases": sum(bool(item.trial.outcome.error) for item in judged),
    }
    if tally.draws:
        return metrics | {"draws": tally.draws, "p_value": tally.p_value}
    for item in judged:
        if item.trial.case.kind == "reported":
            metrics["reported_input_kept"] = [row.kept for row in item.rows]
    return metrics | {
        "edge_error": max(row.edge_error for row in rows),
        "total_variation": max(row.total_variation for row in wrong or rows),
    }


def _tested(rows: list[RowVerdict]) -> str:
    return count(len(rows), "tested row")


def _faults(function: str, rows: list[RowVerdict], tally: Tally, metrics: dict[str, Any]) -> tuple[Verdict, str] | None:
    if problems := Counter(row.problem for row in rows if row.state == "wrong"):
        kinds = [f"{PROBLEMS_IN_WORDS[problem]} ({number:,})" for problem, number in problems.most_common()]
        if len(problems) == 1:
            kinds = [PROBLEMS_IN_WORDS[problem] for problem in problems]
        said = f"In {problems.total():,} of {_tested(rows)}, it {listing(kinds, len(kinds))}."
        if not tally.draws:
            said += (
                f" The distribution to sample from is off by up to {size(metrics['total_variation'])} (total"
                " variation, at most 1)."
            )
        if cases := metrics["invalid_json_cases"]:
            said += f" In {count(cases, 'test case')} the logprobs become NaN, which is not valid in a JSON reply."
        return "defect", said
    if strays := metrics["stray_writes"]:
        return (
            "defect",
            f"It keeps the right tokens, but overwrote {count(strays, 'value')} outside the tested tensors.",
        )
    if not tally.fits:
        return "defect", f"With {function}, {tally.complaint()}."
    return None


def _without_faults(rows: list[RowVerdict], tally: Tally) -> tuple[Verdict, str]:
    states, edge = Counter(row.state for row in rows), max(row.edge_error for row in rows)
    miss = f"by up to {size(100 * edge)}% of the probability that it should remove"
    if states["unsure"]:
        return "inconclusive", (
            f"In {states['unsure']:,} of {_tested(rows)}, top-p misses its cut-off {miss}. That is more than rounding"
            " explains, but too little to call a defect."
        )
    if tally.draws:
        said = (
            f"All {tally.draws:,} tokens sampled from {_tested(rows)} are allowed by top-k and top-p, and their"
            f" frequencies are as expected (p-value {tally.p_value:.2g}; the test fails below {FALSE_ALARM:g})."
        )
        if tally.draws < FEW_DRAWS * len(rows):
            said += " With so few samples per row, only large faults would show."
        return "rounding", said
    exactly = "This path keeps the same tokens as an exact float64 filter in"
    if states["exact"] == len(rows):
        return "identical", f"{exactly} all {_tested(rows)}."
    others = []
    if states["ties"]:
        others.append(f"in {states['ties']:,} it breaks a tie differently")
    if states["edge"]:
        others.append(f"in {states['edge']:,} rounding moves the top-p cut-off {miss if edge else 'slightly'}")
    return "rounding", f"{exactly} {states['exact']:,} of {_tested(rows)}. The rest are valid too: {listing(others)}."


def _how_measured(spec: EngineSpec, capture: SamplerCapture, record: PathRecord) -> list[str]:
    sentences = []
    starts = {name: rows for rows, name in capture.production.get("on a GPU", [])}
    if record.name == "triton" and "triton small-batch" in starts and "triton" in starts:
        sentences.append(
            f"numdrift forced vLLM's main kernel at every batch size. In batches of under {starts['triton']:,} rows,"
            " vLLM sends rows without top-k to another kernel."
        )
    if record.how:
        sentences.append(f"This path was {record.how}.")
    if not spec.is_live:
        sentences.append(f"These results were recorded on {capture.origin['recorded']}.")
    return sentences


def _errors(judged: list[JudgedTrial]) -> str:
    """Ends with the engine's own message, so it must come last in a summary."""
    raised = [item for item in judged if item.trial.outcome.error]
    if not raised:
        return ""
    start = f"It raised an error in {count(len(raised), 'test case')}"
    if unanswered := [item for item in raised if not item.plain]:
        return f"{start}, of which {len(unanswered):,} went unchecked: {unanswered[0].trial.outcome.error}"
    return (
        f"{start} with non-contiguous logits, so a contiguous copy was checked instead: {raised[0].trial.outcome.error}"
    )


MOST_STORED, MOST_IN_A_SENTENCE = 256, 8  # logits


def as_metrics(judged: JudgedTrial) -> dict[str, Any]:
    case, logits = judged.trial.case, None
    if case.logits.size <= MOST_STORED:
        logits = [[float(str(value)) for value in row] for row in case.logits]  # float32's shortest digits
    return {
        "failure": next(iter(judged.failures()), ""),
        "problem": next((row.problem for row in judged.rows if row.state == "wrong"), "writes outside the matrix"),
        "shape": list(case.logits.shape),
        "strides": list(case.geometry[1:]),
        "k": case.k,
        "p": case.p,
        "kept": [row.kept for row in judged.rows],
        "expected": [row.expected for row in judged.rows],
        "logits": logits,
    }


def as_sentence(function: str, shrunk: list[JudgedTrial]) -> str:
    """The smallest failure, or one of memory layout if there is any, since that can spoil every row. Else empty."""
    failing = [item for item in shrunk if item.failures()]
    if not failing:
        return ""
    judged = min(failing, key=lambda item: (not item.has_layout_fault, item.trial.case.logits.size))
    case, row = judged.trial.case, next(iter(judged.failures().values()))
    given = _logits_in_words(case)
    if judged.has_layout_fault and case.layout != "contiguous":
        offset, *strides = case.geometry
        given += (
            f" in a tensor with storage offset {offset}" if offset else f" in a tensor with strides {tuple(strides)}"
        )
    return f"For {given}, with {filters_in_words(case, row)}, {function} {_what_it_does(judged, row)}."


def _logits_in_words(case: FilterCase) -> str:
    if case.rows == 1 and case.vocabulary <= MOST_IN_A_SENTENCE:
        return f"the logits [{', '.join(np.format_float_positional(value, trim='-') for value in case.logits[0])}]"
    return f"{count(case.rows, 'row')} of {case.vocabulary:,} logits"


def _what_it_does(judged: JudgedTrial, row: int) -> str:
    if judged.has_layout_fault and not judged.hurt_by_layout:
        return "writes to memory outside the tensor"
    verdict = judged.rows[row] if judged.hurt_by_layout else judged.plain[row]
    action = PROBLEMS_IN_WORDS[verdict.problem]
    if verdict.problem in (TOO_MANY, TOO_FEW, EMPTIED):
        action = f"keeps {count(verdict.kept, 'token')} instead of {verdict.expected:,}"
    return f"{action} in row {row}" if judged.trial.case.rows > 1 else action
