"""The field names under which trainers keep a rollout. docs/rollouts.md lists them by trainer."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from numdrift.inputs.limits import some_of
from numdrift.inputs.rollouts.rollout import Malformed, Rollout

PROMPTS = ("prompt_ids", "prompt_token_ids", "prompts")
COMPLETIONS = ("completion_ids", "response_ids", "responses")
SEQUENCES = ("token_ids", "sequences", "tokens", "input_ids")  # prompt and completion together
LOGPROBS = {
    "sampler": (
        *("logprobs", "sampling_per_token_logps", "rollout_log_probs", "generation_logprobs", "inference_logprobs"),
        "completion_logprobs",
    ),
    "trainer": (
        "trainer_logprobs",
        "old_per_token_logps",
        "old_log_probs",
        "prev_logprobs",
        "action_log_probs",
        "log_probs",
    ),
}
MASKS = ("mask", "completion_mask", "tool_mask", "response_mask", "token_loss_mask", "loss_mask", "action_mask")
PADDING = ("attention_mask", "prompt_mask")
PER_TOKEN = (
    *PROMPTS,
    *COMPLETIONS,
    *SEQUENCES,
    *LOGPROBS["sampler"],
    *LOGPROBS["trainer"],
    *MASKS,
    *PADDING,
    "position_ids",
)
PER_ROLLOUT = ("temperature", "input_lengths", "response_length")
FIELDS = (*PER_TOKEN, *PER_ROLLOUT)
FROM_PADDED_TENSORS = ("prompts", "completion_mask")  # marks of verl and TRL
HOTTEST = 100


def has_token_ids(names: Collection[str]) -> bool:
    """Saved vectors may have `tokens` too, but no logprobs."""
    has_logprobs = any(name in names for side in LOGPROBS.values() for name in side)
    return "completion_ids" in names or (has_logprobs and any(name in names for name in (*COMPLETIONS, *SEQUENCES)))


def rollouts_in(record: dict[str, Any], number: int) -> Iterator[Rollout]:
    """A record holds one rollout, or a batch of them in lists of lists, or several end to end."""
    known = {name: record[name] for name in FIELDS if record.get(name) is not None}
    ids = _first(known, (*COMPLETIONS, *SEQUENCES))
    if ids is None:
        raise Malformed(
            f"has no token ids. Save `prompt_ids` and `completion_ids` beside the `logprobs`: text cannot be split into"
            f" the same tokens again. Its fields are: {some_of(record)}."
        )
    is_batch = isinstance(known[ids], list) and bool(known[ids]) and isinstance(known[ids][0], list)
    for own in _members(known, len(known[ids])) if is_batch else [known]:
        for part in _unpacked(own):
            yield _rollout(part, number)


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


def _rollout(record: dict[str, Any], number: int) -> Rollout:
    ids, start = _tokens(record)

    def spread(name: str, values: np.ndarray, filler: Any) -> np.ndarray:
        """Over all tokens. A list may leave out the prompt, or only the first token, which has no logprob."""
        if len(values) not in ((len(ids), len(ids) - 1) if start is None else (len(ids) - start, len(ids))):
            expected = f"{len(ids):,} tokens" if start is None else f"{len(ids) - start:,} completion tokens"
            raise Malformed(f"has {len(values):,} values in `{name}` for {expected}. Save one for each.")
        return np.concatenate([np.full(len(ids) - len(values), filler), values])

    named = {side: name for side, names in LOGPROBS.items() if (name := _first(record, names))}
    if not named:
        raise Malformed("has no logprobs. Add the sampler's as `logprobs`, or the trainer's as `trainer_logprobs`.")
    logprobs = {side: spread(name, _numbers(record, name), math.nan) for side, name in named.items()}
    masks = [spread(name, _flags(record, name), False) for name in MASKS if name in record]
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
    counts = np.all([real, index >= (start or 0), *masks], axis=0)[real]
    counts[:1] = False
    positions = np.flatnonzero(counts)
    end = positions[-1] + 1 if len(positions) else 0
    return Rollout(
        ids=ids[real][:end],
        positions=positions,
        logprobs={side: values[real][positions] for side, values in logprobs.items()},
        start=int(real[:start].sum()) if start else int(counts.argmax()) if len(counts) else 0,
        temperature=_single(record, "temperature", HOTTEST),
        record=number,
        may_be_padded=bool(_first(record, FROM_PADDED_TENSORS)) and not _first(record, PADDING),
    )


def _of_length(record: dict[str, Any], name: str, length: int) -> np.ndarray:
    flags = _flags(record, name)
    if len(flags) != length:
        raise Malformed(f"has {len(flags):,} values in `{name}` for {length:,} tokens. Save one for each.")
    return flags
