"""The keys of a spec that several engines have, and how the value of a key is checked."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, TypeAdapter, ValidationError

from numdrift.records.errors import InputError

DTYPES = ("float32", "float16", "bfloat16")
QUANTIZED = ("int8", "int4", "fp8")
DTYPE_ALIASES = {
    "fp64": "float64",
    "double": "float64",
    "fp32": "float32",
    "f32": "float32",
    "float": "float32",
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "float8": "fp8",
}


def parse_dtype(name: str, allowed: tuple[str, ...] = DTYPES) -> str:
    name = name.strip().lower().removeprefix("torch.")
    name = DTYPE_ALIASES.get(name, name)
    if name not in allowed:
        raise InputError(f"The dtype `{name}` cannot be used here. Choose from: {', '.join(allowed)}.")
    return name


def parse_version(version: str) -> str:
    version = version.strip().removeprefix("v")
    if not re.fullmatch(r"\d+(\.\d+){2,3}((a|b|rc|\.post)\d+)?", version):
        raise InputError(f"`{version}` is not a release of vLLM. Write it in full, such as 0.20.1.")
    return version


@dataclass(frozen=True)
class TextKey:
    """Its value is text, whatever it looks like: `revision=0123`."""

    parse: Callable[[str], str] = str  # raises InputError

    def checked(self, value: object, name: str) -> str:
        return self.parse(str(value))


@dataclass(frozen=True)
class TypedKey:
    """Its value is written as in JSON."""

    type: Any  # as pydantic takes it
    described: str  # completes "must be ..."

    def checked(self, value: object, name: str) -> Any:
        if isinstance(value, str) and re.fullmatch(r"\d*\.?\d+e-?\d+", value):
            value = float(value)  # YAML reads 1e-3 as text
        try:
            return TypeAdapter(self.type).validate_python(value, strict=True)
        except ValidationError:
            raise InputError(f"{name} must be {self.described}, not {value!r}.") from None


Key = TextKey | TypedKey


def one_of(choices: Sequence[str]) -> Key:
    return TypedKey(Literal[tuple(choices)], f"one of {', '.join(choices)}")


def dtype_key(*others: str) -> Key:
    """One of `DTYPES`, or of these `others`."""
    return TextKey(lambda name: parse_dtype(name, DTYPES + others))


POSITIVE = PositiveInt | Annotated[float, Field(gt=0, allow_inf_nan=False)]
TEXT = TextKey()
COUNT = TypedKey(PositiveInt, "a positive whole number")
TRUE_OR_FALSE = TypedKey(bool, "true or false")
STATED_DTYPE = dtype_key("float64", *QUANTIZED)  # of an engine that numdrift does not start

COMMON_KEYS: dict[str, Key] = {
    "dtype": STATED_DTYPE,
    "label": TEXT,
    "tolerance": TypedKey(POSITIVE, "a positive relative error such as 0.02"),
}
PROCESS_KEYS: dict[str, Key] = {"python": TEXT, "env": TypedKey(dict, "written as env.NAME=value")}
MODEL_KEYS: dict[str, Key] = {"model": TEXT, "revision": TEXT, "trust_remote_code": TRUE_OR_FALSE, "prompt": TEXT}
LOCAL_KEYS = COMMON_KEYS | PROCESS_KEYS | MODEL_KEYS
# numdrift acts on these itself, and does not pass them on to the engine.
OWN_KEYS = {*LOCAL_KEYS, "version", "adapter"} - {"dtype"}
