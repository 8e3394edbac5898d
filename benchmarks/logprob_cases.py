"""The scorecard's cases for generators: saved rollouts of tiny random models."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from pathlib import Path

import generator_faults as faults
import numpy as np
import torch
from scorecard_cases import HEALTHY, ONE_FAULT, OUTSIDE, CaseSelection, PlantedFault, ScorecardCase
from scorecard_models import ModelPlan, Models

ARCHITECTURES = ("Llama", "Qwen2", "Qwen3-MoE", "Gemma 2", "GPT-2", "DeepSeek-V3 (MLA)")
ROLLOUTS = 8
PROMPT_TOKENS = 8
COMPLETION_TOKENS = 40
# For each architecture: what may be planted, and how many of those are.
GROUPS = {
    "config field": ([faults.config_field] * 3, 3),
    ONE_FAULT: (faults.OTHER_FAULTS, 5),
    OUTSIDE: (faults.OUTSIDE, 1),
    HEALTHY: ([faults.healthy] * 2, 2),
}


def planted_cases(seed: int, models: Models, selection: CaseSelection) -> Iterator[ScorecardCase]:
    for name in filter(selection.has_model, ARCHITECTURES):
        rng, model = random.Random(f"{seed} {name}"), ModelPlan(name, seed)
        length = PROMPT_TOKENS + COMPLETION_TOKENS
        sequences = [[rng.randrange(4, 512) for _ in range(length)] for _ in range(ROLLOUTS)]
        for group, dtype, engine in _draw_engines(rng, Path(models.path(model))):
            if selection.takes_next(group):
                logprobs = np.array(faults.logprobs(engine.model, sequences), np.float32)[:, -COMPLETION_TOKENS:]
                planted = [] if group == HEALTHY else [PlantedFault(engine.causes, engine.named)]
                yield ScorecardCase("logprobs", group, engine.what, model, dtype, planted, sequences, logprobs)


def _draw_engines(rng: random.Random, folder: Path) -> Iterator[tuple[str, str, faults.Planted]]:
    """Each with its group and dtype."""
    dtypes = itertools.cycle(rng.sample(["float32", "bfloat16"], 2))
    for group, (plants, wanted) in GROUPS.items():
        for plant in rng.sample(plants, len(plants)):
            dtype = next(dtypes)
            torch.manual_seed(rng.randrange(2**31))
            if wanted and (engine := plant(folder, dtype, rng)):
                wanted -= 1
                yield group, dtype, engine
