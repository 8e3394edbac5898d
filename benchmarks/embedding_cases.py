"""The scorecard's cases for embedders: faults in the planted engine, and real engines with a wrong argument."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import faults
import numpy as np
import planted
from scorecard_cases import HEALTHY, ONE_FAULT, OUTSIDE, TWO_FAULTS, CaseSelection, PlantedFault, ScorecardCase
from scorecard_models import DECODER_EMBEDDER, ModelPlan, Models, Overflow

import numdrift as nd

MINILM = ModelPlan("sentence-transformers/all-MiniLM-L6-v2")
E5 = ModelPlan("intfloat/e5-small-v2")
DECODER = ModelPlan(DECODER_EMBEDDER)
MODELS = (MINILM, E5, DECODER)
DTYPES = ("float32", "float16", "bfloat16")
TEXTS_PER_CASE = 28
LONGEST_TEXT = 400  # characters
DRAWS_PER_FAULT = 2
DRAWS_OF_TWO_FAULTS = 14
HEALTHY_SCRIPTS = [{}, {"batch_size": 4}, {"batch_size": 8, "sort": True}, {"attention": "eager", "batch_size": 3}]
# One of each of these makes no sense, or cannot be told from a single fault.
CLASHES = [
    {"state", "order"},
    {"state", "dimensions"},
    {"pooling", "running-sum"},
    {"padding", "running-sum"},
    {"precision", "running-sum"},
]
MISCONFIGURED = [
    (MINILM, "vllm:dtype=bfloat16,pooler_config.pooling_type=CLS", "pooling"),
    (MINILM, "vllm:dtype=float32,pooler_config.use_activation=false", "normalization"),
    (MINILM, 'vllm:dtype=float32,hf_overrides={"hidden_act": "gelu_new"}', "activation"),
    (MINILM, "vllm:dtype=bfloat16,max_model_len=40", "truncation"),
    (MINILM, "st:dtype=float32,padding_side=left,batch_size=6", "position-ids"),
    (
        DECODER,
        "vllm:dtype=float32,pooler_config.pooling_type=MEAN,enable_prefix_caching=false,enable_chunked_prefill=false",
        "pooling",
    ),
    (DECODER, 'vllm:dtype=float32,hf_overrides={"is_causal": false}', "attention-mask"),
]


@dataclass(frozen=True)
class DrawnEngine:
    group: str
    model: ModelPlan
    dtype: str
    changes: dict[str, faults.Fault]  # by name


def planted_cases(seed: int, models: Models, selection: CaseSelection) -> Iterator[ScorecardCase]:
    rng = random.Random(seed)
    texts = _draw_texts(rng)
    engines = [engine for engine in _draw_engines(rng, seed, models) if selection.has_model(engine.model.name)]
    engines = [engine for engine in engines if selection.takes_next(engine.group)]
    for engine in sorted(engines, key=lambda engine: engine.model.name):  # so that each model is loaded once
        yield _case_of(engine, models.path(engine.model), texts[engine.model.name])


def _draw_texts(rng: random.Random) -> dict[str, list[str]]:
    bundled = nd.read_texts(Path(__file__).parents[1] / "data" / "texts.jsonl")
    short = [text for text in bundled if len(text) < LONGEST_TEXT]
    return {model.name: rng.sample(short, TEXTS_PER_CASE) for model in MODELS}


def _draw_engines(rng: random.Random, seed: int, models: Models) -> Iterator[DrawnEngine]:
    def with_faults(group: str, names: list[str], table: dict[str, faults.Draw], turn: int) -> Iterator[DrawnEngine]:
        """The first model, from the one whose turn it is, that can have all of these faults; if there is one."""
        for attempt in range(len(MODELS) * len(DTYPES)):
            model, dtype = MODELS[(turn + attempt) % len(MODELS)], rng.choice(DTYPES)
            changes = {name: table[name](rng, models.path(model), dtype) for name in names}
            keys = [key for change in changes.values() for key in change or {}]
            if all(changes.values()) and len(keys) == len(set(keys)):
                yield DrawnEngine(group, model, dtype, changes)
                return

    for index, name in enumerate(faults.IN_CATALOGUE):
        for turn in range(DRAWS_PER_FAULT):
            yield from with_faults(ONE_FAULT, [name], faults.IN_CATALOGUE, index + turn + seed)
    width = planted.checkpoint(models.path(DECODER))[0].config.hidden_size
    for _ in range(DRAWS_PER_FAULT):
        word, value = rng.choice([" the", " and", " of", " a"]), rng.uniform(7e4, 3e5)
        overflow = Overflow(word, rng.randrange(width), value)
        yield DrawnEngine(ONE_FAULT, ModelPlan(DECODER_EMBEDDER, overflow=overflow), "float16", {"overflow": {}})
    for turn in range(DRAWS_OF_TWO_FAULTS):
        names = rng.sample([name for name in faults.IN_CATALOGUE if "(" not in name], 2)
        if set(names) not in CLASHES:
            yield from with_faults(TWO_FAULTS, names, faults.IN_CATALOGUE, turn)
    for index, name in enumerate(faults.OUTSIDE):
        for turn in range(DRAWS_PER_FAULT):
            yield from with_faults(OUTSIDE, [name], faults.OUTSIDE, index + turn + seed)
    for dtype in DTYPES:
        for model in MODELS:
            yield DrawnEngine(HEALTHY, model, dtype, {HEALTHY: rng.choice(HEALTHY_SCRIPTS)})


def _case_of(engine: DrawnEngine, model: str, texts: list[str]) -> ScorecardCase:
    def embed(dtype: str, names: list[str]) -> np.ndarray:
        together = {key: value for name in names for key, value in engine.changes[name].items()}
        return planted.embed(model, texts, dtype, together)

    def is_visible(name: str) -> bool:
        """Whether taking this fault away moves some text by more than the limit of a defect."""
        if np.isnan(vectors).any():
            return True
        if engine.dtype == "float32":
            limit = 1e-5
        else:
            limit = 3.5 * np.quantile(_errors(embed(engine.dtype, []), embed("float32", [])), 0.9)
        without = embed(engine.dtype, [other for other in engine.changes if other != name])
        return not _errors(vectors, without).max() <= limit

    vectors = embed(engine.dtype, list(engine.changes))
    planted_faults = [_fault(name, engine, is_visible(name)) for name in engine.changes if name != HEALTHY]
    description = " + ".join(faults.described(name, change) for name, change in engine.changes.items())
    return ScorecardCase(
        "embeddings", engine.group, description, engine.model, engine.dtype, planted_faults, texts, vectors
    )


def _fault(name: str, engine: DrawnEngine, is_visible: bool) -> PlantedFault:
    if name == "norm epsilon":  # no list has it, but the model's config does
        return PlantedFault(["config"], "_eps`", is_visible)
    if module := engine.changes[name].get("module"):  # a factor on every layer's would be a wrong answer
        return PlantedFault(part=module, is_visible=is_visible)
    if engine.group == OUTSIDE:
        return PlantedFault(is_visible=is_visible)
    return PlantedFault([name.partition(" (")[0]], is_visible=is_visible)


def _errors(vectors: np.ndarray, truth: np.ndarray) -> np.ndarray:
    if vectors.shape != truth.shape:
        return np.array([np.inf])
    return np.linalg.norm(vectors - truth, axis=1) / np.linalg.norm(truth, axis=1)


def real_cases(seed: int, models: Models, selection: CaseSelection) -> list[ScorecardCase]:
    """vLLM and sentence-transformers: healthy, and misconfigured on purpose."""
    texts = _draw_texts(random.Random(seed))
    healthy = [(model, f"{kind}:dtype={dtype}", "") for kind in ("vllm", "st") for model in MODELS for dtype in DTYPES]
    cases = []
    for model, engine, cause in healthy + MISCONFIGURED:
        group = "misconfigured" if cause else HEALTHY
        if not (selection.has_model(model.name) and selection.takes_next(group)):
            continue
        capture = nd.Lab(models.path(model), "embeddings", truncate=True).capture(engine, texts[model.name])
        dtype, wrong = capture.settings["dtype"], [PlantedFault([cause])] if cause else []
        cases.append(
            ScorecardCase("embeddings", group, engine, model, dtype, wrong, texts[model.name], capture.vectors)
        )
    return sorted(cases, key=lambda case: case.model.name)
