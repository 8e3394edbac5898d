"""One call that judges a running trainer and its sampler."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from numdrift.compare.rollouts.comparison import RolloutComparison
from numdrift.compare.rollouts.expectation import Expectation
from numdrift.compare.rollouts.saved import Rollouts
from numdrift.inputs.cells import is_media_name
from numdrift.inputs.rollouts.layouts import HOLDS_SETTINGS, may_matter
from numdrift.inputs.rollouts.rollout import OWN
from numdrift.lab import Lab
from numdrift.method.deadline import SEARCH_MINUTES
from numdrift.records.errors import InputError
from numdrift.training.weights import Weights, live_model

Batch = Mapping[str, Any] | Iterable[Mapping[str, Any]]


def check_trainer(
    model: Any,
    batch: Batch,
    *,
    earlier: Sequence[Weights] = (),
    dtype: str = "",
    trainer_dtype: str = "",
    logprob_mode: str = "",
    tokenizer: Any = None,
    trust_remote_code: bool = False,
    search_minutes: float = SEARCH_MINUTES,
    bias_tokens: int = 0,
    **sampling: float,
) -> RolloutComparison:
    """Is the sampler or the trainer off, and why? Call it before the optimizer changes the weights that made `batch`.

    >>> print(check_trainer(model, batch, dtype="bfloat16", temperature=0.7))

    `model` is the live model, or its `Weights`. `batch` is a dict of tensors or lists, or a list of such dicts, with
    `prompt_ids`, `completion_ids` and the sampler's `logprobs`; a trainer's own field names and masks work too. If it
    has no `trainer_logprobs`, the model computes them, after the temperature and before any filter.

    `sampling` is the `temperature`, `top_k`, `top_p` and `min_p` that were used, and `dtype` the sampler's. State
    `trainer_dtype` with your own `trainer_logprobs`. `earlier` are `Weights` that the sampler may still hold. The
    result is that of `Lab.diagnose` for rollouts.
    """
    older = [earlier] if isinstance(earlier, Weights) else list(earlier)
    if not all(isinstance(own, Weights) for own in older):
        raise InputError('`earlier` takes a list of `Weights`. Make each with `Weights(model, "step 7")` at its step.')
    checkpoints, records = [own.path for own in older], _records(batch)
    with contextlib.ExitStack() as stack:
        now = model
        if not isinstance(model, Weights):
            now = stack.enter_context(contextlib.closing(Weights(model, "live-model", tokenizer)))
        lab = Lab(now.path, "logprobs", logprob_mode=logprob_mode, trust_remote_code=trust_remote_code)
        stack.callback(lab.close)  # the trainer needs its memory back
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="numdrift-")))

        def opened(name: str, lines: Iterable[Mapping[str, Any]], trainer_dtype: str) -> Rollouts:
            (path := folder / name).write_text("".join(json.dumps(own, default=_as_list) + "\n" for own in lines))
            stated = {name: own for name, own in (("dtype", dtype), ("trainer_dtype", trainer_dtype)) if own}
            try:
                spec = {"kind": "file", "path": str(path), "label": now.name, **stated}
                rollouts = lab.capture(spec, generation=sampling)
            except InputError as error:
                raise InputError(str(error).replace(str(path), "`batch`")) from None
            assert isinstance(rollouts, Rollouts)
            return replace(rollouts, is_live=True)

        rollouts = opened("batch", records, trainer_dtype)
        if not rollouts.contents.with_side["trainer"] and now is not model:
            with live_model() as live:
                trainer_dtype = trainer_dtype or live.computing_dtype(model)
            scored = opened("scored batch", _scored(model, rollouts, logprob_mode), trainer_dtype)
            rollouts = replace(scored, is_self_scored=True)
        result = lab.diagnose(
            lab.compare(rollouts), checkpoints=checkpoints, search_minutes=search_minutes, bias_tokens=bias_tokens
        )
        _ = result.findings  # while the weights are there
        return result


def _records(batch: Batch) -> list[dict[str, Any]]:
    """Without the fields that say nothing about logprobs, which may hold anything."""
    given = [batch] if isinstance(batch, Mapping) else list(batch) if isinstance(batch, Iterable) else []
    if not given or not all(isinstance(own, Mapping) for own in given):
        raise InputError(
            "`batch` must be a dict with `prompt_ids`, `completion_ids` and `logprobs`, or a list of such."
        )

    def is_read(name: str, value: Any) -> bool:
        return may_matter(name) or is_media_name(name) or bool(HOLDS_SETTINGS.search(name) and isinstance(value, dict))

    return [{name: value for name, value in own.items() if is_read(name, value)} for own in given]


def _as_list(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _scored(model: Any, rollouts: Rollouts, logprob_mode: str) -> Iterator[dict[str, Any]]:
    recipe = Expectation(rollouts, logprob_mode or "tempered", precision="").recipe
    for own in rollouts:
        with live_model() as live:
            trainer = live.logprobs(model, own.ids.tolist(), own.positions, own.temperature, recipe)
        record: dict[str, Any] = {
            "prompt_ids": own.ids[: own.start],
            "completion_ids": own.ids[own.start :],
            **own.settings,
        }
        for name, values in {"mask": 1, OWN["trainer"]: trainer, OWN["sampler"]: own.logprobs.get("sampler")}.items():
            if values is not None:
                record[name] = np.zeros(len(own.ids) - own.start)
                record[name][own.positions - own.start] = values
        yield record
