"""What each template in scripts/ needs to know, as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from numdrift.engines.local import checkpoint_of
from numdrift.inputs.model import Model
from numdrift.load.driver import Measurements
from numdrift.measure.stages import StageErrors, stage_limits
from numdrift.protocol.recipe import Recipe
from numdrift.protocol.sampling import Case
from numdrift.protocol.stage_modules import POST_NORM, PRE_NORM, TOKEN_TABLES
from numdrift.records.files import cache_folder
from numdrift.records.public_names import API_PATH
from numdrift.records.sampler_captures import PathRecord, SamplerCapture
from numdrift.records.spec import EngineSpec
from numdrift.records.urls import endpoint_path
from numdrift.samplers.judging import as_stated

Facts = dict[str, Any]
SETTINGS = (
    "dtype",
    "device",
    "attn_implementation",
    "max_length",
    "padding_side",
    "batch_size",
    "normalize",
    "pooling",
)
FILTER_FUNCTIONS = {
    **dict.fromkeys(("triton", "triton small-batch"), "apply_top_k_top_p_triton"),
    **dict.fromkeys(("pytorch", "cpu"), "apply_top_k_top_p_pytorch"),
    "cpu kernel": "apply_top_k_top_p_cpu",
    "gumbel": "gumbel_sample",
    "flashinfer": "flashinfer_sample",
    "warpers": "TopPLogitsWarper",
}
NEEDED_TO_START = ("enforce_eager", "max_model_len")  # of the arguments that numdrift adds to vLLM's
DRAWING_PATHS = ("gumbel", "sampled tokens", "flashinfer")
FLOAT32_PARTS = 2e-7  # transformers computes norms and rotary angles in float32, whatever the model's dtype
SHORT_TEXTS, SHORT_CHARACTERS, SHORT_LOGITS = 4, 1000, 256  # the most that the script in issue.md holds
STAND_IN_LENGTH = 36  # characters of the sentence that `script_text` repeats


def rounded(tolerance: float) -> float:
    return float(f"{tolerance:.3g}")


def server(url: str, served_model: str, spec: EngineSpec) -> Facts:
    parts = urlsplit(url)
    base = f"{parts.scheme}://{parts.netloc}{endpoint_path(parts._replace(query=''), '')}"
    return {"url": base.rstrip("/"), "served_model": served_model, "key_variable": spec.get("api_key_env", "")}


def scoring_request(spec: EngineSpec, settings: dict[str, Any]) -> Facts:
    """Where a reranker or classifier answered, and what else it was sent."""
    parts, route = urlsplit(spec.get("url")), settings["route"]
    prefix = API_PATH.sub("", route)
    url = f"{parts.scheme}://{parts.netloc}{prefix}"
    return {"url": url, "route": route.removeprefix(prefix).rstrip("/"), "request": settings["request_fields"]}


def engine(spec: EngineSpec, model: Model, capture: Any) -> Facts:
    """How to start the engine. A recorded capture of vLLM stands for a plain vLLM in its dtype."""
    settings, own = capture.settings, checkpoint_of(spec, model).source
    kind = "vllm" if capture.origin.get("kind") == "vllm" else spec.kind
    facts = {
        "kind": kind if kind in ("vllm", "hf", "st", "openai") else "file",
        "model": model.source.name,
        "revision": model.source.revision,
        "remote_code": model.source.trust_remote_code,
        "subfolder": model.source.subfolder,
        "adapter": model.source.adapter,
        "engine_adapter": own.adapter,
        "engine_model": own.name,
        "engine_revision": own.revision,
        "settings": {name: settings[name] for name in SETTINGS if name in settings},
    }
    if kind == "openai":
        return facts | server(spec.get("url"), settings["served_model"], spec)
    if kind == "vllm":
        # A capture may come from anyone, so it names no argument itself.
        arguments = dict(spec.arguments) if spec.is_live else {}
        added = settings.get("set_by_numdrift", {})
        arguments = {name: added[name] for name in NEEDED_TO_START if name in added} | arguments
        arguments |= {name: value for name, value in added.items() if "lora" in name}
        environment = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}  # all texts then reach the scheduler together
        if "env.VLLM_USE_FLASHINFER_SAMPLER" in added:
            environment["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
        if settings.get("device") == "cpu":
            size = model.size().up_to(added["max_model_len"]) if "max_model_len" in added else model.size()
            environment["VLLM_CPU_KVCACHE_SPACE"] = str(size.cache_bytes // 2**30 + 1)
        facts |= {"arguments": arguments | {"dtype": settings["dtype"]}, "has_runner": _has_runner(capture)}
        facts["environment"] = environment | spec.get("env", {})
    return facts


def _has_runner(capture: Any) -> bool:
    """`runner="pooling"` replaced `task="embed"` in the course of 0.10."""
    versions = capture.environment.get("versions", {})
    release = str(versions.get("vllm") or versions.get("vllm-cpu") or "").split(".")[:2]
    return all(part.isdecimal() for part in release) and [int(part) for part in release] > [0, 10]


def recipe(declared: Recipe, max_length: int) -> Facts:
    """`needs_modules`: only sentence-transformers builds this model's vector."""
    return {
        "prompt": declared.prompt,
        "pooling": list(declared.pooling),
        "normalize": declared.normalize,
        "lower_case": declared.lower_case,
        "chat": bool(declared.chat),
        "needs_modules": bool(declared.modules or declared.chat or declared.dimensions or not declared.include_prompt),
        "max_length": max_length,
    }


def stage(stages: Sequence[StageErrors], name: str) -> Facts:
    """The stage's worst text, and the points whose values the stage can depend on: those since its block began."""
    names = [each.name for each in stages]
    errors, earlier = stages[names.index(name)], names[: names.index(name)]
    starts = [index for index, each in enumerate(earlier) if each.endswith(("embeddings", ".output"))]
    points = [*earlier[starts[-1] :], name] if starts else [name]
    layout = PRE_NORM if "final_norm" in names else POST_NORM
    row = int(errors.rows[np.nan_to_num(errors.own_ratios, nan=0).argmax()])
    allowed = stage_limits(errors.precision).rounding * errors.own_floors[errors.rows == row].max()
    return {
        "template": "stage",
        "stage": name,
        "row": row,
        "points": [_point(each, layout) for each in (earlier[-1:] if name == "pooler" else points)],
        "token_tables": [[f".{table}"] for table in TOKEN_TABLES],
        "tolerance": rounded(allowed + FLOAT32_PARTS),
    }


def _point(stage: str, layout: dict[str, tuple[str, list[list[str]]]]) -> Facts:
    """Modules are found by the ends of their names."""
    if stage == "embeddings":
        return {"side": "in", "choices": [[".0"]]}
    if stage == "final_norm":
        return {"side": "out", "choices": [[".norm"], [".ln_f"]]}
    _, layer, part = stage.split(".", 2)
    if part == "output":
        return {"side": "block", "choices": [[f".{layer}"]]}
    side, choices = layout[part]
    return {"side": side, "choices": [[f".{layer}.{module}" for module in modules] for modules in choices]}


def sampler(spec: EngineSpec, capture: SamplerCapture, record: PathRecord) -> Facts:
    """Cases of one contiguous row and a wrong count go into one table. Of other cases, only the first is used."""
    kind, cases = capture.origin["kind"], [_case(trial.case) for trial in record.of("smallest")]
    counted = [case for case, trial in zip(cases, record.of("smallest")) if _shows_by_count(case, trial.outcome)]
    by_count = kind != "function" and cases[0] in counted
    file = str(Path(spec.get("path")).absolute()) if spec.kind == "function" else ""
    if kind == "vllm-kernel":
        file = str(cache_folder() / "kernels" / capture.origin["version"])
    production = {name: rows for rows, name in capture.production.get("on a GPU", [])}
    has_small_batch_kernel = any(path.name == "triton small-batch" for path in capture.paths)
    has_small_batch_kernel |= "triton small-batch" in production
    on_gpu = bool(capture.environment.get("gpu")) and spec.get("device") != "cpu"
    return {
        "template": "draws" if kind != "function" and record.name in DRAWING_PATHS else "filter",
        "kind": kind,
        "path": record.name,
        "function": "" if kind == "function" else FILTER_FUNCTIONS.get(record.name, "TopKTopPSampler"),
        "file": file,
        "device": "cuda" if on_gpu else "cpu",
        "loads_alone": kind == "vllm-kernel" or not on_gpu,
        "rows": production.get("triton", 65) if record.name == "triton" and has_small_batch_kernel else 1,
        "by_count": by_count,
        "cases": counted if by_count else cases[:1],
    }


def _case(case: Case) -> Facts:
    filters, storage = [as_stated(case, row) for row in range(case.rows)], case.storage()
    return {
        "logits": [[float(str(value)) for value in row] for row in case.logits],
        "k": case.k,
        "p": case.p,
        "offset": case.geometry[0],
        "strides": list(case.geometry[1:]),
        "cells": len(storage),
        "padding": float(str(storage[-1])),
        "allowed": [[int(exact.fewest()), int(exact.bounds()[1])] for exact in filters],
    }


def _shows_by_count(case: Facts, outcome: Any) -> bool:
    (fewest, most), *other_rows = case["allowed"]
    is_plain = not other_rows and case["offset"] == 0 and case["strides"] == [len(case["logits"][0]), 1]
    return is_plain and fewest == most and outcome.kept is not None and outcome.kept[0].sum() != most


def endpoint(spec: EngineSpec, found: Measurements) -> Facts:
    plan = found.plan
    return {
        **server(plan.url if spec.kind == "openai" else "http://127.0.0.1:8000/v1", plan.model, spec),
        "template": "endpoint",
        "kind": "openai",
        "texts": list(found.values.idle) or ["Why does ice float?", "The train leaves at noon."],
        "generates": plan.generates,
        "chat": plan.endpoint == "chat",
        "concurrency": plan.concurrency,
        "batch_size": plan.batch_size,
        "output_tokens": plan.output_tokens,
        "tolerance": found.values.widest_limit,
    }


def shortened(facts: Facts) -> Facts | None:
    """The facts of the script in issue.md, which a finding stores. None if its case is too large to spell out."""
    if "cases" in facts:
        cases = [case for case in facts["cases"] if np.size(case["logits"]) <= SHORT_LOGITS]
        return facts | {"cases": cases} if cases else None
    texts = facts["texts"]
    if facts.get("are_pairs"):
        brief = [[side if len(side) <= SHORT_CHARACTERS else stand_in(side) for side in pair] for pair in texts]
        return {name: value for name, value in facts.items() if name != "vectors"} | {"texts": brief}
    short = {name: value for name, value in facts.items() if name not in ("vectors", "prompts")}
    if len(texts) > SHORT_TEXTS and "row" in facts:
        short |= {"texts": [texts[facts["row"]]], "texts_in_all": len(texts), **_around_the_worst(facts)}
    elif len(texts) > SHORT_TEXTS:
        short |= {"texts": texts[:SHORT_TEXTS], "texts_in_all": len(texts)}
    return short | {
        "texts": [
            text if isinstance(text, int) or len(text) <= SHORT_CHARACTERS else stand_in(text)
            for text in short["texts"]
        ]
    }


def _around_the_worst(facts: Facts) -> Facts:
    """A defect that spares some texts may depend on the batch, so stand-ins keep the batch's shape."""
    if "tolerances" not in facts:
        return {"row": 0}
    if facts["all_fail"]:
        return {"row": 0, "tolerances": [facts["tolerances"][facts["row"]]]}
    return {"batch": [stand_in(text) for text in facts["texts"]], "tolerances": [max(facts["tolerances"])]}


def stand_in(text: str) -> int:
    """A number among a script's texts stands for one sentence repeated that often, to about the text's length."""
    return max(1, round(len(text) / STAND_IN_LENGTH))
