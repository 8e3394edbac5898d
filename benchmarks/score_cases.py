"""The scorecard's cases for rerankers and classifiers."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import score_faults
from faults import described
from scorecard_cases import HEALTHY, ONE_FAULT, OUTSIDE, CaseSelection, PlantedFault, ScorecardCase
from scorecard_models import DECODER_RERANKER, MULTI_LABEL, ModelPlan, Models

import numdrift as nd

DATA = Path(__file__).parents[1] / "data"
DTYPES = ("float32", "float16", "bfloat16")
INPUTS_PER_CASE = 28
LONGEST_INPUT = 140  # characters
# By the word that, with the seed, starts a model's draws.
MODELS = {
    "reranker": ModelPlan(score_faults.RERANKER),
    "classifier": ModelPlan(score_faults.CLASSIFIER),
    "multi-label": ModelPlan(MULTI_LABEL),
    "decoder": ModelPlan(DECODER_RERANKER),
}


def planted_cases(seed: int, models: Models, selection: CaseSelection) -> Iterator[ScorecardCase]:
    for word, model in MODELS.items():
        if not selection.has_model(model.name):
            continue
        rng, path = random.Random(f"{seed} {word}"), models.path(model)
        config = score_faults.checkpoint(path)[0].config
        bundled = nd.read_texts(DATA / ("pairs.jsonl" if config.num_labels == 1 else "texts.jsonl"))
        inputs = rng.sample([item for item in bundled if len(str(item)) < LONGEST_INPUT], INPUTS_PER_CASE)
        engines = _draw_engines(rng, config)
        for (group, name, change), dtype in zip(engines, itertools.cycle(rng.sample(DTYPES, len(DTYPES)))):
            if selection.takes_next(group):
                scores = score_faults.scores(path, inputs, dtype, change)
                description = described(name, change)
                yield ScorecardCase("scores", group, description, model, dtype, _faults(group, name), inputs, scores)


def _draw_engines(rng: random.Random, config: Any) -> list[tuple[str, str, score_faults.Fault]]:
    """The group, name and change of each that this model can have."""
    engines = [(ONE_FAULT, name, draw(rng, config)) for name, draw in score_faults.IN_CATALOGUE.items()]
    engines += [(OUTSIDE, name, draw(rng, config)) for name, draw in score_faults.OUTSIDE.items()]
    engines += [(HEALTHY, HEALTHY, rng.choice(score_faults.HEALTHY)) for _ in DTYPES]
    return [(group, name, change) for group, name, change in engines if change]


def _faults(group: str, name: str) -> list[PlantedFault]:
    if group == HEALTHY:
        return []
    if group == OUTSIDE:
        return [PlantedFault()]
    return [PlantedFault([name.partition(" (")[0]])]
