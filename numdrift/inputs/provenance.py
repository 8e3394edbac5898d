"""A capture is judged against the model, revision and prompt that made it, and never silently against others."""

from __future__ import annotations

import contextlib
import filecmp
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import safetensors

from numdrift.inputs.model import Model, model_or_name, read_model
from numdrift.inputs.parameters import EmbeddingParameters, Parameters
from numdrift.records.captures import METADATA_KEY
from numdrift.records.errors import InputError
from numdrift.records.files import user_path
from numdrift.records.inputs import COMMIT
from numdrift.records.spec import parse_spec
from numdrift.records.wording import excerpt, listing

P = TypeVar("P", bound=Parameters)
Origins = dict[str, dict[str, Any]]  # by the capture's path
# Set while a report is analysed again. Its parameters hold: an engine's own checkpoint or prompt may be the defect.
REPLAY_VARIABLE = "NUMDRIFT_REPLAY"
SHAPE = ("model_type", "hidden_size", "num_hidden_layers", "vocab_size")


def as_captured(parameters: P, kind: str, checks_baseline: bool = True) -> tuple[P, list[str]]:
    """The parameters, with what the user left open taken from the captures of this `kind`, and notes on that."""
    baseline = getattr(parameters, "against", "") if checks_baseline or not _is_stated(parameters, "model") else ""
    named = [*parameters.engines, baseline] if baseline else parameters.engines
    paths = [spec.get("path") for spec in map(parse_spec, named) if spec.kind == "file"]
    found = {path: origin for path in paths if (origin := _origin(user_path(path), kind))}
    if os.environ.get(REPLAY_VARIABLE):
        return parameters, []
    origins = {path: origin for path, origin in found.items() if isinstance(origin.get("model"), str)}
    if not origins:
        unknown = [] if _is_stated(parameters, "model") else found
        return parameters, [f"{path} does not record its model. If that is another, set `model`." for path in unknown]
    name = parameters.model if _is_stated(parameters, "model") else _own_model(parameters, origins)
    read = model_or_name if getattr(parameters, "reference", "") else read_model
    model = read(name, parameters.revision, parameters.trust_remote_code)
    _refuse_another_model(model, origins)
    if revision := _own_revision(model, origins):
        model = read_model(name, revision, parameters.trust_remote_code)
    own = {"model": name, "revision": revision, "prompt": _own_prompt(parameters, model, origins)}
    taken = {key: value for key, value in own.items() if value and value != getattr(parameters, key)}
    notes = [f"The capture's own {listing(list(taken))} {'is' if len(taken) == 1 else 'are'} used."] if taken else []
    notes += [
        f"{path} may have been captured from other model files than it is judged against. If their weights differ,"
        " so do the numbers."
        for path, origin in origins.items()
        if origin.get("identity") not in (None, model.identity)
    ]
    return parameters.model_copy(update=taken), notes


def _origin(path: Path, kind: str) -> dict[str, Any]:
    """Empty unless it is a capture of this kind. Only the metadata is read; a damaged file is refused later."""
    with contextlib.suppress(OSError, safetensors.SafetensorError, AttributeError, KeyError, TypeError, ValueError):
        if path.is_file():
            with safetensors.safe_open(path, "np") as file:
                header = json.loads(file.metadata()[METADATA_KEY])
            return {"prompt": header["settings"].get("prompt"), **header["origin"]} if header["kind"] == kind else {}
    return {}


def _is_stated(parameters: Parameters, name: str) -> bool:
    """A notebook sets every parameter, so there the default stands for none."""
    fields, given = type(parameters).model_fields, parameters.model_fields_set
    return getattr(parameters, name) != fields[name].default or (name in given and given != fields.keys())


def _agreed(name: str, values: Iterable[Any]) -> str:
    distinct = list(dict.fromkeys(value for value in values if isinstance(value, str)))
    if len(distinct) > 1:
        shown = listing([f'"{excerpt(value, 120)}"' for value in distinct])
        raise InputError(f"The captures differ in their {name}: {shown}. Judge each in a run of its own.")
    return "".join(distinct)


def _is_set_apart(origin: dict[str, Any], key: str) -> bool:
    """Whether the engine's spec gave it a setting of its own, which was then meant to differ from the reference's."""
    return any(f"{mark}{key}=" in str(origin.get("subject")) for mark in ":,")


def _own_model(parameters: Parameters, origins: Origins) -> str:
    name = _agreed("model", (origin["model"] for origin in origins.values()))
    if name.startswith("/") and not Path(name).is_dir():
        raise InputError(f"The capture was made from the folder {name}, which is not here. Name yours with `--model`.")
    if parameters.trust_remote_code and name != parameters.model:
        raise InputError(
            f"The capture was made from {name}. A file cannot choose whose code runs, so with `trust_remote_code` name"
            " the model with `--model`."
        )
    return name


def _refuse_another_model(model: Model, origins: Origins) -> None:
    for path, origin in origins.items():
        if not _is_set_apart(origin, "model") and _is_another(origin, model):
            raise InputError(
                f"{path} was captured from {origin['model']}, and `model` is {model.source.name}. Leave `model` out"
                " to judge it against its own."
            )


def _is_another(origin: dict[str, Any], ours: Model) -> bool:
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


def _own_revision(model: Model, origins: Origins) -> str:
    """The captures' commit, if the model is at another."""
    name, stated = model.source.name, model.source.revision
    own = [origin for origin in origins.values() if origin["model"].lower() == name.lower()]
    own = [origin for origin in own if not (stated and _is_set_apart(origin, "revision"))]
    commit = _agreed("revision", (o["identity"] for o in own if COMMIT.fullmatch(str(o.get("identity")))))
    if commit in ("", model.identity):
        return ""
    if stated:
        raise InputError(
            f"The capture was made at commit {commit[:12]} of {name}, and `revision` is at {model.identity[:12]}."
            " Leave `revision` out to judge it against its own."
        )
    return commit


def _own_prompt(parameters: Parameters, model: Model, origins: Origins) -> str:
    """The captures' prompt, if none is stated and the model's default is another."""
    if not isinstance(parameters, EmbeddingParameters):
        return ""
    default = model.recipe.prompt
    stated = model.prompt_named(parameters.prompt_name) if parameters.prompt_name else parameters.prompt
    if not stated:
        # vLLM reports none where the others report the model's default.
        own = _agreed("prompt", (origin["prompt"] or default for origin in origins.values()))
        return "" if own == default else own
    for path, origin in origins.items():
        if stated != (origin["prompt"] or default) and not _is_set_apart(origin, "prompt"):
            made = f'the prompt "{excerpt(str(origin["prompt"]), 120)}"' if origin["prompt"] else "no prompt"
            raise InputError(
                f'{path} was captured with {made}, and you ask for "{excerpt(stated, 120)}". Leave `prompt` and'
                " `prompt_name` out to judge it with its own."
            )
    return ""


def check_origin(name: str, origin: dict[str, Any], model: Model, prompt: str | None) -> None:
    """Refuse a capture that says it comes from another model, commit or prompt. `prompt` is None for logprobs."""
    if os.environ.get(REPLAY_VARIABLE) or not isinstance(origin.get("model"), str):
        return
    if not _is_set_apart(origin, "model") and _is_another(origin, model):
        raise InputError(
            f"{name} was captured from {origin['model']}, not {model.source.name}. Use a Lab of that model."
        )
    commit = str(origin.get("identity"))
    is_same_name = origin["model"].lower() == model.source.name.lower()
    if is_same_name and COMMIT.fullmatch(commit) and commit != model.identity and not _is_set_apart(origin, "revision"):
        raise InputError(f'{name} was captured at another commit of the model. Use a Lab with `revision="{commit}"`.')
    own = origin.get("prompt") or model.recipe.prompt
    if prompt is not None and own != prompt and not _is_set_apart(origin, "prompt"):
        made = f'the prompt "{excerpt(own, 120)}"' if own else "no prompt"
        raise InputError(
            f"{name} was captured with {made}, and this Lab has another. Use a Lab with the same `prompt`."
        )
