"""A capture is judged against the model, revision and prompt that made it, and never silently against others."""

from __future__ import annotations

import filecmp
import os
from pathlib import Path
from typing import Any

from numdrift.inputs.model import Model, read_model
from numdrift.records.errors import InputError
from numdrift.records.results import COMMIT
from numdrift.records.wording import excerpt

# Set while a report is analysed again. Its parameters hold: an engine's own checkpoint or prompt may be the defect.
REPLAY_VARIABLE = "NUMDRIFT_REPLAY"
SHAPE = ("model_type", "hidden_size", "num_hidden_layers", "vocab_size")


def is_set_apart(origin: dict[str, Any], key: str) -> bool:
    """Whether the engine's spec gave it a setting of its own, which was then meant to differ from the reference's."""
    return any(f"{mark}{key}=" in str(origin.get("subject")) for mark in ":,")


def is_another(origin: dict[str, Any], ours: Model) -> bool:
    """Whether the two are surely different models. A folder may be a copy of any."""
    own = origin["model"]
    if own.lower() == ours.source.name.lower() or origin.get("identity") == ours.identity:
        return False
    folders = [Path(name) for name in (own, ours.source.name) if name.startswith("/")]
    if not folders:
        return True
    try:
        theirs = read_model(own)
    except InputError:
        return False
    weights = [path.name for path in folders[0].glob("*.safetensors")]
    if len(folders) == 2 and filecmp.cmpfiles(folders[0], folders[1], weights)[1]:
        return True
    return any(theirs.config.get(key) != ours.config.get(key) for key in SHAPE)


def check_origin(name: str, origin: dict[str, Any], model: Model, prompt: str | None) -> None:
    """Refuse a capture that says it comes from another model, commit or prompt. `prompt` is None for logprobs."""
    if os.environ.get(REPLAY_VARIABLE) or not isinstance(origin.get("model"), str):
        return
    if not is_set_apart(origin, "model") and is_another(origin, model):
        raise InputError(
            f"{name} was captured from {origin['model']}, not {model.source.name}. Use a Lab of that model."
        )
    commit = str(origin.get("identity"))
    is_same_name = origin["model"].lower() == model.source.name.lower()
    if is_same_name and COMMIT.fullmatch(commit) and commit != model.identity and not is_set_apart(origin, "revision"):
        raise InputError(f'{name} was captured at another commit of the model. Use a Lab with `revision="{commit}"`.')
    own = origin.get("prompt") or model.recipe.prompt
    if prompt is not None and own != prompt and not is_set_apart(origin, "prompt"):
        made = f'the prompt "{excerpt(own, 120)}"' if own else "no prompt"
        raise InputError(
            f"{name} was captured with {made}, and this Lab has another. Use a Lab with the same `prompt`."
        )
