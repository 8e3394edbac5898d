"""Settings, files and prompts as the public may see them: rebuilt from the parts that are known to be safe."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from pathlib import PurePath, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from numdrift.records.files import user_path
from numdrift.records.privacy import LOOPBACK, scrubbed
from numdrift.records.sentences import LEFT_OUT, Private, Public, Sentence, UserText

FILE_KEYS = ("path", "python", "texts", "pairs", "results", "queries", "gguf", "original")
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
NAME_KEYS = ("revision", "version", "releases", "prompt_name", "device", "encoding", "quantization", "server")
PRIVATE_KEY = re.compile(r"(^|_)(host\w*|addr\w*|ip|ur[il]|proxy|user\w*|dir|out|api_key_env)$", re.IGNORECASE)
ENGINE_VARIABLE = re.compile(r"(VLLM|TORCH|PYTORCH|ONEDNN|DNNL|MKL|ATEN|CUBLAS|TRITON)_\w+")
HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
API_PATH = re.compile(r"(/v\d+)?(/embeddings|(/chat)?/completions|/(rerank|score|classify|predict))?/?$")
NUMBER = re.compile(r"\d{1,6}(\.\d+){0,2}(e-?\d+)?|\d{4}-\d\d-\d\d")
NAME = re.compile(r"[\w.:/+-]{1,64}")
CHOICE = re.compile(r"[A-Za-z_]\w{0,40}(\+\w{1,40})*")  # several poolings are joined by a plus
# The settings that numdrift words itself, or takes only from a list of its own.
OWN_SETTINGS = ("offsets_from", "truncated_by", "logits", "factors")
ROUTE_KEYS = ("endpoint", "route")
PLAIN_PROMPTS = (
    "",
    "query:",
    "passage:",
    "document:",
    "question:",
    "text:",
    "title:",
    "instruct:",
    "search_query:",
    "search_document:",
    "classification:",
    "clustering:",
)


def file_name(path: str) -> str:
    """Without its folders. An interpreter is known by its environment."""
    parts = PurePosixPath(path).parts
    if len(parts) < 2:
        return scrubbed(path)
    return "…/" + scrubbed(parts[-3] if len(parts) > 2 and parts[-2] == "bin" else parts[-1])


def base_name(path: str) -> Sentence:
    """A file's own name, to call it by."""
    return Public(scrubbed(PurePosixPath(path).name))


def model_name(name: str) -> str:
    return scrubbed(name) if HUB_NAME.fullmatch(name) else file_name(name)


def public_model(name: str) -> Sentence:
    """Of a model that is in use here. A folder such as `client/model` looks like a name on the Hub."""
    return Public(file_name(name) if os.path.isdir(user_path(name)) else model_name(name))  # noqa: PTH112


def _address(url: str) -> str:
    try:
        parts = urlsplit(url)
        port = f":{parts.port}" if parts.port else ""
    except ValueError:
        return LEFT_OUT
    known = API_PATH.search(parts.path)
    if parts.scheme not in ("http", "https") or not known:
        return LEFT_OUT
    host = parts.hostname if parts.hostname in LOOPBACK else "<host>"
    prefix = "/…" if known.start() else ""
    return f"{parts.scheme}://{host}{port}{prefix}{known[0]}"


def is_plain_prompt(prompt: str) -> bool:
    """One such as "query: " is nobody's secret."""
    return prompt.rstrip().lower() in PLAIN_PROMPTS


def public_setting(key: str, value: Any, prompts: Collection[str] = ()) -> Any:
    """A parameter, an option or a resolved setting. Of the prompts, the plain ones and `prompts` are shown."""
    if key == "env" and isinstance(value, dict):
        shown = {name for name, item in value.items() if ENGINE_VARIABLE.fullmatch(name) or str(item).isdecimal()}
        return {name: public_setting(name, item) if name in shown else LEFT_OUT for name, item in value.items()}
    if isinstance(value, dict):
        return {name: public_setting(name, item, prompts) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [public_setting(key, item, prompts) for item in value]
    if isinstance(value, Sentence):
        return value.public()
    if isinstance(value, PurePath):
        value = str(value)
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
    if key in ROUTE_KEYS and API_PATH.fullmatch("/" + value.removeprefix("/")):
        return value
    is_choice = (NAME if key in NAME_KEYS else CHOICE).fullmatch(value)
    is_safe = (is_choice or NUMBER.fullmatch(value) or key in OWN_SETTINGS) and not PRIVATE_KEY.search(key)
    return scrubbed(value) if is_safe else LEFT_OUT


def marked_setting(key: str, value: str) -> Sentence:
    """The whole value, of which the public sees what `public_setting` shows."""
    shown = public_model(value) if key == "model" else public_setting(key, value)
    if shown == value:
        return Public(value)
    return UserText(value) if key in PROMPT_KEYS else Private(value, str(shown))


def marked_path(path: os.PathLike[str]) -> Sentence:
    return marked_setting("path", os.fspath(path))
