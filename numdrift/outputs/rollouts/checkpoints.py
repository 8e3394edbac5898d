"""Older checkpoints that the user names: could a side have held one, as far as these tokens tell?"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from numdrift.causes.generators.case import Case, Suspects
from numdrift.causes.generators.faint import slope_along
from numdrift.causes.generators.weights import other_checkpoints
from numdrift.engines.reference import Reference
from numdrift.inputs.adapter import find_adapter, with_adapter
from numdrift.inputs.model import read_model
from numdrift.records.errors import InputError

STANDARD_ERRORS = 3.0  # by which the slope must be off a half


@dataclass(frozen=True)
class Likeness:
    """A side's error along the way from the model to another checkpoint: 0 at the model, and 1 at that one."""

    name: str
    slope: float
    standard_error: float

    @property
    def is_closer(self) -> bool:
        return self.slope - 0.5 > STANDARD_ERRORS * self.standard_error

    @property
    def is_farther(self) -> bool:
        return 0.5 - self.slope > STANDARD_ERRORS * self.standard_error

    @property
    def sentence(self) -> str:
        if self.is_closer:
            return f"Its logprobs are closer to those of {self.name} than to the model's."
        if self.is_farther:
            return f"Its logprobs are closer to the model's than to those of {self.name}."
        return f"The model and {self.name} cannot be told apart on these tokens."


def suspects_named(names: Sequence[str], reference: Reference) -> Suspects:
    """Refuses a checkpoint that the model could not have held."""
    model = reference.model
    adapters = [name for name in names if find_adapter(name)]
    others = [read_model(name, "", model.source.trust_remote_code) for name in names if name not in adapters]
    checkpoints = tuple(other.checkpoint for other in others)
    for checkpoint in checkpoints:
        found = reference.call("differing_tensors", checkpoint=checkpoint).body
        if found["names"] is None:
            raise InputError(f"{checkpoint[0]} cannot be tried: {found['reason']}")
    return Suspects(checkpoints=checkpoints, adapters=tuple(with_adapter(model, n).source.adapter for n in adapters))


def likenesses(case: Case) -> list[Likeness]:
    return [Likeness(item.names[0], *slope_along(case, item)) for item in other_checkpoints(case)]
