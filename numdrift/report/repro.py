"""Choose the script that shows a defect without numdrift. A script fails while the defect is there, and then passes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from numdrift.experiments.bisect.result import Bisection
from numdrift.experiments.endpoint_profile import LoadRun
from numdrift.experiments.sampler_paths import SamplerRun
from numdrift.experiments.trace import Trace
from numdrift.measure.metrics import ScoreMetric
from numdrift.outputs.embeddings.comparison import Analysis, Comparison
from numdrift.outputs.logprobs.comparison import LogprobComparison
from numdrift.outputs.logprobs.defaults import shipped_defaults
from numdrift.outputs.measurement import Measurement
from numdrift.protocol.inputs import are_pairs, as_given
from numdrift.records.files import REPRO_HEADER, slug
from numdrift.records.results import Finding
from numdrift.report import script_facts
from numdrift.report.script_facts import Facts, rounded
from numdrift.report.script_text import script_text

ONLY_IN_PYTHON = ("array", "python", "replay", "planted")  # engines that no script can start
FLOAT32_REFERENCE = 3e-6  # the script's own reference is float32, not float64
SAMPLED_LOGPROBS = 1e-3  # a temperature below 1 magnifies the error of the logits
MOST_TEXTS, SAVED_ROWS = 512, 4
STAND_IN_TOKENS = 9  # about, in the sentence that a short script repeats
# By question: the generation that shows a defect, and what the script checks.
LOGPROB_CHECKS = {
    "logprobs": ("greedy", "values"),
    "greedy text": ("greedy", "greedy"),
    "logprob mode": ("sampled", "values"),
    "sampling": ("sampled", "samples"),
    "unstated settings": ("unstated", "samples"),
}


@dataclass(frozen=True)
class Script:
    text: str  # the whole file
    metrics: dict[str, Any]  # for the stored copy of the finding; issue.md writes its short script from `script`


def script_for(value: Measurement, finding: Finding) -> Script | None:
    """`finding` is one of the value's defects. None where no script could show it."""
    if value.spec.kind in ONLY_IN_PYTHON or value.is_pair:
        return None
    if isinstance(value, Bisection):
        is_embedder = isinstance(value.first, Comparison) and not value.first.is_pair
        rows = value.fault.rows if value.fault else None
        return _for_vectors(value.first, rows, finding) if is_embedder else script_for(value.first, finding)
    if isinstance(value, SamplerRun):
        return _for_sampler(value, finding)
    if isinstance(value, LoadRun):
        ranks = value.measurements.plan.endpoint == "rankings"
        return None if ranks else _script(finding, script_facts.endpoint(value.spec, value.measurements))
    if isinstance(value, LogprobComparison):
        return _for_generator(value.evidence_for(finding), finding)
    if isinstance(value, Trace):
        return _for_trace(value, finding)
    if isinstance(value, Analysis):
        return _for_vectors(*value.failing_batch, finding)
    if isinstance(value, Comparison):
        return _for_vectors(value, None, finding)
    return None


def _script(finding: Finding, facts: Facts, **metrics: Any) -> Script:
    if short := script_facts.shortened(facts):
        metrics["script"] = short
    header = f"{REPRO_HEADER} It shows a defect of {slug(finding.subject)}."
    return Script(f"{header}\n{script_text(facts, whole=True)}", metrics)


def _for_sampler(run: SamplerRun, finding: Finding) -> Script | None:
    record = next(path.record for path in run.paths if path.finding.subject == finding.subject)
    if run.origin["kind"] in ONLY_IN_PYTHON or not record.of("smallest"):
        return None
    return _script(finding, script_facts.sampler(run.spec, run.capture, record))


def _engine_and_recipe(comparison: Comparison) -> Facts:
    capture, reference = comparison.capture, comparison.reference
    facts = script_facts.engine(comparison.spec, reference.model, capture)
    facts |= script_facts.recipe(reference.recipe, reference.max_length)
    return facts | {"engine_prompt": capture.settings.get("prompt", "")}


def _for_vectors(comparison: Comparison, rows: list[int] | None, finding: Finding) -> Script | None:
    """`rows` are the fewest that show the defect, if those are known."""
    capture, reference = comparison.capture, comparison.reference
    repeats = any(cause.id == "state" for cause in finding.causes) or finding.metrics.get("curve") == "unrepeatable"
    if comparison.are_logits or not (comparison.failing.any() or repeats):
        return None
    if reference.model.is_scorer:
        return _for_scores(comparison, rows, finding)
    facts = _engine_and_recipe(comparison)
    badness = np.where(comparison.failing, np.nan_to_num(comparison.ratios, nan=np.inf), 0)
    if facts["kind"] == "file":
        rows = sorted(np.argsort(-badness)[:SAVED_ROWS].tolist())
        facts["vectors"] = capture.vectors[rows].tolist()
    elif not rows:
        first = max(0, int(badness.argmax()) - MOST_TEXTS // 2)
        rows = list(range(len(badness)))[first : first + MOST_TEXTS]
    worst, texts = rows[int(badness[rows].argmax())], [capture.inputs[row] for row in rows]
    limit = capture.settings.get("max_length")
    facts |= {
        "template": "embeddings",
        "texts": as_given(texts),
        "row": rows.index(worst),
        "tolerances": [
            rounded(error + FLOAT32_REFERENCE) for error in np.nan_to_num(comparison.allowed[rows], nan=0.1)
        ],
        "truncates": bool(facts["kind"] == "vllm" and limit and reference.uncut_lengths(texts).max() > limit),
        "repeats": repeats,
        "all_fail": bool(comparison.failing[rows].all()),
    }
    smallest = {
        "text": capture.inputs[worst].to_json(),
        "reference_ids": reference.token_ids(capture.inputs)[worst].tolist(),
        "engine_ids": capture.token_ids[worst].tolist() if capture.token_ids else None,
    }
    return _script(finding, facts, smallest_input=smallest)


def _for_scores(comparison: Comparison, rows: list[int] | None, finding: Finding) -> Script | None:
    """For a classification head on plain pairs or texts. One input must be enough to show the defect."""
    capture, reference, metric = comparison.capture, comparison.reference, comparison.metric
    is_plain = reference.model.source.classifies and not (reference.recipe.chat and are_pairs(capture.inputs))
    if not (is_plain and comparison.same_width and comparison.failing.any()) or len(rows or []) > 1:
        return None
    (row,) = rows or [int(np.nan_to_num(comparison.ratios, nan=np.inf).argmax())]
    text = capture.inputs[row]
    assert isinstance(metric, ScoreMetric)
    facts = _engine_and_recipe(comparison) | {
        "template": "scores",
        "are_pairs": text.is_pair,
        "texts": [text.to_json()],
        "vectors": capture.vectors[[row]].tolist(),
        "activations": list(reference.recipe.score_activations),
        "tolerances": [rounded(comparison.allowed[row] + 10 * FLOAT32_REFERENCE)],
        "storing": [rounded(metric.relative), rounded(metric.absolute)],
        "truncates": bool(reference.uncut_lengths([text])[0] > (capture.settings.get("max_length") or np.inf)),
    }
    if facts["kind"] == "openai":
        facts |= script_facts.scoring_request(comparison.spec, capture.settings)
    ids = {"reference_ids": reference.token_ids(capture.inputs)[row].tolist()}
    ids["engine_ids"] = capture.token_ids[row].tolist() if capture.token_ids else None
    return _script(finding, facts, smallest_input={"text": text.to_json(), **ids})


def _for_trace(trace: Trace, finding: Finding) -> Script | None:
    """Clearly wrong outputs make the simpler script. Otherwise it checks the wrong stage."""
    if trace.capture.inside and trace.capture.inside.body["planted"]:
        return None
    of_outputs = _for_vectors(trace.comparison, None, finding)
    if of_outputs and trace.comparison.verdict == "defect":
        return of_outputs
    return _for_stage(trace, finding) or of_outputs


def _for_stage(trace: Trace, finding: Finding) -> Script | None:
    facts = _engine_and_recipe(trace.comparison)
    if not trace.culprit or finding.where != trace.culprit.name or facts["kind"] not in ("vllm", "hf"):
        return None
    if trace.reference.model.is_scorer:
        return None
    if trace.only_in_decode or facts["adapter"] or trace.settings.get("tensor_parallel_size", 1) > 1:
        return None  # the script hooks one process, in one pass
    if finding.where == "pooler" and (facts["kind"] == "hf" or facts["needs_modules"] or trace.comparison.are_logits):
        return None  # the script can only compare vLLM's pooler with a plain pooling
    facts |= script_facts.stage(trace.stages, trace.culprit.name)
    return _script(finding, facts | {"texts": trace.capture.texts, "generates": trace.comparison.are_logits})


def _for_generator(comparison: LogprobComparison, finding: Finding) -> Script | None:
    capture, metrics = comparison.capture, finding.metrics
    facts = script_facts.engine(comparison.spec, comparison.reference.model, capture)
    if facts["kind"] == "file" or (metrics["question"] == "logprobs" and comparison.only_when_cached):
        return None  # the script sends each prompt once
    if metrics.get("shown_by") == "single tokens":
        return None  # the script asserts on the mean error, in which this fault does not show
    if metrics["question"] == "unstated settings" and shipped_defaults(comparison.reference.model):
        return None  # the script allows no defaults, so it would fail on a right engine too
    if metrics["question"] == "token ids":
        text = capture.inputs[metrics["row"]]
        return _script(finding, facts | {"template": "token_ids", "texts": [text.text], "chat": metrics["chat"]})
    name, check = LOGPROB_CHECKS[metrics["question"]]
    if metrics.get("shown_by") == "greedy":
        name, check = "greedy unstated", "greedy"
    worst_row = comparison.tokens["row"][comparison.tokens["error"].fillna(np.inf).idxmax()]
    if name == "greedy" and check == "values" and worst_row >= len(capture.inputs):
        name = "long"
    generation = capture.generations[name]
    request = {
        key: value for key, value in generation.settings.items() if not key.startswith(("presence", "frequency"))
    }
    if request.get("top_k") == 0 and facts["kind"] != "hf":
        request["top_k"] = -1  # older releases of vLLM refuse 0
    tolerance = comparison.tolerance or comparison.limits.rounding * float(comparison.tokens["floor"].mean())
    texts = capture.inputs[: script_facts.SHORT_TEXTS]
    facts |= {
        "template": "logprobs",
        "check": check,
        "prompts": generation.prompts,
        "texts": [len(ids) // STAND_IN_TOKENS + 1 for ids in generation.prompts] if name == "long" else capture.texts,
        "copies": max(1, len(generation.prompts) // len(texts)) if check == "samples" else 1,
        "request": request,
        "new_tokens": max(len(row.tokens) for row in generation.rows),
        "tolerance": rounded(max(tolerance, SAMPLED_LOGPROBS) if name == "sampled" else tolerance),
        "tie_margin": rounded(comparison.tie_margin),
        "is_float32": comparison.precision == "float32",
        "convention": metrics.get("expected_convention", "raw"),
    }
    return _script(finding, facts)
