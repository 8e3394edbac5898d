"""The finding for one sampler path."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from numdrift.engines.kinds import made_by
from numdrift.engines.spec import EngineSpec
from numdrift.measure.filters import BEST_LOST, EDGE, EMPTIED, TOO_FEW, TOO_MANY, RowVerdict
from numdrift.measure.statistics import FALSE_ALARM, Tally
from numdrift.measure.verdict import Limits
from numdrift.protocol.sampling import FilterCase
from numdrift.records.results import Finding, Verdict
from numdrift.records.sampler_captures import PathRecord, SamplerCapture
from numdrift.records.sentences import OutsideText, Public, Sentence, paragraph, say
from numdrift.records.wording import code, count, listing, size
from numdrift.samplers import judging
from numdrift.samplers.grid import filters_in_words
from numdrift.samplers.judging import PROBLEMS_IN_WORDS, JudgedTrial

FEW_DRAWS = 20  # per row
MOST_STORED_LOGITS = 256
MOST_LOGITS_IN_A_SENTENCE = 8


@dataclass
class PathResult:
    spec: EngineSpec
    capture: SamplerCapture
    record: PathRecord
    judged: list[JudgedTrial]  # the test cases, without the shrunk ones
    finding: Finding

    def worst_layout_case(self) -> JudgedTrial | None:
        """A case that the layout spoils, preferably one that gives NaN, and then the input of vLLM's bug report."""
        return max(
            (item for item in self.judged if item.hurt_by_layout),
            key=lambda item: (bool(item.trial.outcome.nan_rows), item.trial.case.kind == "reported"),
            default=None,
        )


def edge_of(spec: EngineSpec) -> Limits:
    return Limits(spec.get("tolerance"), spec.get("tolerance")) if spec.get("tolerance") else EDGE


def production_note(spec: EngineSpec, capture: SamplerCapture, place: str) -> Sentence:
    """Which paths the engine itself chooses, `place` being "on a GPU" or "on this CPU"."""
    taken = _choices_in_words(capture.production[place])
    start = say("When serving top-p requests {}, {} uses", Public(place), spec.name)
    if place != "on a GPU":
        return say("{} {}.", start, taken)
    if not capture.environment.get("flashinfer_by_default"):  # it is off unless asked for, or the capture does not say
        return say("{} {}, unless it samples with FlashInfer.", start, taken)
    return say(
        "{} FlashInfer by default. Otherwise it uses {}. That happens when FlashInfer is off or unusable, or when a"
        " batch has a seeded request or returns processed logprobs (in the V2 runner, also when it has a greedy"
        " request).",
        start,
        taken,
    )


def _choices_in_words(choices: list[tuple[int, str]]) -> Sentence:
    """Each choice is a number of rows, and the path that is taken from there on."""
    if not choices:
        return say("a path that numdrift could not determine")
    last_start, last_path = choices[-1]
    if len(choices) == 1:
        return say("the path {}", code(last_path))
    ranges = [
        say("{} for batches of up to {}", code(path), count(next_start - 1, "row"))
        for (_, path), (next_start, _) in itertools.pairwise(choices)
    ]
    ranges.append(say("{} from {:,} rows on", code(last_path), last_start))
    return say("the path {}", listing(ranges))


def concluded(spec: EngineSpec, capture: SamplerCapture, record: PathRecord) -> PathResult:
    judged = [JudgedTrial(trial, edge_of(spec)) for trial in record.of("grid")]
    return PathResult(spec, capture, record, judged, _finding(spec, capture, record, judged))


def _finding(spec: EngineSpec, capture: SamplerCapture, record: PathRecord, judged: list[JudgedTrial]) -> Finding:
    subject = say("{} / {}", spec.subject, Public(record.name))
    if not any(item.plain for item in judged):
        return Finding(subject, "not-run", _why_not_run(record, judged))
    rows = [row for item in judged for row in item.rows or item.plain]
    tally = judging.tally_of(judged)
    shrunk = [JudgedTrial(trial, edge_of(spec)) for trial in record.of("smallest")]
    metrics = {**_metrics(judged, rows, tally), "smallest_cases": [_smallest_case_metrics(item) for item in shrunk]}
    function = made_by(capture.origin).filter_name(record.name)
    if fault := _fault_in_words(function, rows, tally, metrics):
        verdict: Verdict = "defect"
        outcome = fault
    else:
        verdict, outcome = _without_faults(rows, tally)
        if not all(item.plain for item in judged):
            verdict = "inconclusive"
    summary = paragraph(
        _smallest_failure_in_words(function, shrunk), outcome, _how_measured(spec, capture, record), _errors(judged)
    )
    causes = [*judging.layout_cause(judged), *judging.filter_causes(judged)]
    if verdict == "rounding":
        causes += judging.ties_cause(judged)
    where = "sampler" if verdict == "defect" else None
    return Finding(subject, verdict, summary, where, metrics, causes)


def _why_not_run(record: PathRecord, judged: list[JudgedTrial]) -> Sentence:
    if judged:
        return say("It raised an error on every test case: {}", OutsideText(judged[0].plain_outcome.error))
    return paragraph(Public(record.how), OutsideText(record.error)) or say("None of the test cases uses this path.")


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


def _tested(rows: list[RowVerdict]) -> Sentence:
    return count(len(rows), "tested row")


def _fault_in_words(
    function: Sentence, rows: list[RowVerdict], tally: Tally, metrics: dict[str, Any]
) -> Sentence | None:
    if problems := Counter(row.problem for row in rows if row.state == "wrong"):
        if len(problems) == 1:
            kinds = [PROBLEMS_IN_WORDS[problem] for problem in problems]
        else:
            kinds = [say("{} ({:,})", PROBLEMS_IN_WORDS[problem], number) for problem, number in problems.most_common()]
        sentences = [say("In {:,} of {}, it {}.", problems.total(), _tested(rows), listing(kinds, len(kinds)))]
        if not tally.draws:
            gap = size(metrics["total_variation"])
            sentences.append(
                say("The distribution to sample from is off by up to {} (total variation, at most 1).", gap)
            )
        if invalid := metrics["invalid_json_cases"]:
            cases = count(invalid, "test case")
            sentences.append(say("In {} the logprobs become NaN, which is not valid in a JSON reply.", cases))
        return paragraph(*sentences)
    if strays := metrics["stray_writes"]:
        return say("It keeps the right tokens, but overwrote {} outside the tested tensors.", count(strays, "value"))
    if not tally.fits:
        return say("With {}, {}.", function, tally.complaint())
    return None


def _without_faults(rows: list[RowVerdict], tally: Tally) -> tuple[Verdict, Sentence]:
    states = Counter(row.state for row in rows)
    edge_error = max(row.edge_error for row in rows)
    by_how_much = say("by up to {}% of the probability that it should remove", size(100 * edge_error))
    if states["unsure"]:
        return "inconclusive", say(
            "In {:,} of {}, top-p misses its cut-off {}. That is more than rounding explains, but too little to call a"
            " defect.",
            states["unsure"],
            _tested(rows),
            by_how_much,
        )
    if tally.draws:
        return "rounding", _right_draws_in_words(rows, tally)
    same = say("This path keeps the same tokens as an exact float64 filter")
    if states["exact"] == len(rows):
        return "identical", say("{} in all {}.", same, _tested(rows))
    others = []
    if states["ties"]:
        others.append(say("in {:,} it breaks a tie differently", states["ties"]))
    if states["edge"]:
        moves = by_how_much if edge_error else say("slightly")
        others.append(say("in {:,} rounding moves the top-p cut-off {}", states["edge"], moves))
    exact = say("{} in {:,} of {}.", same, states["exact"], _tested(rows))
    return "rounding", paragraph(exact, say("The rest are valid too: {}.", listing(others)))


def _right_draws_in_words(rows: list[RowVerdict], tally: Tally) -> Sentence:
    said = say(
        "All {draws:,} tokens sampled from {rows} are allowed by top-k and top-p, and their frequencies are as expected"
        " (p-value {p_value:.2g}; the test fails below {limit:g}).",
        draws=tally.draws,
        rows=_tested(rows),
        p_value=tally.p_value,
        limit=FALSE_ALARM,
    )
    if tally.draws < FEW_DRAWS * len(rows):
        return paragraph(said, say("With so few samples per row, only large faults would show."))
    return said


def _how_measured(spec: EngineSpec, capture: SamplerCapture, record: PathRecord) -> Sentence:
    sentences = []
    starts = {name: rows for rows, name in capture.production.get("on a GPU", [])}
    if record.name == "triton" and "triton small-batch" in starts and "triton" in starts:
        sentences.append(
            say(
                "numdrift forced vLLM's main kernel at every batch size. In batches of under {:,} rows, vLLM sends rows"
                " without top-k to another kernel.",
                starts["triton"],
            )
        )
    if record.how:
        sentences.append(say("This path was {}.", Public(record.how)))
    if not spec.is_live:
        sentences.append(say("These results were recorded on {}.", Public(capture.origin["recorded"])))
    return paragraph(*sentences)


def _errors(judged: list[JudgedTrial]) -> Sentence | None:
    raised = [item for item in judged if item.trial.outcome.error]
    if not raised:
        return None
    start = say("It raised an error in {}", count(len(raised), "test case"))
    if unchecked := [item for item in raised if not item.plain]:
        error = OutsideText(unchecked[0].trial.outcome.error)
        return say("{}, of which {:,} went unchecked: {}", start, len(unchecked), error)
    error = OutsideText(raised[0].trial.outcome.error)
    return say("{} with non-contiguous logits, so a contiguous copy was checked instead: {}", start, error)


def _smallest_case_metrics(judged: JudgedTrial) -> dict[str, Any]:
    case, logits = judged.trial.case, None
    if case.logits.size <= MOST_STORED_LOGITS:
        logits = [[float(str(value)) for value in row] for row in case.logits]  # float32's shortest digits
    return {
        "failure": next(iter(judged.failures()), ""),
        "problem": next((row.problem for row in judged.rows if row.state == "wrong"), "writes outside the matrix"),
        "shape": list(case.logits.shape),
        "strides": [case.geometry.row_stride, case.geometry.column_stride],
        "k": case.k,
        "p": case.p,
        "kept": [row.kept for row in judged.rows],
        "expected": [row.expected for row in judged.rows],
        "logits": logits,
    }


def _smallest_failure_in_words(function: Sentence, shrunk: list[JudgedTrial]) -> Sentence | None:
    """A failure of memory layout is preferred, since that can spoil every row."""
    failing = [item for item in shrunk if item.failures()]
    if not failing:
        return None
    judged = min(failing, key=lambda item: (not item.has_layout_fault, item.trial.case.logits.size))
    case, row = judged.trial.case, next(iter(judged.failures().values()))
    logits = _logits_in_words(case)
    if judged.has_layout_fault and case.layout != "contiguous":
        offset, row_stride, column_stride = case.geometry
        view = say("storage offset {}", offset) if offset else say("strides ({}, {})", row_stride, column_stride)
        logits = say("{} in a tensor with {}", logits, view)
    return say("For {}, with {}, {} {}.", logits, filters_in_words(case, row), function, _what_it_does(judged, row))


def _logits_in_words(case: FilterCase) -> Sentence:
    if case.rows == 1 and case.vocabulary <= MOST_LOGITS_IN_A_SENTENCE:
        values = [Public(np.format_float_positional(value, trim="-")) for value in case.logits[0]]
        return say("the logits [{}]", say(", ").join(values))
    return say("{} of {:,} logits", count(case.rows, "row"), case.vocabulary)


def _what_it_does(judged: JudgedTrial, row: int) -> Sentence:
    if judged.has_layout_fault and not judged.hurt_by_layout:
        return say("writes to memory outside the tensor")
    verdict = judged.rows[row] if judged.hurt_by_layout else judged.plain[row]
    action = PROBLEMS_IN_WORDS[verdict.problem]
    if verdict.problem in (TOO_MANY, TOO_FEW, EMPTIED):
        action = say("keeps {} instead of {:,}", count(verdict.kept, "token"), verdict.expected)
    return say("{} in row {}", action, row) if judged.trial.case.rows > 1 else action
