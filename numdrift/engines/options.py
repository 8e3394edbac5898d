"""The options of a spec: from `key=value,key=value` to checked values, and back to text with marked private parts."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

import yaml

from numdrift.engines.engine import Engine
from numdrift.engines.keys import TextKey
from numdrift.records.errors import InputError, suggestion
from numdrift.records.public_names import PROMPT_KEYS, public_setting
from numdrift.records.sentences import Private, Public, Sentence, UserText, say
from numdrift.records.urls import SECRET_NAME, check_url

REMOVED: Any = object()
CLOSERS = {"[": "]", "{": "}"}


def edited(options: dict[str, Any], argument: str, value: Any) -> dict[str, Any]:
    """With one option set, or taken out if `value` is `REMOVED`. `argument` may name a key inside another: `env.A`."""
    name, _, inner = argument.partition(".")
    if inner:
        outer = options.get(name)
        value = edited(outer if isinstance(outer, dict) else {}, inner, value) or REMOVED
    changed = {**options, name: value}
    return {key: item for key, item in changed.items() if item is not REMOVED}


def parse_options(engine: Engine, text: str) -> dict[str, Any]:
    return checked_options(engine, [_parse_pair(engine, item) for item in split_items(text) if item.strip()])


def checked_options(engine: Engine, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A key may name one inside another: `env.A`."""
    options = {key: _checked(engine, key, value) for key, value in _nested(pairs).items()}
    if (needed := engine.required_key) and not options.get(needed):
        raise InputError(f"Engine `{engine.kind}` needs `{needed}`: write {engine.kind}:{needed}=...")
    engine.check(options)
    return options


def split_items(text: str) -> list[str]:
    """Split at commas outside quotes and brackets. These open only where a value starts, so `it's` is plain text."""
    closers: list[str] = []
    items, start, quote, escaped = [], 0, "", False
    for index, char in enumerate(text):
        opens = bool(closers) or re.fullmatch(r"[^=]*=\s*", text[start:index]) is not None
        if quote:
            if char == quote and not escaped:
                quote = ""
            escaped = char == "\\" and quote == '"' and not escaped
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


def _parse_pair(engine: Engine, item: str) -> tuple[str, Any]:
    if not re.match(r"\s*[^\s=/:][^=/:]*=", item):  # the `=` in a URL's query or in a path does not count
        # The item is not shown, since it may hold a secret.
        raise InputError(
            f"Each setting in a spec is key=value, as in `{engine.kind}:{engine.required_key or 'dtype'}=...`. Quote a"
            f" value that holds a comma. The keys of `{engine.kind}` are: {', '.join(sorted(engine.keys))}."
        )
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
    if isinstance(engine.keys.get(key), TextKey) or key.startswith("env."):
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


def _nested(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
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


def _checked(engine: Engine, key: str, value: Any) -> Any:
    if key == "env" and isinstance(value, dict):
        value = {str(name): str(item) for name, item in value.items()}
        for name in value:
            _refuse_secret(name)
    elif key != "key":  # a field of a file
        _refuse_secret(key)
    if key in engine.keys:
        return engine.keys[key].checked(value, f"`{key}` of engine `{engine.kind}`")
    if not engine.passes_on_any_key:
        raise InputError(f"Engine `{engine.kind}` has no key `{key}`. {suggestion(key, engine.keys)}")
    return check_url(str(value)) if key == "url" else value


def _refuse_secret(name: str) -> None:
    if SECRET_NAME.search(name):
        raise InputError(
            f"Specs are written into reports, so `{name}` cannot be in one. Export it in your shell, and for a"
            " server name the variable with `api_key_env`."
        )


def flattened(options: dict[str, Any]) -> dict[str, Any]:
    """With `env.A` for each variable, as it is written."""
    variables = {f"env.{name}": value for name, value in options.get("env", {}).items()}
    return {key: value for key, value in options.items() if key != "env"} | variables


def marked_option(argument: str, value: Any) -> Sentence:
    """`argument=value`, as a spec takes it."""
    is_bare = isinstance(value, str) and re.fullmatch(r"[\w./:~+-]+", value)
    written = value if is_bare else json.dumps(value, default=str)
    return say("{}={}", Public(argument), marked_value(argument, value, written))


def marked_value(argument: str, value: Any, written: str) -> Sentence:
    """The text by which `value` was `written`. Unless it is public, a spec takes its stand-in too."""
    *parents, key = argument.split(".")
    shown = public_setting("env", {key: value})[key] if parents == ["env"] else public_setting(key, value)
    if shown == value:
        return Public(written)
    return UserText(written) if key in PROMPT_KEYS else Private(written, readable(shown))


def readable(value: Any) -> str:
    """Quoted only where a spec needs that."""
    is_bare = isinstance(value, str) and value == value.strip() and not re.search(r"""[,"'\[{]""", value)
    return value if is_bare else json.dumps(value, default=str, ensure_ascii=False)
