"""Engines, settings, files and prompts as the public may see them: rebuilt from the parts that are known to be safe."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from numdrift.records.errors import InputError
from numdrift.records.inputs import LEFT_OUT
from numdrift.records.own_words import NUMBER, in_own_words
from numdrift.records.privacy import LOOPBACK, scrubbed
from numdrift.records.spec import KEYS, named_specs, parse_spec

FILE_KEYS = ("path", "python", "texts", "pairs", "results", "queries")
MODEL_KEYS = (
    "model",
    "served_model",
    "served_model_name",
    "tokenizer",
    "model_id",
    "tokenizer_id",
    "adapter",
    "try_checkpoints",
)
PROMPT_KEYS = ("prompt", "try_prompts", "query_prompt")
NAME_KEYS = ("revision", "version", "releases", "prompt_name", "device", "encoding")
PRIVATE_KEY = re.compile(r"(^|_)(host\w*|addr\w*|ip|ur[il]|proxy|user\w*|dir|out|api_key_env)$", re.IGNORECASE)
ENGINE_VARIABLE = re.compile(r"(VLLM|TORCH|PYTORCH|ONEDNN|DNNL|MKL|ATEN|CUBLAS|TRITON)_\w+")
HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
API_PATH = re.compile(r"(/v\d+)?(/embeddings|(/chat)?/completions|/(rerank|score|classify|predict))?/?$")
PLAIN_PROMPT = re.compile(r"(\w+:)?\s*")


def file_name(path: str) -> str:
    """Without its folders. An interpreter is known by its environment."""
    parts = PurePosixPath(path).parts
    if len(parts) < 2:
        return scrubbed(path)
    return "…/" + scrubbed(parts[-3] if len(parts) > 2 and parts[-2] == "bin" else parts[-1])


def model_name(name: str) -> str:
    return scrubbed(name) if HUB_NAME.fullmatch(name) else file_name(name)


def _address(url: str) -> str:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and (known := API_PATH.search(parts.path)):
            host = parts.hostname if parts.hostname in LOOPBACK else "<host>"
            return (
                f"{parts.scheme}://{host}{f':{parts.port}' if parts.port else ''}{'/…' * bool(known.start())}{known[0]}"
            )
    return LEFT_OUT


def is_plain_prompt(prompt: str) -> bool:
    """One such as "query: " is nobody's secret."""
    return bool(PLAIN_PROMPT.fullmatch(prompt)) and in_own_words(prompt)


def public_setting(key: str, value: Any, prompts: Collection[str] = ()) -> Any:
    """A parameter, an option or a resolved setting. Of the prompts, the plain ones and `prompts` are shown."""
    if key == "env" and isinstance(value, dict):
        shown = {name for name, item in value.items() if ENGINE_VARIABLE.fullmatch(name) or str(item).isdecimal()}
        return {name: public_setting(name, item) if name in shown else LEFT_OUT for name, item in value.items()}
    if isinstance(value, dict):
        return {name: public_setting(name, item, prompts) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [public_setting(key, item, prompts) for item in value]
    if not isinstance(value, str) or value in ("", LEFT_OUT):
        return value
    if key in PROMPT_KEYS:
        return value if is_plain_prompt(value) or value in prompts else LEFT_OUT
    if key == "url":
        return _address(value)
    if key == "path" or key in MODEL_KEYS:  # `old/v.npy` and `new/v.npy` must stay two engines
        return model_name(value)
    if key in FILE_KEYS:
        return file_name(value)
    if key == "label":
        return public_subject(value, prompts)
    is_choice = re.fullmatch(r"[\w.:/+-]{1,64}" if key in NAME_KEYS else r"[A-Za-z_]\w{0,40}", value)
    is_safe = (is_choice or NUMBER.fullmatch(value) or in_own_words(value)) and not PRIVATE_KEY.search(key)
    return scrubbed(value) if is_safe else LEFT_OUT


def public_spec(spec: str | dict[str, Any], prompts: Collection[str] = ()) -> str | dict[str, Any]:
    """As it was written, if nothing in it is private."""
    try:
        parsed = parse_spec(spec)
    except InputError:
        return LEFT_OUT
    options = public_setting("", parsed.options, prompts)
    if options == parsed.options:
        return spec
    if isinstance(spec, dict):
        return {"kind": parsed.kind, **options}
    return written_spec(parsed.kind, options)


def written_spec(kind: str, options: dict[str, Any]) -> str:
    """Easy to read, and `parse_spec` still takes it."""

    def written(value: Any) -> str:
        is_bare = isinstance(value, str) and value == value.strip() and not re.search(r"""[,"'\[{]""", value)
        return value if is_bare else json.dumps(value, default=str, ensure_ascii=False)

    flat = {k: v for k, v in options.items() if k != "env"} | {f"env.{k}": v for k, v in options.get("env", {}).items()}
    return f"{kind}:{','.join(f'{key}={written(value)}' for key, value in flat.items())}" if flat else kind


def public_subject(subject: str, prompts: Collection[str] = ()) -> str:
    """A subject is a label or a spec, then perhaps a number among twins, then what was checked: `hf (2) / slot`."""
    kind, colon, _ = subject.partition(":")
    if not (colon and kind.lower() in KEYS):
        return scrubbed(subject)  # a label is what its author chose to be shown
    head, *parts = subject.split(" / ")
    has_prompt = "prompt=" in subject
    while has_prompt and parts and not in_own_words(" ".join(parts)):  # the prompt itself holds a slash
        head += f" / {parts.pop(0)}"
    twin = "".join(re.findall(r"(?: \((?:\d+|\w+=\w+)\))+$", head))
    head = head.removesuffix(twin)
    # A subject has lost the space that ended its prompt.
    shown = str(public_spec(head, [*prompts, *(prompt.rstrip() for prompt in prompts)]))
    parts = [part if in_own_words(part) else model_name(part) if " " not in part else LEFT_OUT for part in parts]
    return " / ".join([(f"{kind}:{shown}" if shown == LEFT_OUT else shown) + twin, *parts])


def prompt_of(subject: str) -> str:
    """The prompt in a subject that is a spec; empty if there is none."""
    with contextlib.suppress(InputError):
        return parse_spec(subject.partition(" / ")[0]).get("prompt", "")
    return ""


def given_prompts(parameters: dict[str, Any]) -> list[str]:
    """The prompts that the user wrote, but for the plain ones."""
    prompts = [parameters.get("prompt", ""), *parameters.get("try_prompts", [])]
    prompts += [parameters.get("query_prompt", ""), *(spec.get("prompt", "") for spec in named_specs(parameters))]
    return [prompt for prompt in prompts if not is_plain_prompt(prompt)]
