"""The field names under which trainers keep a rollout. docs/rollouts.md lists them by trainer."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from numdrift.inputs.cells import holds_media, is_media_name
from numdrift.inputs.limits import some_of
from numdrift.inputs.rollouts.rollout import (
    OF_TRAINERS,
    OWN,
    SETTINGS,
    Fields,
    Malformed,
    Rollout,
    fields_among,
    holds_logprobs,
)

PROMPTS = ("prompt_ids", "prompt_token_ids", "prompts")
COMPLETIONS = ("completion_ids", "completion_token_ids", "response_ids", "responses")
SEQUENCES = ("token_ids", "sequences", "tokens", "input_ids")  # prompt and completion together
MASKS = (
    *("mask", "completion_mask", "tool_mask", "response_mask", "token_loss_mask", "loss_mask", "loss_masks"),
    "action_mask",
)
PADDING = ("attention_mask", "prompt_mask")
LIKE_A_MASK = re.compile("masks?$|^masks?_", re.IGNORECASE)
TEMPERATURES = ("temperatures", "completion_temperatures")  # one for each token
HOLDS_SETTINGS = re.compile("sampl|generat|config|param|args|setting|meta|request", re.IGNORECASE)
FIELDS = (
    *(*PROMPTS, *COMPLETIONS, *SEQUENCES, *MASKS, *PADDING, *SETTINGS, *TEMPERATURES),
    *("labels", "position_ids", "input_lengths", "response_length"),
)
FROM_PADDED_TENSORS = ("prompts", "completion_mask")  # marks of verl and TRL
NO_LABEL = -100
ONLY_TEXT = "Only text can be judged, so save rollouts without them."


def has_token_ids(names: Collection[str]) -> bool:
    """Saved vectors may have `tokens` too, but no logprobs."""
    has_logprobs = any(map(holds_logprobs, names))
    return "completion_ids" in names or (has_logprobs and any(name in names for name in (*COMPLETIONS, *SEQUENCES)))


def may_matter(name: str) -> bool:
    return name in FIELDS or is_about_tokens(name)


def is_about_tokens(name: str) -> bool:
    return holds_logprobs(name) or bool(LIKE_A_MASK.search(name))


def settings_in(*levels: dict[str, Any]) -> dict[str, Any]:
    """What they state about sampling, themselves or in a field for that. The first level counts most."""
    found: dict[str, Any] = {}
    for level in reversed(levels):
        for name, inner in level.items():
            if HOLDS_SETTINGS.search(name) and isinstance(inner, dict):
                found |= settings_in(inner)
        found |= {name: level[name] for name in SETTINGS if level.get(name) is not None}
    return found


def _with_inner_logprobs(record: dict[str, Any], depth: int = 3) -> dict[str, Any]:
    """Lists of logprobs inside other fields, under dotted names."""
    found = dict(record)
    for outer, inner in record.items():
        if isinstance(inner, dict) and depth:
            own = _with_inner_logprobs(inner, depth - 1).items()
            found |= {f"{outer}.{name}": v for name, v in own if holds_logprobs(name) and isinstance(v, list)}
    return found


def rollouts_in(record: dict[str, Any], number: int, key: str = "") -> Iterator[Rollout]:
    """A record holds one rollout, or a batch of them in lists of lists, or several end to end."""
    if media := [name for name, value in record.items() if is_media_name(name) and holds_media(name, value)]:
        raise Malformed(f"has images, audio or video in `{some_of(media[:1])}`. {ONLY_TEXT}")
    record = _with_inner_logprobs(record)
    known = {name: value for name, value in record.items() if value is not None and (may_matter(name) or name == key)}
    known |= settings_in(record)
    ids = _first(known, (*COMPLETIONS, *SEQUENCES))
    if ids is None:
        raise Malformed(
            f"has no token ids. Save `prompt_ids` and `completion_ids` beside the `logprobs`: text cannot be split into"
            f" the same tokens again. Its fields are: {some_of(record)}."
        )
    is_batch = isinstance(known[ids], list) and bool(known[ids]) and isinstance(known[ids][0], list)
    # A field that is null here still takes its side, so that no other field takes it in this record alone.
    names = [name for name in record if holds_logprobs(name) and not _is_summary(name, record[name], is_batch)]
    fields = fields_among(names, key)
    members: Iterable[dict[str, Any]] = [known]
    if is_batch:  # each member may have its own settings
        known |= {name: own for name, own in record.items() if HOLDS_SETTINGS.search(name) and _are_records(own)}
        members = _members(known, len(known[ids]))
    for own in members:
        for part in _unpacked(own | settings_in(own)):
            yield _rollout(part, number, fields)


def _are_records(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(own, dict) and settings_in(own) for own in value)


def _is_summary(name: str, value: Any, is_batch: bool) -> bool:
    """One number for a whole rollout, such as `cumulative_logprob`, or a setting such as `top_logprobs`."""
    value = value[0] if is_batch and isinstance(value, list) and value else value
    is_of_a_side = name in (OWN["trainer"], *OF_TRAINERS["sampler"], *OF_TRAINERS["trainer"])
    return isinstance(value, (int, float)) and not is_of_a_side


def _first(record: dict[str, Any], names: Collection[str]) -> str | None:
    return next((name for name in names if name in record), None)


def _members(batch: dict[str, Any], size: int) -> Iterator[dict[str, Any]]:
    for name, value in batch.items():
        if isinstance(value, list) and len(value) != size:
            raise Malformed(
                f"is a batch of {size} rollouts, but `{name}` has {len(value)} items. Give it one for each."
            )
    for index in range(size):
        member = {name: value[index] if isinstance(value, list) else value for name, value in batch.items()}
        yield {name: value for name, value in member.items() if value is not None}


def _unpacked(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Packed sequences each start at position 0."""
    if "position_ids" not in record or _first(record, (*COMPLETIONS, *PADDING)):
        yield record
        return
    positions = _numbers(record, "position_ids")
    edges = [0, *(np.flatnonzero(positions[1:] == 0) + 1).tolist(), len(positions)]
    for start, end in itertools.pairwise(edges):
        yield {
            name: v[start:end] if isinstance(v, list) and len(v) == len(positions) else v for name, v in record.items()
        }


def _numbers(record: dict[str, Any], name: str) -> np.ndarray:
    """null becomes NaN."""
    value = record[name]
    if not isinstance(value, list) or not set(map(type, value)) <= {int, float, bool, type(None)}:
        raise Malformed(f"has something other than a list of numbers in `{name}`. Save one number for each token.")
    try:
        return np.array(value, np.float64)
    except OverflowError:
        raise Malformed(f"has a number in `{name}` that is far too large. Save the file again.") from None


def _ids(record: dict[str, Any], name: str) -> np.ndarray:
    values = _numbers(record, name)
    if not ((values == values.round()) & (np.abs(values) < 2**31)).all():
        raise Malformed(f"has something other than token ids in `{name}`. Save them as whole numbers.")
    return values.astype(np.int64)


def _flags(record: dict[str, Any], name: str) -> np.ndarray:
    values = _numbers(record, name)
    if not (values >= 0).all():
        raise Malformed(f"has a negative or missing value in `{name}`. Use 1 for a token that counts, and 0 otherwise.")
    return values > 0


def _single(record: dict[str, Any], name: str, highest: float) -> float | None:
    value = record.get(name)
    if value is not None and (type(value) not in (int, float) or not 0 <= value <= highest):
        raise Malformed(f"needs one number from 0 to {highest:,} in `{name}`. Correct it.")
    return value


def _tokens(record: dict[str, Any]) -> tuple[np.ndarray, int | None]:
    """All ids, and the prompt's length if the record tells."""
    if completion := _first(record, COMPLETIONS):
        if not (prompt := _first(record, PROMPTS)):
            raise Malformed(f"has `{completion}` but no `prompt_ids`. Add them: a logprob depends on the prompt.")
        return np.concatenate([_ids(record, prompt), _ids(record, completion)]), len(record[prompt])
    ids = _ids(record, _first(record, SEQUENCES) or "")
    length = _single(record, "response_length", len(ids))
    if prompt := _first(record, PROMPTS):  # as vLLM names them, where `token_ids` are only the new ones
        start = _ids(record, prompt)
        return (ids if np.array_equal(ids[: len(start)], start) else np.concatenate([start, ids])), len(start)
    return ids, None if length is None else len(ids) - int(length)


def _settings(record: dict[str, Any], counts: np.ndarray) -> dict[str, float]:
    """A temperature for each token will do if those that count share it."""
    if name := next((name for name in ("temperature", *TEMPERATURES) if isinstance(record.get(name), list)), None):
        values = _numbers(record, name)[-len(counts) :]
        used = np.unique(values[counts[len(counts) - len(values) :]])
        if len(used) > 1:
            raise Malformed(f"has several values in `{name}`. Save a record for each temperature, with a `mask`.")
        record = record | {"temperature": float(used[0]) if len(used) else None}
    if record.get("top_k") == -1:  # vLLM's way to say none
        record = record | {"top_k": 0}
    return {name: own for name, highest in SETTINGS.items() if (own := _single(record, name, highest)) is not None}


def _refuse_unknown_masks(record: dict[str, Any]) -> None:
    for name, value in record.items():
        if LIKE_A_MASK.search(name) and name not in (*MASKS, *PADDING) and isinstance(value, list) and 0 in value:
            raise Malformed(
                f"has `{some_of([name])}`, which may tell which tokens count. Rename it to `mask` if its 1 marks a"
                " token that the model sampled, and otherwise leave it out."
            )


def _of_chosen_tokens(record: dict[str, Any], name: str, ids: np.ndarray) -> np.ndarray:
    """vLLM's `LLM` gives a mapping at each position, from token ids to their `logprob`."""
    entries = record[name]
    if isinstance(entries, list) and len(entries) <= len(ids) and any(isinstance(entry, dict) for entry in entries):
        tokens = ids[len(ids) - len(entries) :]
        found = (own.get(str(token), "") if isinstance(own, dict) else own for own, token in zip(entries, tokens))
        record = {name: [own.get("logprob", "") if isinstance(own, dict) else own for own in found]}
    return _numbers(record, name)


def _rollout(record: dict[str, Any], number: int, fields: Fields) -> Rollout:
    ids, start = _tokens(record)
    lengths = {len(ids), len(ids) - 1} if start is None else {len(ids) - start, len(ids)}
    if start is None and "response_mask" in record:  # SkyRL's lists cover the end of a sequence
        lengths.add(min(len(_flags(record, "response_mask")), len(ids)))

    def spread(name: str, values: np.ndarray, filler: Any) -> np.ndarray:
        """Over all tokens. A list may leave out the prompt, or only the first token, which has no logprob."""
        if len(values) not in lengths:
            expected = f"{len(ids):,} tokens" if start is None else f"{len(ids) - start:,} completion tokens"
            raise Malformed(f"has {len(values):,} values in `{name}` for {expected}. Save one for each.")
        return np.concatenate([np.full(len(ids) - len(values), filler), values])

    named = {side: name for side, name in fields.by_side.items() if name in record}
    if not named:
        raise Malformed("has no logprobs. Add the sampler's as `logprobs`, or the trainer's as `trainer_logprobs`.")
    logprobs = {side: spread(name, _of_chosen_tokens(record, name, ids), math.nan) for side, name in named.items()}
    _refuse_unknown_masks(record)
    masks = [spread(name, _flags(record, name), False) for name in MASKS if name in record]
    if isinstance(record.get("labels"), list) and NO_LABEL in record["labels"]:
        masks.append(spread("labels", _numbers(record, "labels") != NO_LABEL, False))
    if start is None and not masks:
        raise Malformed(
            "does not tell prompt from completion. Add a `mask`, or save `prompt_ids` and `completion_ids`."
        )
    index = np.arange(len(ids))
    real = index < (_single(record, "input_lengths", len(ids)) or len(ids))
    if "attention_mask" in record:
        real &= _of_length(record, "attention_mask", len(ids))
    # verifiers has a `prompt_mask` too, which is for the loss and all zeros.
    if start and "prompt_mask" in record and (of_prompt := _of_length(record, "prompt_mask", start)).any():
        real[:start] &= of_prompt
    sampled = np.all([real, index >= (start or 0), *masks], axis=0)
    counts = sampled[real]
    counts[:1] = False
    positions = np.flatnonzero(counts)
    end = positions[-1] + 1 if len(positions) else 0
    if start:
        prompt_length = int(real[:start].sum())
    elif len(counts):
        prompt_length = int(counts.argmax())
    else:
        prompt_length = 0
    return Rollout(
        ids=ids[real][:end],
        positions=positions,
        logprobs={side: values[real][positions] for side, values in logprobs.items()},
        start=prompt_length,
        settings=_settings(record, sampled),
        record=number,
        fields=replace(fields, left_over=_with_own_values(record, fields.left_over, named.values())),
        may_be_padded=bool(_first(record, FROM_PADDED_TENSORS)) and not _first(record, PADDING),
    )


def _with_own_values(record: dict[str, Any], names: tuple[str, ...], judged: Collection[str]) -> tuple[str, ...]:
    return tuple(name for name in names if record.get(name) and all(record[name] != record[own] for own in judged))


def _of_length(record: dict[str, Any], name: str, length: int) -> np.ndarray:
    flags = _flags(record, name)
    if len(flags) != length:
        raise Malformed(f"has {len(flags):,} values in `{name}` for {length:,} tokens. Save one for each.")
    return flags
