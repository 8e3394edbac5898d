"""A file of rollouts with what the user said about it, checked against the model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydantic import Field

from numdrift.engines.reference import Reference
from numdrift.inputs.parameters import Checked
from numdrift.inputs.rollouts import RolloutFile
from numdrift.inputs.rollouts.rollout import SIDES, Rollout
from numdrift.records.errors import InputError
from numdrift.records.spec import EngineSpec
from numdrift.records.wording import count, listing


class Sampling(Checked):
    """What the rollouts were sampled with. A rollout's own `temperature` comes first."""

    temperature: float = Field(1.0, ge=0, le=100)
    top_k: int = Field(0, ge=-1)
    top_p: float = Field(1.0, gt=0, le=1)


@dataclass(frozen=True, repr=False)
class Rollouts:
    """The rollouts stay in their file, and are read each time that they are needed."""

    spec: EngineSpec
    file: RolloutFile
    reference: Reference
    sampling: Sampling
    count: int = 0
    tokens: int = 0  # that are judged
    longest: int = 0
    unpadded: int = 0  # how many lost padding that no mask marked
    sides: tuple[str, ...] = ()
    has_temperature: bool = False  # other than 1

    def __iter__(self) -> Iterator[Rollout]:
        for rollout in self.file:
            stated = self.sampling.temperature if rollout.temperature is None else rollout.temperature
            # Engines report greedy tokens' logprobs as they are.
            yield replace(rollout.without_first(self._padding(rollout)), temperature=stated or 1.0)

    def __repr__(self) -> str:
        return f"<{count(self.count, 'rollout')} of {self.spec.subject}, with logprobs of the {listing(self.sides)}>"

    def _padding(self, rollout: Rollout) -> int:
        facts = self.reference.facts
        padding = int((rollout.ids[: rollout.start] != facts["pad_id"]).argmax()) if rollout.may_be_padded else 0
        if facts["pad_id"] != facts["bos_id"]:
            return padding
        if padding > 1:
            raise self.file.refusal(
                rollout.record,
                "starts with padding that cannot be told from this model's first token. Save its `prompt_mask` or"
                " `attention_mask` too.",
            )
        return 0


def open_rollouts(spec: EngineSpec, reference: Reference, sampling: dict[str, Any]) -> Rollouts:
    """Reads the whole file once, so that a bad line is refused before the slow part."""
    rollouts = Rollouts(spec, RolloutFile(spec.get("path")), reference, Sampling.checked(sampling))
    name, number, tokens, longest, unpadded, sides = reference.model.source.name, 0, 0, 0, 0, set[str]()
    has_temperature = rollouts.sampling.temperature not in (0, 1)
    for saved in rollouts.file:
        padding = rollouts._padding(saved)
        ids, vocabulary, limit = saved.ids[padding:], reference.facts["vocabulary"], reference.facts["position_limit"]
        if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
            problem = f"has the token id {outside[0]}, and {name} has ids from 0 to {vocabulary - 1}."
            raise rollouts.file.refusal(
                saved.record, f"{problem} Name the model that made the rollouts with `--model`."
            )
        if len(ids) > limit:
            problem = f"has {len(ids):,} tokens, and {name} has {limit:,} positions."
            raise rollouts.file.refusal(
                saved.record, f"{problem} Cut it, or name the checkpoint with the longer context."
            )
        number, tokens, longest = number + 1, tokens + len(saved.positions), max(longest, len(ids))
        unpadded += padding > 0
        has_temperature |= saved.temperature not in (None, 0, 1)
        sides |= {side for side, values in saved.logprobs.items() if np.any(values != 0)}  # zeros are placeholders
    if not sides:
        raise InputError(f"{rollouts.file.path} holds no logprob to judge. Check the file, and its masks.")
    held = tuple(side for side in SIDES if side in sides)
    return replace(
        rollouts,
        count=number,
        tokens=tokens,
        longest=longest,
        unpadded=unpadded,
        sides=held,
        has_temperature=has_temperature,
    )
