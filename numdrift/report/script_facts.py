"""What each template in scripts/ needs to know, as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from numdrift.engines.engine import Facts
from numdrift.engines.kinds import made_by
from numdrift.engines.kinds.openai import server_facts
from numdrift.engines.local import checkpoint_of
from numdrift.engines.spec import EngineSpec
from numdrift.inputs.model import Model
from numdrift.load.driver import Measurements
from numdrift.measure.stages import StageErrors, stage_limits
from numdrift.protocol.architecture import POST_NORM, PRE_NORM, TOKEN_TABLES
from numdrift.protocol.capture import Capture
from numdrift.protocol.recipe import Recipe
from numdrift.protocol.sampling import FilterCase
from numdrift.records.captures import LogprobCapture
from numdrift.records.sampler_captures import PathRecord, SamplerCapture
from numdrift.records.sentences import Public
from numdrift.samplers.judging import as_stated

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
FLOAT32_PARTS = 2e-7  # transformers computes norms and rotary angles in float32, whatever the model's dtype
# The most that the script in issue.md holds
SHORT_TEXTS = 4
SHORT_CHARACTERS = 1000
SHORT_LOGITS = 256
LOCAL_SERVER = "http://127.0.0.1:8000/v1"  # in place of the one that numdrift has started
STAND_IN_LENGTH = 36  # characters of the sentence that `script_text` repeats


def rounded(tolerance: float) -> float:
    return float(f"{tolerance:.3g}")


def engine(spec: EngineSpec, model: Model, capture: Capture | LogprobCapture) -> Facts:
    """How to start the engine."""
    maker = made_by(capture.origin)
    scripted = maker if maker.is_scripted_from_capture else spec.engine
    own = checkpoint_of(spec, model).source
    return {
        "kind": scripted.kind,
        "model": model.source.name,
        "revision": model.source.revision,
        "remote_code": model.source.trust_remote_code,
        "subfolder": model.source.subfolder,
        "adapter": model.source.adapter,
        "engine_adapter": own.adapter,
        "engine_model": own.name,
        "engine_revision": own.revision,
        "engine_prompt": capture.settings.get("prompt", ""),
        "settings": {name: capture.settings[name] for name in SETTINGS if name in capture.settings},
        **scripted.script_facts(spec, model, capture),
    }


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


def stage(stages: Sequence[StageErrors], name: str, names: list[str]) -> Facts:
    """The stage's worst text, and the points whose values the stage can depend on: those since its block began.

    `names` are the stages whose modules have the usual names, by which the script finds them.
    """
    errors = next(each for each in stages if each.name == name)
    earlier = names[: names.index(name)]
    starts = [index for index, each in enumerate(earlier) if each.endswith(("embeddings", ".output"))]
    points = [*earlier[starts[-1] :], name] if starts else [name]
    layout = PRE_NORM if "final_norm" in names else POST_NORM
    row = errors.worst_row
    allowed = stage_limits(errors.precision).rounding * errors.own_floors[errors.rows == row].max()
    return {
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
    maker, trials = made_by(capture.origin), record.of("smallest")
    on_gpu = bool(capture.environment.get("gpu")) and spec.get("device") != "cpu"
    cases = [_case(trial.case) for trial in trials]
    counted = [case for case, trial in zip(cases, trials) if _shows_by_count(case, trial.outcome)]
    facts = {
        "template": "filter",
        "kind": maker.kind,
        "path": Public(record.name),
        "function": "",
        "file": "",
        "device": "cuda" if on_gpu else "cpu",
        "loads_alone": not on_gpu,
        "rows": 1,
        "by_count": cases[0] in counted,
        **maker.filter_facts(spec, capture, record.name),
    }
    return facts | {"cases": counted if facts["by_count"] else cases[:1]}


def _case(case: FilterCase) -> Facts:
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
        **server_facts(plan.url if spec.engine.is_server else LOCAL_SERVER, plan.model, spec),
        "template": "endpoint",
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
    short = {name: value for name, value in facts.items() if name not in ("vectors", "prompts")}
    if len(texts) > SHORT_TEXTS and "row" in facts:
        short |= {"texts": [texts[facts["row"]]], "texts_in_all": len(texts), **_around_the_worst(facts)}
    elif len(texts) > SHORT_TEXTS:
        short |= {"texts": texts[:SHORT_TEXTS], "texts_in_all": len(texts)}
    return short | {"texts": [_brief(text) for text in short["texts"]]}


def _brief(text: str | int | list[str]) -> object:
    """A pair is a list of its two texts."""
    if isinstance(text, list):
        return [_brief(side) for side in text]
    return text if isinstance(text, int) or len(text) <= SHORT_CHARACTERS else stand_in(text)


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
