"""Named values, checked and converted. papermill passes much as strings and only warns of a misspelt name."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any, Self

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError

from numdrift.inputs.limits import TEXT_GB, check_bytes
from numdrift.inputs.pipes import as_file
from numdrift.inputs.source import read_text
from numdrift.inputs.texts import as_texts
from numdrift.protocol.inputs import Given, as_given
from numdrift.records.errors import InputError, suggestion
from numdrift.records.wording import excerpt

EMBEDDER = "intfloat/e5-small-v2"
GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"


def listed(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            value = yaml.safe_load(value)
        except yaml.YAMLError:
            raise ValueError('write a list as ["a", "b"]') from None
    if isinstance(value, (list, tuple)):
        return value
    return [value] if value else []


def _words(value: Any) -> Any:
    return [word.strip() for item in listed(value) for word in str(item).split(",") if word.strip()]


def _text(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None:
        return ""
    return str(value) if isinstance(value, (int, float)) else value


def _file_or_list(value: Any) -> Any:
    value = listed(value) if isinstance(value, str) and re.fullmatch(r"\[.*\]", value, re.DOTALL) else _text(value)
    has_pairs = isinstance(value, list) and any(isinstance(item, (list, tuple, dict)) for item in value)
    return as_given(as_texts(value)) if has_pairs else value


Text = Annotated[str, BeforeValidator(_text)]
Words = Annotated[list[str], BeforeValidator(_words)]
Numbers = Annotated[list[float], BeforeValidator(_words)]
Counts = Annotated[list[PositiveInt], BeforeValidator(_words)]
FileOrList = Annotated[str | list[Given], BeforeValidator(_file_or_list)]
Texts = Annotated[list[str], BeforeValidator(listed)]


class Checked(BaseModel):
    """Named values, whose errors say which name is wrong and why."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    seed: int = Field(0, ge=0)

    @classmethod
    def checked(cls, values: Mapping[str, Any]) -> Self:
        for name in values.keys() - cls.model_fields.keys():
            raise InputError(f"Unknown parameter `{excerpt(name)}`. {suggestion(name, cls.model_fields)}")
        try:
            parameters = cls(**values)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            raise InputError(
                f"The parameter `{name}` cannot be {excerpt(repr(values[name]), 200)}: {problem['msg']}."
            ) from None
        parameters.check()
        return parameters

    def check(self) -> None:
        """Refuse values that are fine one by one and not together."""


def check_choices(name: str, chosen: Iterable[str], known: Collection[str]) -> None:
    for word in chosen:
        if word not in known:
            raise InputError(f"`{name}` cannot hold `{excerpt(word)}`. {suggestion(word, known)}")


def read_parameter_file(path: str) -> dict[str, Any]:
    try:
        with as_file(path, "parameters", [()]) as file:
            check_bytes(file, TEXT_GB)
            values = yaml.safe_load(read_text(file)) or {}
    except yaml.YAMLError as error:
        raise InputError(
            f"{path} is not valid YAML: {excerpt(' '.join(str(error).split()), 500)}. Fix that line."
        ) from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must map parameter names to values, such as `model: intfloat/e5-small-v2`.")
    return {str(name): value for name, value in values.items()}
