"""What the outputs of a whole model have in common: a reference, and what can be edited in it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from numdrift.engines.reference import Reference
from numdrift.method.edits import Edit, Hypothesis, edit, edited
from numdrift.method.fit import Component, Entries, Gradients, Output
from numdrift.protocol.recipe import Recipe
from numdrift.records.sentences import Sentence

Editable = dict[str, Any]  # the reference's reply to `editable`


class ModelOutput(Output):
    reference: Reference
    recipe: Recipe  # what the engine should compute
    ends: tuple[Component, ...]  # what lies in front of the network and behind it
    device: str

    @cached_property
    def replayed_in(self) -> str:
        raise NotImplementedError

    @property
    def facts(self) -> dict[str, Any]:
        return self.reference.facts

    @cached_property
    def editable(self) -> Editable:
        return self.reference.cached("editable").body

    @cached_property
    def components(self) -> frozenset[Component]:  # type: ignore[override]
        inside = {
            Component.CAUSAL_ATTENTION: self.facts["causal"],
            Component.EXPERTS: self.facts["has_experts"],
            Component.ROTARY: self.editable["has_rotary"],
            Component.RECURRENCE: self.editable["has_recurrence"],
            Component.ADAPTER: self.editable["adapted"],
        }
        return frozenset([*self.ends, *(part for part in inside if inside[part])])

    def recipe_under(self, hypothesis: Hypothesis, row: int | None = None) -> Recipe:
        return edited(self.recipe, hypothesis, row)

    def with_rounded_weights(self, precision: str, entries: Entries) -> list[np.ndarray | None]:
        """All of them, and only the linear layers' as under autocast, where the engine's dtype does not hold them."""
        if self.recipe.weights or not self.reference.narrows_weights(precision) or self.facts["quantization"]:
            return []
        schemes = (precision, f"{precision}/linear")
        return self.replay_all([(edit("precision", Sentence(), weights=own),) for own in schemes], entries)

    def _gradients(self, op: str, recipe: Recipe, changes: Sequence[Edit], **inputs: Any) -> Gradients:
        edited_recipes = [vars(edited(recipe, (item,))) for item in changes]
        how = {"precision": self.replayed_in, "device": self.device}
        reply = self.reference.call(op, recipe=vars(recipe), changes=edited_recipes, **inputs, **how)
        return Gradients(reply.body["modules"], reply.body["linear"], reply.arrays["products"])

    @abstractmethod
    def lengths_under(self, hypothesis: Hypothesis) -> np.ndarray:
        """Every row's token count."""

    def shortest_of(self, rows: list[int], hypothesis: Hypothesis) -> int:
        """The cheapest of them to replay."""
        return min(rows, key=self.lengths_under(hypothesis).__getitem__)

    def batched_lengths(self, hypothesis: Hypothesis) -> list[np.ndarray]:
        """The token counts by which the engine may have padded or packed the rows."""
        return [self.lengths_under(hypothesis)]

    @property
    def characters(self) -> np.ndarray | None:
        """Every row's length as text, by which the engine may have sorted them."""
        return None

    @property
    def steps(self) -> np.ndarray | None:
        """Every row's forward pass, if the engine reported them."""
        return None

    def furthest_position(self, rows: list[int]) -> int:
        """That edits are tried on."""
        return int(self.lengths_under(())[rows].max()) - 1

    @property
    def onset(self) -> int:
        """The first position that is clearly wrong; 0 where the values do not tell."""
        return 0
