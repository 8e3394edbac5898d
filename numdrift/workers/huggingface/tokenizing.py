"""The tokenizing part of a recipe."""

from __future__ import annotations

import bisect
import contextlib
import copy
import functools
import itertools
import json
from dataclasses import replace
from typing import Any

import jinja2
import tokenizers

from numdrift.protocol.inputs import NO_TEXT, Input
from numdrift.protocol.recipe import ModelSource, Recipe
from numdrift.protocol.text_edits import TEXT_EDITS, TOKENIZER_EDITS, TOKENIZER_FILE
from numdrift.workers.huggingface.edited_tokenizer import EditedTokenizer
from numdrift.workers.huggingface.loading import find_file

NOT_FOR_THE_TEMPLATE = ("restore_suffix", "padding", "truncation", "return_tensors")
MARK = "numdrift"
ROLES = {1: ("user",), 2: ("query", "document")}

Ids = tuple[int, ...]

LONGEST_TOKEN = 64  # in characters
JOINS = {"space": " ", "nothing": ""}  # by which a pair becomes one text


class Chat:
    """A text as a user's turn in the chat template, as sentence-transformers embeds it with a chat model."""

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
        turns = list(zip(ROLES[len(parts)], parts))
        if recipe.prompt:
            turns.insert(0, ("system", recipe.prompt))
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


def _encoded_pair(tokenizer: Any, query: str, document: str, **cutting: Any) -> tuple[list[int], list[int], list[int]]:
    """As a batch, which is how `CrossEncoder` calls it: a single call takes an empty document for none."""
    found = tokenizer([(query, document)], return_special_tokens_mask=True, verbose=False, **cutting)
    ids = found["input_ids"][0]
    return ids, found.get("token_type_ids", [[0] * len(ids)])[0], found["special_tokens_mask"][0]


def _middle(tokenizer: Any) -> int:
    """How many special tokens stand between the two."""
    special = "".join(map(str, _encoded_pair(tokenizer, "a", "a")[2]))
    return special.strip("1").count("1")


def _cut_pair(tokenizer: Any, recipe: Recipe, query: str, document: str, limit: int) -> tuple[list[int], ...]:
    side, tokenizer.truncation_side = tokenizer.truncation_side, recipe.truncation_side or tokenizer.truncation_side
    try:
        return _encoded_pair(tokenizer, query, document, truncation=recipe.cut_from, max_length=limit)
    except Exception:  # that side alone is too short to give up so much
        return _encoded_pair(tokenizer, query, document, truncation=True, max_length=limit)
    finally:
        tokenizer.truncation_side = side


def pair_tokens(tokenizer: Any, recipe: Recipe, query: str, document: str, limit: int) -> tuple[Ids, Ids]:
    """A query and its document as token ids and token types."""
    whole = _encoded_pair(tokenizer, query, document)
    is_cut = len(whole[0]) > limit and not recipe.cut_specials
    ids, types, special = _cut_pair(tokenizer, recipe, query, document, limit) if is_cut else whole
    if "token_type_ids" in tokenizer.model_input_names and any(whole[1]):
        options = {"zeros": [0] * len(ids), "ones": [1] * len(ids), "flipped": [1 - kind for kind in types]}
        types = {**options, "uncut": whole[1][: len(ids)]}.get(recipe.token_types, types)
    tokens = list(zip(ids, types))
    template = _encoded_pair(tokenizer, "a", "a")[2]
    lead, trail = template.index(0), template[::-1].index(0)
    if recipe.separator and 1 in special[lead:]:
        start = special.index(1, lead)
        end = start + _middle(tokenizer)
        tokens[start:end] = 2 * tokens[start:end] if recipe.separator == "twice" else []
    if recipe.trail is not None:
        tokens[len(tokens) - trail :] = [(token, tokens[-1][1]) for token in recipe.trail]
    if recipe.lead is not None:
        tokens[:lead] = [(token, tokens[0][1]) for token in recipe.lead]
    if recipe.cut_specials:
        tokens = tokens[-limit:] if (recipe.truncation_side or tokenizer.truncation_side) == "left" else tokens[:limit]
    return tuple(token for token, _ in tokens), tuple(kind for _, kind in tokens)


class Tokenizing:
    def __init__(self, source: ModelSource, tokenizer: Any, default_max_length: int) -> None:
        self.source, self.tokenizer, self.default_max_length = source, tokenizer, default_max_length
        self.pad_id = next((i for i in (tokenizer.pad_token_id, tokenizer.eos_token_id) if i is not None), 0)
        whole, body = (tokenizer("a", add_special_tokens=added)["input_ids"] for added in (True, False))
        start = next(index for index in range(len(whole) + 1) if whole[index : index + len(body)] == body)
        self.lead, self.trail = tuple(whole[:start]), tuple(whole[start + len(body) :])
        self.chat = Chat(tokenizer)
        self.edited: dict[bool, EditedTokenizer] = {}

    def _as_read(self, recipe: Recipe, text: Input) -> tuple[Recipe, list[str]]:
        """The recipe that applies, and the one or two texts. A scorer's template is only for pairs that it shows."""
        parts = [part[: recipe.max_characters or None] for part in text.parts]
        if recipe.swapped:
            parts.reverse()
        for name in recipe.text_edits:
            parts = [TEXT_EDITS[name](part) if name in TEXT_EDITS else part for part in parts]
        if recipe.chat and recipe.output == "scores" and not (len(parts) == 2 and self.chat.shows_pairs(recipe)):
            recipe = replace(recipe, chat="")
        if recipe.drops_empty and parts[1:] == [""] and not recipe.chat:
            return recipe, parts[:1]
        if len(parts) == 2 and recipe.separator in JOINS:
            return replace(recipe, chat=""), [JOINS[recipe.separator].join(parts)]
        return recipe, parts

    def _pair(self, recipe: Recipe, parts: list[str], limit: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        query, document = (part.lower() if recipe.lower_case else part for part in (recipe.prompt + parts[0], parts[1]))
        return pair_tokens(self.tokenizer, recipe, query, document, limit)

    def types(self, recipe: Recipe, text: Input) -> tuple[int, ...]:
        """Empty where all are 0."""
        if not text.is_pair:
            return ()
        recipe, parts = self._as_read(recipe, text)
        if len(parts) == 1 or recipe.chat:
            return ()
        types = self._pair(recipe, parts, recipe.max_length or self.default_max_length)[1]
        if recipe.token_ids is not None:
            types = (types + types[-1:] * len(recipe.token_ids))[: len(recipe.token_ids)]
        return types if any(types) else ()

    def _body(self, recipe: Recipe, parts: list[str]) -> tuple[int, ...]:
        text = self.chat.rendered(recipe, *parts) if recipe.chat else recipe.prompt + parts[0]
        text = text.lower() if recipe.lower_case else text
        names = tuple(name for name in recipe.text_edits if name in TOKENIZER_EDITS)
        if names and hasattr(self.tokenizer, "backend_tokenizer"):
            return self._edited(TOKENIZER_FILE in names).ids(names, text)
        return tuple(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _edited(self, from_file: bool) -> EditedTokenizer:
        if from_file not in self.edited:
            file = find_file(self.source, "tokenizer.json") if from_file else None
            own = self.tokenizer.backend_tokenizer
            backend = tokenizers.Tokenizer.from_file(str(file)) if file else copy.deepcopy(own)
            self.edited[from_file] = EditedTokenizer(backend, self.tokenizer.unk_token_id)
        return self.edited[from_file]

    def added_tokens(self, recipe: Recipe) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The special tokens that the tokenizer adds at the start and the end. A chat template writes its own."""
        return ((), ()) if recipe.chat else (self.lead, self.trail)

    def full_length(self, recipe: Recipe, text: Input) -> int:
        recipe, parts = self._as_read(recipe, text)
        if len(parts) == 2 and not recipe.chat:
            return len(self._pair(recipe, parts, 2**31)[0])
        return len(self._body(recipe, parts)) + sum(map(len, self.added_tokens(recipe)))

    def ids(self, recipe: Recipe, text: Input) -> tuple[int, ...]:
        if recipe.token_ids is not None:
            return recipe.token_ids
        (recipe, parts), limit = self._as_read(recipe, text), recipe.max_length or self.default_max_length
        if len(parts) == 2 and not recipe.chat:
            return self._pair(recipe, parts, limit)[0]
        body = self._body(recipe, parts)
        own_lead, own_trail = self.added_tokens(recipe)
        lead = own_lead if recipe.lead is None else recipe.lead
        trail = own_trail if recipe.trail is None else recipe.trail

        def cut(ids: tuple[int, ...], room: int) -> tuple[int, ...]:
            from_left = (recipe.truncation_side or self.tokenizer.truncation_side) == "left"
            return ids[max(0, len(ids) - room) :] if from_left else ids[: max(0, room)]

        if recipe.cut_specials:
            return cut(lead + body + trail, limit)
        room = limit - len(own_lead + own_trail if recipe.specials_after_cut else lead + trail)
        ending = self.chat.ending(recipe, len(parts)) if recipe.chat and len(body) >= room else ()
        body = cut(body, room)
        return lead + (body[: max(0, len(body) - len(ending))] + ending)[-len(body) :] + trail

    def cut_text(self, recipe: Recipe, text: Input) -> Input:
        """The prefix (or suffix) of the text that gives exactly its truncated ids; the whole text if none does."""
        ids, from_left = self.ids(recipe, text), self.tokenizer.truncation_side == "left"

        def part(size: int) -> Input:
            return Input.of_text(text.text[text.characters - size :] if from_left else text.text[:size])

        def length(size: int) -> int:
            return self.full_length(recipe, part(size))

        if length(text.characters) <= len(ids):
            return text
        # Half a word may have more tokens than the whole word, so sizes around the bisection's are tried.
        near = bisect.bisect_left(range(text.characters), len(ids), key=length)
        sizes = range(max(0, near - LONGEST_TOKEN), min(text.characters, near + LONGEST_TOKEN))
        fitting = (part(size) for size in sizes if length(size) == len(ids) and self.ids(recipe, part(size)) == ids)
        return next(fitting, text)

    def unpooled_prompt(self, recipe: Recipe) -> int:
        """How many leading tokens the pooler leaves out: the prompt's, with the special ones in front of it."""
        if recipe.include_prompt or not recipe.prompt or recipe.chat:
            return 0
        ids = self.ids(recipe, NO_TEXT)
        return len(ids) - (ids[-1] in self.tokenizer.all_special_ids)

    def special_tokens(self) -> dict[str, Any]:
        roles = {
            role: getattr(self.tokenizer, f"{role}_token_id", None)
            for role in ("bos", "cls", "eos", "sep", "pad", "unk")
        }
        return {"lead": self.lead, "trail": self.trail, "roles": roles, "all": self.tokenizer.all_special_ids}
