"""Engine specs: `KIND[:key=value,...]`, or a dict with `kind`."""

from __future__ import annotations

import contextlib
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
    "vllm": LOCAL_KEYS | {"adapter"},  # and any argument of LLM, which only the engine knows
    "hf": TORCH_KEYS | {"pooling", "adapter"},
    "st": TORCH_KEYS,
    "file": COMMON_KEYS | {"path", "key", "trainer_dtype"},
    "openai": COMMON_KEYS | SERVER_KEYS,
    "vllm-kernel": COMMON_KEYS | {"version", "python", "env", "device"},
    "function": COMMON_KEYS | {"path", "name", "python", "env", "device"},
}
REQUIRED_KEYS = {"file": "path", "openai": "url", "vllm-kernel": "version", "function": "path"}
LOCAL_KINDS = ("vllm", "hf", "st")
EMBEDDING_KINDS = (*LOCAL_KINDS, "openai", "file")

TEXT_KEYS = {"dtype", "label", "model", "revision", "prompt", "python", "path", "key", "device"}
TEXT_KEYS |= {"url", "served_model", "api_key_env", "version", "name", "adapter", "trainer_dtype"}
CHOICES = {"pooling": POOLING_MODES, "padding_side": ("left", "right"), "encoding_format": ("float", "base64")}
VERSION_LIKE = r"v?\d+\.\d[\w.]*"
REMOVED: Any = object()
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
    function: Callable[[list[Any]], Any] | None = None  # of the kind `python`, which only `Lab.capture` makes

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
        """The options that are passed on to the engine."""
        return {
            key: value
            for key, value in self.options.items()
            if key == "dtype" or key not in LOCAL_KEYS | {"version", "adapter"}
        }

    def changed(self, **options: Any) -> EngineSpec:
        """The same engine with these settings changed. Its subject names them."""
        added = _format_options(options)
        if "label" not in self.options and set(options) & set(self.options):
            subject = f"{self.kind}:{_format_options({**self.options, **options})}"
        elif "label" in self.options:
            subject = f"{self.subject} ({added})"
        else:
            subject = self.subject + ("," if self.options else ":") + added
        return replace(self, options={**self.options, **options}, subject=subject)


def edited(options: dict[str, Any], argument: str, value: Any) -> dict[str, Any]:
    """With one option set, or taken out if `value` is `REMOVED`. `argument` may name a key inside another: `env.A`."""
    name, _, inner = argument.partition(".")
    if inner:
        outer = options.get(name)
        value = edited(outer if isinstance(outer, dict) else {}, inner, value) or REMOVED
    changed = {**options, name: value}
    return {key: item for key, item in changed.items() if item is not REMOVED}


def parse_spec(spec: str | dict[str, Any]) -> EngineSpec:
    if isinstance(spec, dict):
        kind = _known_kind(str(spec.get("kind", "")))
        pairs = [(str(key), value) for key, value in spec.items() if key != "kind"]
    else:
        _refuse_missing_kind(str(spec).strip())
        name, _, rest = str(spec).partition(":")
        kind, items = _known_kind(name), [item for item in _split(rest) if item.strip()]
        _refuse_missing_keys(kind, items)
        pairs = [_parse_pair(item) for item in items]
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


def named_specs(parameters: dict[str, Any]) -> list[EngineSpec]:
    """The engines in a notebook's stored parameters, and the one that they are compared against."""
    specs = []
    for engine in filter(None, [*parameters.get("engines", []), parameters.get("against")]):
        with contextlib.suppress(InputError):
            specs.append(parse_spec(engine))
    return specs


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


def _known_kind(name: str) -> str:
    kind = name.strip().lower()
    if kind not in KEYS:
        hint = suggestion(kind.partition(",")[0], KEYS)
        raise InputError(f"Unknown engine kind `{kind}`. A spec is KIND:key=value,key=value. {hint}")
    return kind


def _did_you_mean(problem: str, corrected: str) -> InputError:
    parse_spec(corrected)  # only a valid spec is suggested, which also keeps secrets out of the message
    return InputError(f"{problem} Did you mean `{corrected}`?")


def _refuse_missing_kind(spec: str) -> None:
    """Suggests the full spec for a bare URL, file or version, or a kind that no colon follows."""
    if spec.partition(":")[0].strip().lower() in KEYS:
        return
    problem = "A spec is KIND:key=value,key=value."
    if match := re.fullmatch(r"([\w-]+)[ ,=@]+(.+)", spec):
        if match[1].lower() in KEYS:
            kind, items = match[1].lower(), [item for item in _split(match[2]) if item.strip()]
            raise _did_you_mean(problem, f"{kind}:{','.join(_with_keys(kind, items))}")
    elif re.match(r"https?://|localhost:\d|[\d.]+:\d", spec):
        raise _did_you_mean(problem, f"openai:{_guess_pair('openai', spec)}")
    elif re.fullmatch(VERSION_LIKE, spec):
        raise _did_you_mean(problem, f"vllm:version={spec}")
    elif re.fullmatch(r"[^:=]+\.[A-Za-z]+", spec):
        raise _did_you_mean(problem, f"{'function' if spec.endswith('.py') else 'file'}:path={spec}")


def _has_key(item: str) -> bool:
    """The `=` in a URL's query or in a path does not count."""
    return re.match(r"\s*[^\s=/:][^=/:]*=", item) is not None


def _refuse_missing_keys(kind: str, items: list[str]) -> None:
    if not all(map(_has_key, items)):
        raise _did_you_mean("Each setting in a spec is key=value.", f"{kind}:{','.join(_with_keys(kind, items))}")


def _with_keys(kind: str, items: list[str]) -> list[str]:
    """The items as key=value. Raises if a missing key cannot be guessed."""
    pairs: list[str] = []
    for item in items:
        pair = item if _has_key(item) else _guess_pair(kind, item.strip())
        previous_key = pairs[-1].partition("=")[0].strip() if pairs else ""
        may_hold_comma = previous_key in ("prompt", "label", "path") or previous_key.startswith("env.")
        if may_hold_comma and not _has_key(item) and (not pair or pair.startswith(f"{previous_key}=")):
            raise InputError(f"`{item}` in an engine spec is not key=value. Quote a value that holds a comma.")
        if not pair:
            name = item.strip()
            hint = f"Write `{name}=VALUE`." if name in KEYS[kind] | VALUE_TYPES.keys() else suggestion(name, KEYS[kind])
            raise InputError(f"`{name}` in an engine spec is not key=value. {hint}")
        pairs.append(pair)
    return pairs


def _guess_pair(kind: str, value: str) -> str:
    """The key=value that a bare value most likely stands for, or "" if there is no telling."""
    if (match := re.fullmatch(r"(\w+)[: ]+(.+)", value)) and match[1] in KEYS[kind] | VALUE_TYPES.keys():
        return f"{match[1]}={match[2]}"
    if VALUE_TYPES.get(value) == SWITCH:
        return f"{value}=true"
    if value.lower().removeprefix("torch.") in (*DTYPES, *QUANTIZED, *DTYPE_ALIASES, "float64", "auto"):
        return f"dtype={value}"
    if match := re.fullmatch(r"(cpu|mps|cuda|gpu)(?::(\d+))?", value.lower()):
        if kind == "vllm":  # its build decides the kind of device
            return f"env.CUDA_VISIBLE_DEVICES={match[2] or 0}" if match[1] in ("cuda", "gpu") else ""
        return f"device={value.lower().replace('gpu', 'cuda')}"
    if re.match(r"https?://", value):
        if kind != "openai":
            raise _did_you_mean("The engine kind for a server is `openai`.", f"openai:url={value}")
        return f"url={value}"
    if kind == "openai" and re.match(r"[\w.-]+:\d+(/|$)", value):
        return f"url=http://{value}"
    if re.fullmatch(VERSION_LIKE, value):
        return f"version={value}"
    for key, choices in CHOICES.items():
        if key in KEYS[kind] and value in choices:
            return f"{key}={value}"
    if "path" in KEYS[kind] and re.search(r"[/.]", value):
        return f"path={value}"
    if "python" in KEYS[kind] and re.search(r"python[\d.]*$|envs?\b", value) and "/" in value:
        return f"python={value}"
    if "/" in value:
        return f"served_model={value}" if kind == "openai" else f"model={value}"
    return ""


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
    key, _, raw = (part.strip() for part in item.partition("="))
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
    if key in ("dtype", "trainer_dtype"):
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
