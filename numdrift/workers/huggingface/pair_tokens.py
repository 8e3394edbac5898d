"""A query and its document as token ids and token types."""

from __future__ import annotations

from typing import Any

from numdrift.protocol.recipe import Recipe

Ids = tuple[int, ...]


def _encoded(tokenizer: Any, query: str, document: str, **cutting: Any) -> tuple[list[int], list[int], list[int]]:
    """As a batch, which is how `CrossEncoder` calls it: a single call takes an empty document for none."""
    found = tokenizer([(query, document)], return_special_tokens_mask=True, verbose=False, **cutting)
    ids = found["input_ids"][0]
    return ids, found.get("token_type_ids", [[0] * len(ids)])[0], found["special_tokens_mask"][0]


def _middle(tokenizer: Any) -> int:
    """How many special tokens stand between the two."""
    special = "".join(map(str, _encoded(tokenizer, "a", "a")[2]))
    return special.strip("1").count("1")


def _cut(tokenizer: Any, recipe: Recipe, query: str, document: str, limit: int) -> tuple[list[int], ...]:
    side, tokenizer.truncation_side = tokenizer.truncation_side, recipe.truncation_side or tokenizer.truncation_side
    try:
        return _encoded(tokenizer, query, document, truncation=recipe.cut_from, max_length=limit)
    except Exception:  # that side alone is too short to give up so much
        return _encoded(tokenizer, query, document, truncation=True, max_length=limit)
    finally:
        tokenizer.truncation_side = side


def pair_tokens(tokenizer: Any, recipe: Recipe, query: str, document: str, limit: int) -> tuple[Ids, Ids]:
    whole = _encoded(tokenizer, query, document)
    is_cut = len(whole[0]) > limit and not recipe.cut_specials
    ids, types, special = _cut(tokenizer, recipe, query, document, limit) if is_cut else whole
    if "token_type_ids" in tokenizer.model_input_names and any(whole[1]):
        options = {"zeros": [0] * len(ids), "ones": [1] * len(ids), "flipped": [1 - kind for kind in types]}
        types = {**options, "uncut": whole[1][: len(ids)]}.get(recipe.token_types, types)
    tokens = list(zip(ids, types))
    template = _encoded(tokenizer, "a", "a")[2]
    lead, trail = template.index(0), template[::-1].index(0)
    if recipe.separator and 1 in special[lead:]:
        start = special.index(1, lead)
        end = start + _middle(tokenizer)
        tokens[start:end] = tokens[start:end] * (2 if recipe.separator == "twice" else 0)
    if recipe.trail is not None:
        tokens[len(tokens) - trail :] = [(token, tokens[-1][1]) for token in recipe.trail]
    if recipe.lead is not None:
        tokens[:lead] = [(token, tokens[0][1]) for token in recipe.lead]
    if recipe.cut_specials:
        tokens = tokens[-limit:] if (recipe.truncation_side or tokenizer.truncation_side) == "left" else tokens[:limit]
    return tuple(token for token, _ in tokens), tuple(kind for _, kind in tokens)
