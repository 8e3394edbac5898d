"""Scripts that show a defect without numdrift. User text enters them only as Python literals."""

from __future__ import annotations

import pprint
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import jinja2
import numpy as np

from numdrift.engines.lab import Lab
from numdrift.engines.local import checkpoint_of
from numdrift.engines.process import DEFAULT_ENVIRONMENT
from numdrift.inputs.model import Model
from numdrift.load.driver import Measurements
from numdrift.records.files import PACKAGE, REPRO_HEADER, cache_folder, digest, slug, write_atomically
from numdrift.records.results import Finding
from numdrift.records.spec import EngineSpec
from numdrift.records.urls import endpoint_path
from numdrift.samplers.findings import PathResult
from numdrift.samplers.judging import as_stated
from numdrift.studies.judging import Measured
from numdrift.studies.logprob_judging import Aligned

FLOAT32_REFERENCE = 3e-6  # the script's own reference is float32, not float64
MOST_TEXTS, SAVED_ROWS = 512, 4


def _write(out: Path, notebook: str, finding: Finding, template: str, **values: Any) -> None:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "scripts"),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters["py"] = lambda value: pprint.pformat(value, width=110, compact=True, sort_dicts=False)
    name = f"repro/{notebook}-{digest(finding.subject)[:6]}.py"
    header = f"{REPRO_HEADER} It shows a defect of {slug(finding.subject)}."
    write_atomically(out / name, templates.get_template(f"{template}.py.jinja").render(header=header, **values))
    finding.metrics["repro"] = name


def _server(url: str, served_model: str, spec: EngineSpec) -> dict[str, Any]:
    parts = urlsplit(url)
    base = f"{parts.scheme}://{parts.netloc}{endpoint_path(parts._replace(query=''), '')}"
    return {"url": base.rstrip("/"), "served_model": served_model, "key_variable": spec.get("api_key_env", "")}


def _engine(spec: EngineSpec, model: Model, capture: Any) -> dict[str, Any]:
    """How to start the engine. A recorded capture of vLLM stands for a plain vLLM in its dtype."""
    settings, source = capture.settings, checkpoint_of(spec, model).source
    kind = "vllm" if capture.origin.get("kind") == "vllm" else spec.kind
    values = {
        "kind": kind,
        "source": model.source,
        "settings": settings,
        "engine_model": source.name,
        "engine_revision": source.revision,
    }
    if kind == "vllm":
        own = spec.arguments if spec.is_live else {}
        # A capture may come from anyone, so it names no argument itself.
        defaults = {"enforce_eager": True} if "enforce_eager" in settings.get("set_by_numdrift", {}) else {}
        cache = (
            {"VLLM_CPU_KVCACHE_SPACE": str(model.size().cache_bytes // 2**30 + 1)}
            if settings.get("device") == "cpu"
            else {}
        )
        values["arguments"] = {**defaults, **own, "dtype": settings["dtype"]}
        values["environment"] = {**DEFAULT_ENVIRONMENT, **cache, **spec.get("env", {})}
    return values | (_server(spec.get("url"), settings["served_model"], spec) if kind == "openai" else {})


def for_embeddings(lab: Lab, notebook: str, measured: Measured, rows: list[int] | None = None) -> None:
    """No script is written where the vectors are within rounding, since it could not fail."""
    spec, capture, comparison, finding = measured.spec, measured.capture, measured.comparison, measured.finding
    repeats = any(cause.id == "state" for cause in finding.causes) or finding.metrics.get("curve") == "unrepeatable"
    if not (comparison.failing.any() or repeats):
        return
    values = _engine(spec, lab.model, capture)
    badness = np.where(comparison.failing, np.nan_to_num(comparison.ratios, nan=np.inf), 0)
    worst = int(badness.argmax())
    if values["kind"] == "file":
        rows = sorted(np.argsort(-badness)[:SAVED_ROWS].tolist())
    rows = rows or list(range(len(badness)))[max(0, worst - MOST_TEXTS // 2) :][:MOST_TEXTS]
    worst = worst if worst in rows else rows[int(badness[rows].argmax())]
    finding.metrics["smallest_input"] = {
        "text": capture.texts[worst],
        "reference_ids": lab.reference.token_ids(capture.texts)[worst].tolist(),
        "engine_ids": capture.token_ids[worst].tolist() if capture.token_ids else None,
    }
    _write(
        lab.out,
        notebook,
        finding,
        "embeddings",
        **values,
        recipe=lab.reference.recipe,
        max_length=lab.reference.max_length,
        engine_prompt=capture.settings.get("prompt", ""),
        texts=[capture.texts[row] for row in rows],
        vectors=capture.vectors[rows].tolist() if values["kind"] == "file" else [],
        tolerances=[float(f"{e + FLOAT32_REFERENCE:.3g}") for e in np.nan_to_num(comparison.allowed[rows], nan=0.1)],
        repeats=repeats,
    )


def for_sampler(out: Path, notebook: str, path: PathResult) -> None:
    trials = path.record.of("smallest") or path.record.of("grid")
    case, origin = trials[0].case, path.capture.origin
    file = str(Path(path.spec.get("path")).absolute()) if path.spec.kind == "function" else ""
    if origin["kind"] == "vllm-kernel":
        file = str(cache_folder() / "kernels" / origin["version"] / "v1/sample/ops/topk_topp_triton.py")
    loader = (PACKAGE / "workers/sampling/triton_kernel.py").read_text("utf-8").partition("import annotations\n")[2]
    filters = [as_stated(case, row) for row in range(case.rows)]
    _write(
        out,
        notebook,
        path.finding,
        "sampler",
        kind=origin["kind"],
        path=path.record.name,
        file=file,
        loader=re.sub(r"^import torch\n", "", loader, flags=re.MULTILINE),
        case=case,
        logits=[[float(str(value)) for value in row] for row in case.logits],
        cells=len(case.storage()),
        sentinel=float(case.storage()[-1]),
        allowed=[(exact.fewest(), exact.bounds()[1]) for exact in filters],
    )


def for_logprobs(out: Path, notebook: str, finding: Finding, aligned: Aligned) -> None:
    capture, question = aligned.capture, finding.subject.rpartition(" / ")[2]
    name, check = {
        "logprobs": ("greedy", "values"),
        "token ids": ("greedy", "token ids"),
        "greedy text": ("greedy", "greedy"),
        "logprob mode": ("sampled", "values"),
        "sampling": ("sampled", "samples"),
        "unstated settings": ("greedy unstated", "greedy")
        if finding.metrics.get("shown_by") == "greedy"
        else ("unstated", "samples"),
    }[question]
    values = _engine(aligned.spec, aligned.reference.model, capture)
    if values["kind"] == "file":
        return
    generation = capture.generations[name]
    request = {
        key: value for key, value in generation.settings.items() if not key.startswith(("presence", "frequency"))
    }
    if request.get("top_k") == 0 and values["kind"] != "hf":
        request["top_k"] = -1
    allowed = aligned.spec.get("tolerance") or aligned.limits.rounding * float(aligned.tokens["floor"].mean())
    _write(
        out,
        notebook,
        finding,
        "logprobs",
        **values,
        check=check,
        generation=generation,
        request=request,
        new_tokens=max(len(row.tokens) for row in generation.rows),
        tolerance=float(f"{max(allowed, 1e-3 if name == 'sampled' else 0):.3g}"),
        tie_margin=float(f"{aligned.tie_margin:.3g}"),
        fine=aligned.precision == "float32",
        convention=finding.metrics.get("expected_convention", "raw"),
        text=capture.texts[finding.metrics.get("row", 0)],
        chat=bool(finding.metrics.get("chat")),
    )


def for_endpoint(out: Path, notebook: str, finding: Finding, spec: EngineSpec, found: Measurements) -> None:
    plan, texts = found.plan, list(found.values.idle) or ["Why does ice float?", "The train leaves at noon."]
    values = _server(plan.url if spec.kind == "openai" else "http://127.0.0.1:8000/v1", plan.model, spec)
    _write(
        out,
        notebook,
        finding,
        "endpoint",
        **values,
        kind="openai",
        plan=plan,
        texts=texts,
        tolerance=found.values.limit,
    )
