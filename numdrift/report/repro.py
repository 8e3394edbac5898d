"""Choose the script that shows a defect without numdrift. A script fails while the defect is there, and then passes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from numdrift.compare.logprobs.comparison import LogprobComparison
from numdrift.compare.logprobs.sampling import shipped_defaults
from numdrift.compare.logprobs.state import FROM_THE_CACHE
from numdrift.compare.measurement import Measurement
from numdrift.compare.vectors.comparison import Analysis, VectorComparison
from numdrift.engines.engine import Facts
from numdrift.engines.kinds import engine_named, made_by
from numdrift.experiments.bisect.result import Bisection
from numdrift.experiments.endpoint_profile import LoadRun
from numdrift.experiments.sampler_paths import SamplerRun
from numdrift.experiments.trace import StoredTrace, Trace
from numdrift.measure.scores import ScoreMetric
from numdrift.protocol.inputs import are_pairs
from numdrift.records.files import REPRO_HEADER, slug
from numdrift.records.results import Finding
from numdrift.report import script_facts
from numdrift.report.script_facts import rounded
from numdrift.report.script_text import has_part, script_text

FLOAT32_REFERENCE = 3e-6  # the script's own reference is float32, not float64
SAMPLED_LOGPROBS = 1e-3  # a temperature below 1 magnifies the error of the logits
MOST_TEXTS = 512
SAVED_ROWS = 4  # of vectors that a script spells out
STAND_IN_TOKENS = 9  # about, in the sentence that a short script repeats
# By question: the generation that shows a defect, and what the script checks.
LOGPROB_CHECKS = {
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
    if value.spec.engine.is_given or value.is_pair:
        return None
    if isinstance(value, Bisection):
        if isinstance(value.first, VectorComparison) and not value.first.is_pair:
            return _for_vectors(value.first, value.fault.rows if value.fault else None, finding)
        return script_for(value.first, finding)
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
    if isinstance(value, VectorComparison):
        return _for_vectors(value, None, finding)
    return None


def _script(finding: Finding, facts: Facts, **metrics: Any) -> Script:
    if short := script_facts.shortened(facts):
        metrics["script"] = short
    header = f"{REPRO_HEADER} It shows a defect of {slug(finding.subject)}."
    return Script(f"{header}\n{script_text(facts, whole=True)}", metrics)


def _facts_for(template: str, comparison: VectorComparison | LogprobComparison) -> Facts | None:
    """What every script about a model begins with. None if the engine does not say how that script is to run it."""
    facts = script_facts.engine(comparison.spec, comparison.reference.model, comparison.capture)
    return facts | {"template": template} if has_part(engine_named(facts["kind"]), template) else None


def _for_sampler(run: SamplerRun, finding: Finding) -> Script | None:
    record = next(path.record for path in run.paths if path.finding.subject == finding.subject)
    if not (has_part(made_by(run.origin), "filter") and record.of("smallest")):
        return None
    return _script(finding, script_facts.sampler(run.spec, run.capture, record))


def _for_vectors(comparison: VectorComparison, rows: list[int] | None, finding: Finding) -> Script | None:
    """For embeddings and for scores. `rows` are the fewest that show the defect, if those are known."""
    capture, reference = comparison.capture, comparison.reference
    are_scores = reference.model.is_scorer
    repeats = any(cause.id == "state" for cause in finding.causes) or finding.metrics.get("curve") == "unrepeatable"
    if comparison.are_logits or not (comparison.failing.any() or repeats):
        return None
    if are_scores and not _one_score_shows_it(comparison, rows):
        return None
    if not (facts := _facts_for("scores" if are_scores else "embeddings", comparison)):
        return None
    engine = engine_named(facts["kind"])
    badness = np.where(comparison.failing, np.nan_to_num(comparison.ratios, nan=np.inf), 0)
    if are_scores:
        rows = rows or [int(badness.argmax())]
    elif not engine.is_live:
        rows = sorted(np.argsort(-badness)[:SAVED_ROWS].tolist())
    elif not rows:
        first = max(0, int(badness.argmax()) - MOST_TEXTS // 2)
        rows = list(range(len(badness)))[first : first + MOST_TEXTS]
    worst, texts = rows[int(badness[rows].argmax())], [capture.inputs[row] for row in rows]
    limit = None if engine.cuts_long_texts else capture.settings.get("max_length")
    facts |= script_facts.recipe(reference.recipe, reference.max_length) | _allowance(comparison, rows)
    facts |= {
        "texts": [text.to_json() for text in texts],
        "row": rows.index(worst),
        "truncates": bool(limit and reference.uncut_lengths(texts).max() > limit),
        "repeats": repeats,
        "all_fail": bool(comparison.failing[rows].all()),
    }
    if not engine.is_live:
        facts["vectors"] = capture.vectors[rows].tolist()
    smallest = {
        "text": capture.inputs[worst].to_json(),
        "reference_ids": reference.token_ids(capture.inputs)[worst].tolist(),
        "engine_ids": capture.token_ids[worst].tolist() if capture.token_ids else None,
    }
    return _script(finding, facts, smallest_input=smallest)


def _one_score_shows_it(comparison: VectorComparison, rows: list[int] | None) -> bool:
    """The script for scores knows only a classification head, on one plain pair or text."""
    reference = comparison.reference
    is_templated = reference.recipe.chat and are_pairs(comparison.capture.inputs)
    is_plain = reference.model.source.classifies and not is_templated
    return bool(is_plain and comparison.same_width and comparison.failing.any()) and len(rows or []) <= 1


def _allowance(comparison: VectorComparison, rows: list[int]) -> Facts:
    """How the script measures the error of these rows, and how much of it rounding can explain."""
    metric, allowed = comparison.metric, np.nan_to_num(comparison.allowed[rows], nan=0.1)
    if not isinstance(metric, ScoreMetric):
        return {"tolerances": [rounded(error + FLOAT32_REFERENCE) for error in allowed]}
    return {
        "tolerances": [rounded(error + 10 * FLOAT32_REFERENCE) for error in allowed],
        "are_pairs": are_pairs(comparison.capture.inputs),
        "activations": list(comparison.reference.recipe.score_activations),
        "storing": [rounded(metric.relative), rounded(metric.absolute)],
    }


def _for_trace(trace: Trace, finding: Finding) -> Script | None:
    """Clearly wrong outputs make the simpler script. Otherwise it checks the wrong stage."""
    if trace.capture.inside and trace.capture.inside.body["planted"]:
        return None
    of_outputs = _for_vectors(trace.comparison, None, finding)
    if of_outputs and trace.comparison.verdict == "defect":
        return of_outputs
    return _for_stage(trace, finding) or of_outputs


def _for_stage(trace: Trace, finding: Finding) -> Script | None:
    reference = trace.reference
    if not trace.culprit or finding.where != trace.culprit.name or reference.model.is_scorer:
        return None
    if not (facts := _facts_for("stage", trace.comparison)):
        return None
    facts |= script_facts.recipe(reference.recipe, reference.max_length)
    if trace.only_in_decode or facts["adapter"] or trace.settings.get("tensor_parallel_size", 1) > 1:
        return None  # the script hooks one process, in one pass
    has_own_pooler = not engine_named(facts["kind"]).is_hugging_face
    if finding.where == "pooler" and (not has_own_pooler or facts["needs_modules"] or trace.comparison.are_logits):
        return None  # the script can only compare an engine's own pooler with a plain pooling
    if finding.where not in (names := [*(StoredTrace(trace.capture).sketched or trace.table["stage"]), "pooler"]):
        return None
    facts |= script_facts.stage(trace.stages, trace.culprit.name, names)
    return _script(finding, facts | {"texts": trace.capture.texts, "generates": trace.comparison.are_logits})


def _for_token_ids(comparison: LogprobComparison, finding: Finding) -> Script | None:
    metrics = finding.metrics
    if not (facts := _facts_for("token_ids", comparison)):
        return None
    facts |= {"chat": metrics["chat"], "by_file": metrics["expected_from"] == "tokenizer.json"}
    return _script(finding, facts | {"texts": [metrics["smallest_prompt"]], "is_json": True})


def _for_stopping(comparison: LogprobComparison, finding: Finding) -> Script | None:
    if not ((facts := _facts_for("stopping", comparison)) and "end_ids" in finding.metrics):
        return None
    return _script(finding, facts | {"texts": [], "end": finding.metrics["end_ids"][0]})


def _showing_it(comparison: LogprobComparison, finding: Finding) -> tuple[str, str] | None:
    """The generation whose prompts show the defect, and what the script checks of it."""
    metrics = finding.metrics
    if metrics.get("shown_by") in ("single tokens", "bias"):
        return None  # the script asserts on the mean error, in which this fault does not show
    if metrics["question"] == "unstated settings" and shipped_defaults(comparison.reference.model):
        return None  # the script allows no defaults, so it would fail on a right engine too
    if metrics["question"] == "state":
        name = metrics.get("conditions", ["drafted samples"])[0]
        if name == "aborted" or (name == "beside" and not comparison.spec.is_local):
            return None  # the script sends a server one request at a time, and waits for each
        return name, "samples" if name == "drafted samples" else "greedy" if metrics.get("shown_by") else "values"
    if metrics.get("shown_by") == "greedy":
        return "greedy unstated", "greedy"
    if metrics["question"] == "logprobs":
        worst = comparison.counted["generation"][comparison.counted["error"].fillna(np.inf).idxmax()]
        return worst if worst in ("long", "edges") else "greedy", "values"
    return LOGPROB_CHECKS.get(metrics["question"])


def _for_generator(comparison: LogprobComparison, finding: Finding) -> Script | None:
    capture, metrics = comparison.capture, finding.metrics
    if own := {"token ids": _for_token_ids, "end of text": _for_stopping}.get(metrics["question"]):
        return own(comparison, finding)
    if not ((facts := _facts_for("logprobs", comparison)) and (case := _showing_it(comparison, finding))):
        return None
    if "ids as a prompt" in capture.unavailable:
        return None
    name, check = case
    generation = capture.generations[name]
    request = {
        key: value for key, value in generation.settings.items() if not key.startswith(("presence", "frequency"))
    }
    if request.get("top_k") == 0:
        request["top_k"] = engine_named(facts["kind"]).no_top_k
    tolerance = comparison.tolerance or comparison.limits.rounding * float(comparison.tokens["floor"].mean())
    is_own = name in ("greedy", "greedy unstated", "sampled", "unstated") and not any(
        own.is_conversation for own in capture.inputs
    )
    texts = capture.texts if is_own else [len(ids) // STAND_IN_TOKENS + 1 for ids in generation.prompts]
    copies = max(1, len(generation.prompts) // len(texts[: script_facts.SHORT_TEXTS])) if check == "samples" else 1
    earlier = capture.generations["edges"].prompts if name in FROM_THE_CACHE else []
    facts |= {
        "check": check,
        "prompts": earlier + generation.prompts,
        "texts": texts,
        "copies": 2 if earlier else copies,
        "in_turn": bool(earlier),
        "gguf": comparison.reference.model.source.gguf,
        "request": request,
        "new_tokens": max(len(row.tokens) for row in generation.rows),
        "tolerance": rounded(max(tolerance, SAMPLED_LOGPROBS) if name == "sampled" else tolerance),
        "tie_margin": rounded(comparison.tie_margin),
        "is_float32": comparison.precision == "float32",
        "convention": metrics.get("expected_convention", "raw"),
    }
    return _script(finding, facts)
