"""From what a sampler path did to its finding."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from numdrift.measure.filters import EDGE
from numdrift.measure.frequencies import FALSE_ALARM
from numdrift.measure.verdict import Limits
from numdrift.records.results import Finding, Verdict
from numdrift.records.sampler_captures import PathRecord, SamplerCapture
from numdrift.records.spec import EngineSpec
from numdrift.records.wording import count, listing, size
from numdrift.samplers import judging as filters
from numdrift.samplers.judging import Judged

FEW_DRAWS = 20  # a row
LISTED_VALUES = 256  # a shrunk case up to this size is spelt out in its finding


@dataclass
class PathResult:
    spec: EngineSpec
    capture: SamplerCapture
    record: PathRecord
    judged: list[Judged]  # the grid
    finding: Finding

    def worst_layout_case(self) -> Judged | None:
        """The reported input if that fails, or else the one that goes furthest: to an emptied row."""
        hit = [item for item in self.judged if item.hurt_by_layout]
        return max(hit, key=lambda i: (bool(i.trial.outcome.nan_rows), i.trial.case.kind == "reported"), default=None)


def edge_of(spec: EngineSpec) -> Limits:
    return Limits(spec.get("tolerance"), spec.get("tolerance")) if spec.get("tolerance") else EDGE


def production_note(spec: EngineSpec, capture: SamplerCapture, place: str) -> str:
    choices = [f"`{name}` from {count(rows, 'row')}" for rows, name in capture.production[place]]
    taken = listing(choices) or "a path that could not be determined"
    start = f"In production {place}, with top-p on, {spec.subject} takes"
    if place != "on a GPU":
        return f"{start} {taken}."
    if not capture.environment.get("flashinfer_by_default"):  # it is off unless asked for, or the capture does not say
        return f"{start} {taken}, unless it samples with FlashInfer."
    return (
        f"{start} FlashInfer by default. It takes {taken} where FlashInfer is off or unusable, and for a batch that"
        " returns processed logprobs or holds a seeded request, or under the V2 runner a greedy one."
    )


def _standalone(judged: Judged) -> dict[str, Any]:
    case = judged.trial.case
    logits = (
        [[float(str(value)) for value in row] for row in case.logits] if case.logits.size <= LISTED_VALUES else None
    )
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


def concluded(spec: EngineSpec, capture: SamplerCapture, record: PathRecord) -> PathResult:
    judged = [Judged(trial, edge_of(spec)) for trial in record.of("grid")]
    finding = Finding(
        f"{spec.subject} / {record.name}", "not-run", record.how or "No case of the grid takes this path."
    )
    if judged and not any(item.plain for item in judged):
        finding.summary = f"It raised on every case: {judged[0].plain_outcome.error}"
    elif judged:
        finding = replace(_finding(judged), subject=finding.subject)
        finding.metrics["smallest_cases"] = [_standalone(Judged(t, edge_of(spec))) for t in record.of("smallest")]
        remarks = [record.how] * bool(record.how)
        remarks += [] if spec.is_live else [f"from a capture recorded on {capture.origin['recorded']}"]
        finding.summary += f" (Path {'; '.join(remarks)}.)" if remarks else ""
    return PathResult(spec, capture, record, judged, finding)


def _finding(judged: list[Judged]) -> Finding:
    rows = [row for item in judged for row in item.rows or item.plain]
    states, tally = Counter(row.state for row in rows), filters.tally_of(judged)
    raised = [item for item in judged if item.trial.outcome.error]
    unanswered = [item for item in raised if not item.plain]
    wrong = [row for row in rows if row.state == "wrong"]
    strays = sum(item.trial.outcome.stray_writes for item in judged)
    edge = max(row.edge_error for row in rows)
    metrics: dict[str, Any] = {
        "cases": len(judged),
        "rows": len(rows),
        "wrong_rows": len(wrong),
        "emptied_rows": sum(row.kept == 0 for row in rows),
        "best_token_lost": sum(row.kept == 0 or row.problem == "drops the best token" for row in rows),
        "invalid_json_cases": sum(bool(item.trial.outcome.json_error) for item in judged),
        "stray_writes": strays,
        "raised_cases": len(raised),
    }
    for item in judged:
        if item.trial.case.kind == "reported" and not tally.draws:
            metrics["reported_input_kept"] = [row.kept for row in item.rows]
    if tally.draws:
        metrics |= {"draws": tally.draws, "p_value": tally.p_value}
    else:
        metrics |= {"edge_error": edge, "total_variation": max(row.total_variation for row in wrong or rows)}
    extent = f"{count(len(rows), 'row')} in {count(len(judged), 'case')}"
    verdict: Verdict = "defect"
    if wrong:
        problems = [
            f"{problem} ({number:,})" for problem, number in Counter(row.problem for row in wrong).most_common()
        ]
        summary = f"{len(wrong):,} of {extent} are wrong: it {listing(problems)}."
        summary += (
            "" if tally.draws else f" The largest total variation among them is {size(metrics['total_variation'])}."
        )
        if metrics["invalid_json_cases"]:
            summary += (
                f" In {count(metrics['invalid_json_cases'], 'case')} the logprobs hold NaN, which a server cannot send"
                " as JSON."
            )
    elif strays:
        summary = f"The kept sets are valid, but {count(strays, 'cell')} outside the matrix changed."
    elif not tally.fits:
        summary = f"{tally.complaint()}."
    elif states["unsure"]:
        verdict = "inconclusive"
        summary = (
            f"In {states['unsure']} of {extent} the top-p edge misses by up to {edge:.1%} of 1 − p: more than rounding,"
            " too little to call a defect."
        )
    elif tally.draws:
        verdict = "rounding"
        summary = (
            f"{tally.draws:,} tokens sampled from {extent} are all allowed, at the expected frequencies (p ="
            f" {tally.p_value:.2g}; false alarms at most {FALSE_ALARM:g})."
        )
        summary += " So few for each row show only gross faults." * (tally.draws < FEW_DRAWS * len(rows))
    elif states["exact"] == len(rows):
        verdict, summary = "identical", f"All {extent} keep exactly the float64 reference's tokens."
    else:
        verdict = "rounding"
        parts = {
            "exact": "exact",
            "ties": "with a tie broken another way",
            "edge": f"with an edge off by at most {edge:.2%} of 1 − p",
        }
        summary = (
            f"All {extent} are valid:"
            f" {listing([f'{states[state]} {words}' for state, words in parts.items() if states[state]])}."
        )
    if raised:
        fate = "which are not judged" if unanswered else "all strided, where a contiguous copy was judged instead"
        summary += (
            f" It raised in {count(len(raised), 'case')}, {fate}: {(unanswered or raised)[0].trial.outcome.error}"
        )
        verdict = "inconclusive" if unanswered and verdict != "defect" else verdict
    causes = [*filters.layout_cause(judged), *filters.filter_causes(judged)]
    causes += filters.ties_cause(judged) if verdict == "rounding" else []
    return Finding("", verdict, summary, "sampler" if verdict == "defect" else None, metrics, causes)
