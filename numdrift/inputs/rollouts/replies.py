"""A server's saved replies as rollouts: OpenAI's completions and chat, its batch output, SGLang's `/generate`, and
the outputs of vLLM's `LLM`."""

from __future__ import annotations

from typing import Any

from numdrift.inputs.limits import some_of
from numdrift.inputs.rollouts.layouts import has_token_ids, is_about_tokens, settings_in
from numdrift.inputs.rollouts.rollout import Malformed, holds_logprobs
from numdrift.protocol.capture import SERVER_FLOOR

WRAPPERS = ("response", "body")
PROMPT_IDS = ("prompt_token_ids", "prompt_ids", "input_ids", "prompt")
ASK_FOR_IDS = "Ask vLLM for them with `return_token_ids`, or save the prompt's as `prompt_ids` beside each reply."
ASK_SGLANG = "Ask with `logprob_start_len=0`, or save the prompt's ids as `input_ids` beside each reply."


def _levels(record: dict[str, Any]) -> list[dict[str, Any]]:
    """The record, and what it wraps, down to the reply."""
    levels = [record]
    while inner := next((levels[-1][name] for name in WRAPPERS if isinstance(levels[-1].get(name), dict)), None):
        levels.append(inner)
    return levels


def is_generation(record: dict[str, Any]) -> bool:
    reply = _levels(record)[-1]
    is_of_vllm = isinstance(reply.get("outputs"), list) and "prompt_token_ids" in reply
    return "choices" in reply or is_of_vllm or ("meta_info" in reply and "embedding" not in reply)


def is_reply(record: dict[str, Any]) -> bool:
    """A record with ids and logprobs of its own may have `choices` or `meta_info` for other reasons."""
    if has_token_ids(record) and any(isinstance(record[name], list) for name in record if holds_logprobs(name)):
        return False
    return is_generation(record) or (bool(_levels(record)[-1].get("error")) and not has_token_ids(record))


def as_plain_records(record: dict[str, Any]) -> list[dict[str, Any]]:
    """One for each choice."""
    levels = _levels(record)
    reply = levels[-1]
    around = [*levels, *(level["request"] for level in levels if isinstance(level.get("request"), dict))]
    stated = settings_in(*around)
    if reply.get("error"):
        raise Malformed("holds a request that failed. Remove it.")
    try:
        if "meta_info" in reply:
            records = [_of_sglang(reply["meta_info"], around)]
        elif "choices" in reply:
            records = [_beside(choice) | _of_choice(choice, around) for choice in reply["choices"]]
        else:
            records = [_beside(own) | _of_output(own, reply["prompt_token_ids"]) for own in reply["outputs"]]
    except (AttributeError, LookupError, TypeError, ValueError):
        raise Malformed("is a reply without logprobs. Ask with `logprobs`, or in SGLang `return_logprob`.") from None
    added = {name: value for level in levels for name, value in _beside(level).items()}
    if "logprobs" in added:
        added["outer_logprobs"] = added.pop("logprobs")
    if added and len(records) > 1:
        raise Malformed(f"has `{some_of([*added][:1])}` beside several choices. Put it inside each choice.")
    return [added | own | stated for own in records]


def _beside(level: dict[str, Any]) -> dict[str, Any]:
    """The masks and the other logprobs that were saved with a reply."""
    return {name: own for name, own in level.items() if is_about_tokens(name) and isinstance(own, (list, str))}


def _of_output(output: dict[str, Any], prompt: list[int]) -> dict[str, Any]:
    return {"prompt_ids": prompt, "completion_ids": output["token_ids"], "logprobs": output["logprobs"]}


def _prompt_in(levels: list[dict[str, Any]]) -> list[int] | None:
    found = (level.get(name) for level in levels for name in PROMPT_IDS)
    return next((ids for ids in found if isinstance(ids, list) and ids and isinstance(ids[0], int)), None)


def _of_choice(choice: dict[str, Any], around: list[dict[str, Any]]) -> dict[str, Any]:
    given = choice["logprobs"]
    if given.get("content") is not None:
        names = [entry.get("id", entry["token"]) for entry in given["content"]]
        values = [entry["logprob"] for entry in given["content"]]
    else:
        names, values = given["tokens"], given["token_logprobs"]
    prompt, ids = _prompt_in([choice, *around]), choice.get("token_ids")
    if ids is None and all(isinstance(name, int) or name.startswith("token_id:") for name in names):
        ids = [int(str(name).removeprefix("token_id:")) for name in names]
    if prompt is None or ids is None:
        raise Malformed(f"is a reply without token ids. {ASK_FOR_IDS}")
    if values[:1] == [None] and ids[: len(prompt)] == prompt and len(values) == len(ids):  # the prompt was echoed
        ids = ids[len(prompt) :]
    values = [float("-inf") if value == SERVER_FLOOR else value for value in values]
    return {"prompt_ids": prompt, "completion_ids": ids, "logprobs": values}


def _of_sglang(meta: dict[str, Any], around: list[dict[str, Any]]) -> dict[str, Any]:
    entries, prompt = meta["output_token_logprobs"], _prompt_in(around)
    if prompt is None:
        prompt = [entry[1] for entry in meta.get("input_token_logprobs") or []]
        if not prompt or len(prompt) != meta.get("prompt_tokens", len(prompt)):
            raise Malformed(f"is a reply without all of its prompt's token ids. {ASK_SGLANG}")
    return {"prompt_ids": prompt, "completion_ids": [e[1] for e in entries], "logprobs": [e[0] for e in entries]}
