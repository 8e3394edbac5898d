"""Engine specs: `KIND[:key=value,...]`, or a dict with `kind`."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import yaml
from pydantic import Field, PositiveInt, TypeAdapter, ValidationError

from numdrift.protocol.recipe import POOLING_MODES
from numdrift.records.errors import InputError, suggestion
from numdrift.records.urls import SECRET_NAME, check_url

DTYPES = ("float32", "float16", "bfloat16")
QUANTIZED = ("int8", "int4", "fp8")
DTYPE_ALIASES = {
    **{"fp32": "float32", "f32": "float32", "float": "float32", "fp64": "float64", "double": "float64"},
    **{"fp16": "float16", "f16": "float16", "half": "float16", "bf16": "bfloat16", "float8": "fp8"},
}

COMMON_KEYS = {"dtype", "label", "tolerance"}
LOCAL_KEYS = COMMON_KEYS | {"model", "revision", "trust_remote_code", "prompt", "python", "env"}
TORCH_KEYS = LOCAL_KEYS | {"batch_size", "device", "attn_implementation", "max_length", "padding_side", "normalize"}
SERVER_KEYS = {"url", "served_model", "api_key_env", "prompt", "batch_size", "timeout", "retries", "encoding_format"}
KEYS = {
    "vllm": LOCAL_KEYS,  # and any argument of LLM, which only the engine knows
    "hf": TORCH_KEYS | {"pooling"},
    "st": TORCH_KEYS,
    "file": COMMON_KEYS | {"path", "key"},
    "openai": COMMON_KEYS | SERVER_KEYS,
    "vllm-kernel": COMMON_KEYS | {"version", "python", "env", "device"},
    "function": COMMON_KEYS | {"path", "name", "python", "env", "device"},
}
REQUIRED_KEYS = {"file": "path", "openai": "url", "vllm-kernel": "version", "function": "path"}
LOCAL_KINDS = ("vllm", "hf", "st")
EMBEDDING_KINDS = (*LOCAL_KINDS, "openai", "file")

TEXT_KEYS = {"dtype", "label", "model", "revision", "prompt", "python", "path", "key", "device"}
TEXT_KEYS |= {"url", "served_model", "api_key_env", "version", "name"}
CHOICES = {"pooling": POOLING_MODES, "padding_side": ("left", "right"), "encoding_format": ("float", "base64")}
CLOSERS = {"[": "]", "{": "}"}

Positive = PositiveInt | Annotated[float, Field(gt=0, allow_inf_nan=False)]
COUNT, SWITCH = (PositiveInt, "a positive whole number"), (bool, "true or false")
# By key: the type of its value, and how an error describes that type.
VALUE_TYPES: dict[str, tuple[Any, str]] = {
    "batch_size": COUNT,
    "max_length": COUNT,
    "max_num_seqs": COUNT,
    "trust_remote_code": SWITCH,
    "normalize": SWITCH,
    "enforce_eager": SWITCH,
    "env": (dict, "written as env.NAME=value"),
    "tolerance": (Positive, "a positive relative error such as 0.02"),
    "timeout": (Positive, "a number of seconds"),
    "retries": (Annotated[int, Field(ge=0, le=10)], "a whole number from 0 to 10"),
    "gpu_memory_utilization": (Annotated[float, Field(gt=0, le=1)], "a share above 0 and up to 1"),
    **{key: (Literal[choices], f"one of {', '.join(choices)}") for key, choices in CHOICES.items()},
}


@dataclass(frozen=True)
class EngineSpec:
    kind: str
    options: dict[str, Any] = field(default_factory=dict)
    subject: str = ""  # its name in findings and figures: the label, or the spec as written
    function: Callable[[list[str]], Any] | None = None  # of the kind `python`, which only `Lab.capture` makes

    def get(self, key: str, default: Any = None) -> Any:
        return self.options.get(key, default)

    @property
    def is_live(self) -> bool:
        return self.kind not in ("file", "array", "replay")

    @property
    def written(self) -> str:
        """The whole spec, as `--engine` takes it."""
        return f"{self.kind}:{_format_options(self.options)}".removesuffix(":")

    @property
    def is_local(self) -> bool:
        return self.kind in LOCAL_KINDS

    @property
    def arguments(self) -> dict[str, Any]:
        """The options that are the engine's own, and not numdrift's."""
        return {
            key: value for key, value in self.options.items() if key == "dtype" or key not in LOCAL_KEYS | {"version"}
        }

    def changed(self, **options: Any) -> EngineSpec:
        """The same engine with other settings, named after them."""
        added = _format_options(options)
        if "label" not in self.options and set(options) & set(self.options):
            subject = f"{self.kind}:{_format_options({**self.options, **options})}"
        elif "label" in self.options:
            subject = f"{self.subject} ({added})"
        else:
            subject = self.subject + ("," if self.options else ":") + added
        return replace(self, options={**self.options, **options}, subject=subject)


def parse_spec(spec: str | dict[str, Any]) -> EngineSpec:
    if isinstance(spec, dict):
        kind, pairs = str(spec.get("kind", "")), [(str(k), v) for k, v in spec.items() if k != "kind"]
    else:
        kind, _, rest = str(spec).partition(":")
        pairs = [_parse_pair(item) for item in _split(rest) if item.strip()]
    kind = kind.strip().lower()
    if kind not in KEYS:
        hint = suggestion(kind.partition(",")[0], KEYS)
        raise InputError(f"Unknown engine kind `{kind}`. A spec is KIND:key=value,key=value. {hint}")
    options = _nested(pairs)
    options = {key: _checked(kind, key, value) for key, value in options.items()}
    if kind == "vllm" and {"version", "python"} <= options.keys():
        raise InputError("`version` and `python` both choose a vLLM. Keep one.")
    if kind in REQUIRED_KEYS and not options.get(REQUIRED_KEYS[kind]):
        raise InputError(f"Engine `{kind}` needs `{REQUIRED_KEYS[kind]}`: write {kind}:{REQUIRED_KEYS[kind]}=...")
    written = spec.strip() if isinstance(spec, str) else f"{kind}:{_format_options(options)}".removesuffix(":")
    return EngineSpec(kind, options, options.get("label") or written)


def with_unique_subjects(specs: list[EngineSpec]) -> list[EngineSpec]:
    unique: dict[str, EngineSpec] = {}
    for spec in specs:
        subject, number = spec.subject, 1
        while subject in unique:
            number += 1
            subject = f"{spec.subject} ({number})"
        unique[subject] = replace(spec, subject=subject)
    return list(unique.values())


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


def _split(text: str) -> list[str]:
    """Split at commas outside quotes and brackets. These open only where a value starts, so `it's` is plain text."""
    closers: list[str] = []
    items, start, quote, escaped = [], 0, "", False
    for index, char in enumerate(text):
        opens = bool(closers) or re.fullmatch(r"[^=]*=\s*", text[start:index]) is not None
        if quote:
            quote, escaped = (
                ("" if char == quote and not escaped else quote),
                char == "\\" and quote == '"' and not escaped,
            )
        elif char in "'\"" and opens:
            quote = char
        elif char in CLOSERS and opens:
            closers.append(CLOSERS[char])
        elif closers and char == closers[-1]:
            closers.pop()
        elif char == "," and not closers:
            items.append(text[start:index])
            start = index + 1
    if quote or closers:
        raise InputError(f"An engine spec lacks a closing {quote or closers[-1]}. Add it, or quote the whole value.")
    return [*items, text[start:]]


def _parse_pair(item: str) -> tuple[str, Any]:
    key, equals, raw = (part.strip() for part in item.partition("="))
    if not equals or not key:
        raise InputError(f"`{item}` in an engine spec is not key=value. Quote a value that holds a comma.")
    if len(raw) > 1 and raw[0] == raw[-1] == "'":
        return key, raw[1:-1]
    if len(raw) > 1 and raw[0] == raw[-1] == '"':
        try:
            return key, json.loads(raw)
        except ValueError:
            return key, raw[1:-1]
    if key == "prompt":
        return key, item.partition("=")[2]  # its spaces matter
    if key in TEXT_KEYS or key.startswith("env."):
        return key, raw
    try:
        return key, json.loads({"none": "null", "true": "true", "false": "false"}.get(raw.lower(), raw))
    except ValueError:
        if not raw.startswith(tuple(CLOSERS)):
            return key, raw
    try:
        return key, yaml.safe_load(raw)
    except yaml.YAMLError:
        raise InputError(f'The value of `{key}` in an engine spec is malformed. Write JSON: {{"a": 1}}.') from None


def _nested(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, value in pairs:
        *parents, name = key.split(".")
        level = options
        for parent in parents:
            level = level.setdefault(parent, {}) if isinstance(level, dict) else level
        if not isinstance(level, dict) or name in level:
            raise InputError(f"`{key}` is set twice in an engine spec. Keep one.")
        level[name] = dict(value) if isinstance(value, dict) else value
    return options


def _checked(kind: str, key: str, value: Any) -> Any:
    if key == "env" and isinstance(value, dict):
        value = {str(name): str(item) for name, item in value.items()}
        for name in value:
            _refuse_secret(name)
    elif key != "key":
        _refuse_secret(key)
    if key not in KEYS[kind] and kind != "vllm":
        raise InputError(f"Engine `{kind}` has no key `{key}`. {suggestion(key, KEYS[kind])}")
    if key in TEXT_KEYS:
        return _checked_text(kind, key, str(value))
    if key not in VALUE_TYPES or (kind == "vllm" and key in CHOICES):
        return value  # vLLM checks its own arguments
    if key in ("tolerance", "timeout") and isinstance(value, str) and re.fullmatch(r"\d*\.?\d+e-?\d+", value):
        value = float(value)  # YAML reads 1e-3 as text
    wanted, description = VALUE_TYPES[key]
    try:
        return TypeAdapter(wanted).validate_python(value, strict=True)
    except ValidationError:
        raise InputError(f"`{key}` of engine `{kind}` must be {description}, not {value!r}.") from None


def _checked_text(kind: str, key: str, value: str) -> str:
    if key == "dtype":
        extra = {"vllm": ("auto",), "hf": ("auto", "float64"), "st": ("auto", "float64")}
        return parse_dtype(value, DTYPES + extra.get(kind, ("float64", *QUANTIZED)))
    if key == "version":
        return parse_version(value)
    if key == "url":
        check_url(value)
    if key == "api_key_env" and not re.fullmatch(r"[A-Za-z_]\w*", value):
        raise InputError("`api_key_env` takes the name of an environment variable, not the key itself.")
    return value


def _refuse_secret(name: str) -> None:
    if SECRET_NAME.search(name):
        raise InputError(
            f"Specs are written into reports, so `{name}` cannot be in one. Export it in your shell, and for a"
            " server name the variable with `api_key_env`."
        )


def _format_options(options: dict[str, Any]) -> str:
    def shown(value: Any) -> str:
        return (
            value if isinstance(value, str) and re.fullmatch(r"[\w./:~+-]+", value) else json.dumps(value, default=str)
        )

    flat = {k: v for k, v in options.items() if k != "env"} | {f"env.{k}": v for k, v in options.get("env", {}).items()}
    return ",".join(f"{key}={shown(value)}" for key, value in flat.items())
