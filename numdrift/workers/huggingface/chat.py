"""A text as a user's turn in the chat template, which is how sentence-transformers embeds it with a chat model."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
from typing import Any

import jinja2

from numdrift.protocol.recipe import Recipe

NOT_FOR_THE_TEMPLATE = ("restore_suffix", "padding", "truncation", "return_tensors")
MARK = "numdrift"
ROLES = {1: ("user",), 2: ("query", "document")}


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    @functools.cached_property
    def _takes_plain_content(self) -> bool:
        for roles in ROLES.values():
            with contextlib.suppress(jinja2.TemplateError, TypeError):
                messages = [{"role": role, "content": MARK} for role in roles]
                if MARK in self.tokenizer.apply_chat_template(messages, tokenize=False):
                    return True
        return False

    def shows_pairs(self, recipe: Recipe) -> bool:
        """Whether the template has the roles `query` and `document`."""
        with contextlib.suppress(jinja2.TemplateError, TypeError, ValueError):
            shown = self.rendered(recipe, f"{MARK}1", f"{MARK}2")
            return f"{MARK}1" in shown and f"{MARK}2" in shown
        return False

    def rendered(self, recipe: Recipe, *parts: str) -> str:
        """Of a text, or of a query and its document. The prompt becomes the system message."""
        is_plain = recipe.chat == "flat" or (recipe.chat == "auto" and self._takes_plain_content)
        turns = [("system", recipe.prompt)] * bool(recipe.prompt) + list(zip(ROLES[len(parts)], parts))
        messages = [
            {"role": role, "content": content if is_plain else [{"type": "text", "text": content}]}
            for role, content in turns
        ]
        declared = json.loads(recipe.chat_options)
        options = {name: value for name, value in declared.items() if name not in NOT_FOR_THE_TEMPLATE}
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def ending(self, recipe: Recipe, parts: int = 1) -> tuple[int, ...]:
        """The tokens that the template puts after any text. They survive truncation."""
        if not json.loads(recipe.chat_options).get("restore_suffix", True):
            return ()
        one, other = (
            self.tokenizer(self.rendered(recipe, *[text] * parts), add_special_tokens=False)["input_ids"][::-1]
            for text in ("x", "7 7 7")
        )
        return tuple(token for token, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other)))[::-1]
