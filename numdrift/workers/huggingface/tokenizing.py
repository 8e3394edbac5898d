"""The tokenizing part of a recipe."""

from __future__ import annotations

from typing import Any

from numdrift.protocol.recipe import Recipe


class Tokenizing:
    def __init__(self, tokenizer: Any, default_max_length: int) -> None:
        self.tokenizer = tokenizer
        self.default_max_length = default_max_length
        self.pad_id = next((i for i in (tokenizer.pad_token_id, tokenizer.eos_token_id) if i is not None), 0)

    def _prepared(self, recipe: Recipe, text: str) -> str:
        text = recipe.prompt + text
        return text.lower() if recipe.lower_case else text

    def full_length(self, recipe: Recipe, text: str) -> int:
        return len(self.tokenizer(self._prepared(recipe, text), verbose=False)["input_ids"])

    def ids(self, recipe: Recipe, text: str) -> tuple[int, ...]:
        limit = recipe.max_length or self.default_max_length
        return tuple(self.tokenizer(self._prepared(recipe, text), truncation=True, max_length=limit)["input_ids"])

    def unpooled_prompt(self, recipe: Recipe) -> int:
        """How many leading tokens the pooler leaves out: the prompt's, with the special ones in front of it."""
        if recipe.include_prompt or not recipe.prompt:
            return 0
        ids = self.ids(recipe, "")
        return len(ids) - (ids[-1] in self.tokenizer.all_special_ids)
