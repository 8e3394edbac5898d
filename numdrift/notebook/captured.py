"""A capture brings its own model, revision, prompt and texts, where the parameters leave those open."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import safetensors

from numdrift.engines.spec import EngineSpec, parse_spec
from numdrift.inputs.model import Model, model_or_name, read_model
from numdrift.inputs.provenance import REPLAY_VARIABLE, is_another, is_set_apart
from numdrift.inputs.texts import texts_of_capture
from numdrift.notebook.parameters import EmbeddingParameters, ModelParameters, Parameters
from numdrift.protocol.inputs import as_given
from numdrift.records.captures import EMBEDDINGS, LOGPROBS, METADATA_KEY, capture_kind
from numdrift.records.errors import InputError
from numdrift.records.files import user_path
from numdrift.records.public_names import marked_setting
from numdrift.records.results import COMMIT
from numdrift.records.sentences import Public, Sentence, say
from numdrift.records.wording import excerpt, listing

P = TypeVar("P", bound=ModelParameters)
Origins = dict[str, dict[str, Any]]  # by the capture's path


def as_captured(parameters: P, kind: str, takes_other_models: bool = False) -> tuple[P, list[Sentence]]:
    """The parameters, with what the user left open taken from the captures of this `kind`, and notes on that.

    With `takes_other_models`, the baseline may come from another model than the one that is stated.
    """
    if os.environ.get(REPLAY_VARIABLE):
        return parameters, []
    specs = [parse_spec(engine) for engine in parameters.engines]
    if parameters.baseline and not (takes_other_models and _is_stated(parameters, "model")):
        specs.append(parameters.baseline)
    paths = [spec.get("path") for spec in specs if spec.engine.reads_file]
    found = {path: origin for path in paths if (origin := _origin(user_path(path), kind))}
    origins = {path: origin for path, origin in found.items() if isinstance(origin.get("model"), str)}
    if not origins and _is_stated(parameters, "model"):
        return parameters, []
    if not origins:
        files = [marked_setting("path", path) for path in found]
        return parameters, [
            say("{} does not record its model. If that is another, set `model`.", file) for file in files
        ]
    name = parameters.model if _is_stated(parameters, "model") else _own_model(parameters, origins)
    read = read_model if parameters.wants_reference else model_or_name
    model = read(name, parameters.revision, parameters.trust_remote_code)
    _refuse_another_model(model, origins)
    if revision := _own_revision(model, origins):
        model = read_model(name, revision, parameters.trust_remote_code)
    own = {"model": name, "revision": revision, "prompt": _own_prompt(parameters, model, origins)}
    taken = {key: value for key, value in own.items() if value and value != getattr(parameters, key)}
    notes = []
    if taken:
        verb = say("is") if len(taken) == 1 else say("are")
        notes.append(say("The capture's own {} {} used.", listing([Public(key) for key in taken]), verb))
    for path, origin in origins.items():
        if origin.get("identity") not in (None, model.identity):
            notes.append(
                say(
                    "{} may have been captured from other model files than it is judged against. If their weights"
                    " differ, so do the numbers.",
                    marked_setting("path", path),
                )
            )
    return parameters.model_copy(update=taken), notes


def _origin(path: Path, kind: str) -> dict[str, Any]:
    """Empty unless it is a capture of this kind. Only the metadata is read; a damaged file is refused later."""
    with contextlib.suppress(OSError, safetensors.SafetensorError, AttributeError, KeyError, TypeError, ValueError):
        if path.is_file():
            with safetensors.safe_open(path, "np") as file:
                header = json.loads(file.metadata()[METADATA_KEY])
            return {"prompt": header["settings"].get("prompt"), **header["origin"]} if header["kind"] == kind else {}
    return {}


def _is_stated(parameters: ModelParameters, name: str) -> bool:
    """A notebook sets every parameter, so there the default stands for none."""
    fields, given = type(parameters).model_fields, parameters.model_fields_set
    return getattr(parameters, name) != fields[name].default or (name in given and given != fields.keys())


def _agreed(name: str, values: Iterable[Any]) -> str:
    distinct = list(dict.fromkeys(value for value in values if isinstance(value, str)))
    if len(distinct) > 1:
        shown = listing([f'"{excerpt(value, 120)}"' for value in distinct])
        raise InputError(f"The captures differ in their {name}: {shown}. Judge each in a run of its own.")
    return "".join(distinct)


def _own_model(parameters: ModelParameters, origins: Origins) -> str:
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
        if not is_set_apart(origin, "model") and is_another(origin, model):
            raise InputError(
                f"{path} was captured from {origin['model']}, and `model` is {model.source.name}. Leave `model` out"
                " to judge it against its own."
            )


def _own_revision(model: Model, origins: Origins) -> str:
    """The captures' commit, if the model is at another."""
    name, stated = model.source.name, model.source.revision
    own = [origin for origin in origins.values() if origin["model"].lower() == name.lower()]
    own = [origin for origin in own if not (stated and is_set_apart(origin, "revision"))]
    commit = _agreed("revision", (o["identity"] for o in own if COMMIT.fullmatch(str(o.get("identity")))))
    if commit in ("", model.identity):
        return ""
    if stated:
        raise InputError(
            f"The capture was made at commit {commit[:12]} of {name}, and `revision` is at {model.identity[:12]}."
            " Leave `revision` out to judge it against its own."
        )
    return commit


def _own_prompt(parameters: ModelParameters, model: Model, origins: Origins) -> str:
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
        if stated != (origin["prompt"] or default) and not is_set_apart(origin, "prompt"):
            made = f'the prompt "{excerpt(str(origin["prompt"]), 120)}"' if origin["prompt"] else "no prompt"
            raise InputError(
                f'{path} was captured with {made}, and you ask for "{excerpt(stated, 120)}". Leave `prompt` and'
                " `prompt_name` out to judge it with its own."
            )
    return ""


def with_captured_texts(parameters: P, engines: list[EngineSpec], against: EngineSpec | None) -> P:
    """Where no texts are given, those of a capture are meant: of a pair's, or the first if no engine is live."""
    is_saved = isinstance(parameters, EmbeddingParameters) and not any(spec.is_live for spec in engines)
    if not isinstance(parameters, Parameters) or parameters.texts or not (is_saved or against):
        return parameters
    files = [spec.get("path") for spec in (against, *engines) if spec and spec.engine.reads_file]
    kinds = (EMBEDDINGS, LOGPROBS) if against else (EMBEDDINGS,)
    paths = [path for path in files if capture_kind(user_path(path)) in kinds]
    with contextlib.suppress(InputError):  # a damaged capture is refused when it is read
        if paths and as_given(texts_of_capture(user_path(paths[0]))) != parameters.read_texts():
            return parameters.model_copy(update={"texts": paths[0]})
    return parameters
