"""Notebook parameters, checked and converted. papermill passes much as strings and only warns of a misspelt name."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, replace
from typing import Annotated, Any, ClassVar, Literal, Self

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, PrivateAttr, ValidationError

from numdrift.inputs.decoding import read_text
from numdrift.inputs.guard import Guard, guard_of
from numdrift.inputs.limits import TEXT_GB, check_bytes
from numdrift.inputs.pipes import as_file
from numdrift.inputs.texts import Origin, as_texts, checked_texts, read_with_origin
from numdrift.protocol.inputs import Given, as_given
from numdrift.records.errors import InputError, suggestion
from numdrift.records.files import RUN_VARIABLE, bundled
from numdrift.records.spec import EngineSpec, parse_dtype, parse_spec, with_unique_subjects
from numdrift.records.wording import excerpt

EMBEDDER, GENERATOR = "intfloat/e5-small-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
INJECTED_CELL = "# Parameters\n"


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
    return "" if value is None else str(value) if isinstance(value, (int, float)) else value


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


class NotebookParameters(Checked):
    """What every notebook takes. The notebooks' parameter cells explain each one."""

    out: Text = ""
    _guard: Guard | None = PrivateAttr(None)

    @property
    def guard(self) -> Guard | None:
        """That of the kernel, if these come from a notebook that runs by itself, and not as part of `numdrift run`."""
        return self._guard

    @classmethod
    def from_notebook(cls, namespace: Mapping[str, Any], strict: bool = False) -> Self:
        """Collect the parameters from a notebook's `globals()`, with any that papermill injected.

        This begins a run. `strict` makes errors of a misspelt or changed parameter, where older notebooks only warn.
        """
        cells = [cell for cell in namespace.get("In", []) if cell.startswith(INJECTED_CELL)]
        nodes = [node for cell in cells[-1:] for node in ast.parse(cell).body if isinstance(node, ast.Assign)]
        injected = [ast.unparse(node.targets[0]) for node in nodes]
        names = [name for name in [*cls.model_fields, *injected] if not name.startswith("PAPERMILL_")]
        guard = guard_of(namespace) if "get_ipython" in namespace and not os.environ.get(RUN_VARIABLE) else None
        if guard:
            guard.begin(cls.model_fields, strict)
        parameters = cls.checked({name: namespace[name] for name in names if name in namespace})
        parameters._guard = guard
        return parameters


class ModelParameters(NotebookParameters):
    """What every notebook takes that judges engines."""

    model: Text = Field(EMBEDDER, min_length=1)
    revision: Text = ""
    trust_remote_code: bool = False
    engines: Annotated[list[str | dict[str, Any]], BeforeValidator(listed)] = []


class Parameters(ModelParameters):
    """What every notebook takes that gives them texts."""

    texts: FileOrList = ""
    column: Text = ""
    header: Text = ""
    encoding: Text = ""
    dtypes: Words = []

    bundled_texts: ClassVar[str] = "texts.jsonl"

    _origin: Origin | None = PrivateAttr(None)

    def read_texts(self) -> list[Given]:
        if isinstance(self.texts, list):
            texts, origin = checked_texts(self.texts, "the parameter `texts`"), Origin(count=len(self.texts))
        elif self.texts:
            texts, origin = read_with_origin(self.texts, self.column, self.encoding, self.header)
        else:
            texts, origin = read_with_origin(bundled("data") / self.bundled_texts)
            origin = replace(origin, file="", column="")
        self._origin = origin
        return texts

    def texts_origin(self) -> dict[str, Any]:
        """The `file`, `column`, `encoding`, `count`, `notes` and `warnings` of the texts that were last read."""
        if self._origin is None:
            self.read_texts()
        return asdict(self._origin or Origin())

    def specs(self, default_kinds: tuple[str, ...], default_dtypes: tuple[str, ...]) -> list[EngineSpec]:
        """Named engines run as written; `dtypes` multiplies those that state no dtype."""
        dtypes = [parse_dtype(name) for name in self.dtypes] or ([] if self.engines else list(default_dtypes))
        specs = []
        for spec in map(parse_spec, self.engines or default_kinds):
            is_open = spec.is_local and "dtype" not in spec.options
            specs += [spec.changed(dtype=dtype) for dtype in dtypes] if is_open and dtypes else [spec]
        return with_unique_subjects(specs)


class EmbeddingParameters(Parameters):
    prompt: Text = ""
    prompt_name: Text = ""
    truncate: bool = False

    def check(self) -> None:
        if self.prompt and self.prompt_name:
            raise InputError("Both `prompt` and `prompt_name` are set. Keep one.")


class GeneratorParameters(Parameters):
    model: Text = Field(GENERATOR, min_length=1)

    bundled_texts: ClassVar[str] = "prompts.jsonl"


def _one_spec(value: Any) -> Any:
    if len(specs := listed(value)) > 1:
        raise ValueError("name one engine")
    return specs[0] if specs else ""


class BaselineParameters(Parameters):
    """What every notebook takes that can compare engines with another engine."""

    against: Annotated[str | dict[str, Any], BeforeValidator(_one_spec)] = ""
    reference: Annotated[Literal["", "none"], BeforeValidator(lambda value: str(value).lower())] = ""


class AgainstParameters(BaselineParameters):
    expect: Literal["", "identical"] = ""

    def check(self) -> None:
        super().check()
        if self.against:
            parse_spec(self.against)
        elif self.reference or self.expect:
            raise InputError(
                f"With `{'reference' if self.reference else 'expect'}` set, name an engine to compare with, as in"
                " `--against vllm:enforce_eager=true`. To make a capture for another machine, name the same one again."
            )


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
