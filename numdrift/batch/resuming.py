"""Whether the files and the engines behind finished work are still the same, so that it may be kept."""

from __future__ import annotations

import contextlib
import json
import stat
import subprocess
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numdrift.engines.local import interpreter_of
from numdrift.engines.spec import EngineSpec, parse_spec
from numdrift.inputs.parameters import listed
from numdrift.records.errors import EngineError
from numdrift.records.files import digest, user_path

# Only these can name a folder: a prompt of "/" names none.
FOLDER_KEYS = ("model", "tokenizer", "texts", "pairs", "path", "results", "adapter", "try_checkpoints")
DEFAULT_ENGINES = ("vllm", "hf")  # `st` has the interpreter of `hf`
WHERE_CODE_LIES = """
import importlib.util, json, sys
found = [importlib.util.find_spec(name) for name in ("vllm", "transformers", "sentence_transformers", "torch")]
print(json.dumps([sys.path[1:], [spec.origin for spec in found if spec and spec.origin]]))
"""


def fingerprint(parameters: dict[str, Any]) -> str:
    """Changes with any value, and whenever a named file, or one in a named folder, is written or replaced."""
    stamps = []
    for key, name in _strings("", parameters):
        with contextlib.suppress(OSError, ValueError):  # most values are not files
            if name and key != "out":
                stamps += _stamps(user_path(name), key in FOLDER_KEYS)
    return digest(parameters, stamps)


def _strings(key: str, value: Any) -> Iterator[tuple[str, str]]:
    with contextlib.suppress(ValueError):  # refused where it is used
        if key in ("engines", "against"):
            key, value = "", [parse_spec(spec).options for spec in listed(value)]
        elif key == "results":
            value = listed(value)
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _strings(name, item)
    elif isinstance(value, (list, tuple)) and key != "texts":  # there a list holds the texts themselves
        for item in value:
            if isinstance(item, str):
                yield key, item
            else:
                yield from _strings(key, item)
    elif isinstance(value, (str, Path)):
        yield key, str(value)


def _stamps(path: Path, may_be_folder: bool) -> list[Any]:
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        files = sorted([*path.glob("[!.]*"), *path.glob("[!.]*/[!.]*")]) if may_be_folder else []
        return [(str(file), _stamps(file, False)) for file in files if file.is_file()]
    if not stat.S_ISREG(status.st_mode):
        return [uuid.uuid4().hex]  # a pipe may hold anything
    # Copying and unpacking can keep the size and the time of modification, but not the time of change.
    return [(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)]


def live_engines(parameters: dict[str, Any]) -> list[EngineSpec]:
    named = [*(listed(parameters.get("engines")) or DEFAULT_ENGINES), *listed(parameters.get("against"))]
    if parameters.get("url"):
        named.append({"kind": "openai", "url": parameters["url"]})
    return [spec for spec in map(parse_spec, named) if spec.is_live]


class Installations:
    """Stamps that change when an engine does. What cannot be seen from here, as a server, never has the same twice."""

    def __init__(self, are_here: bool) -> None:
        self.are_here, self._by_interpreter = are_here, dict[str, str]()

    def stamp(self, parameters: dict[str, Any]) -> str:
        return digest([self._stamp_of(spec) for spec in live_engines(parameters)])

    def _stamp_of(self, spec: EngineSpec) -> str:
        if spec.get("version"):  # a published release
            return ""
        if not (self.are_here and spec.is_local) or "PYTHONPATH" in spec.get("env", {}):
            return uuid.uuid4().hex
        try:
            python = interpreter_of(spec)
            if python not in self._by_interpreter:
                self._by_interpreter[python] = _installed_in(python)
        except (EngineError, OSError, ValueError, subprocess.SubprocessError):  # its job says what is wrong
            return uuid.uuid4().hex
        return self._by_interpreter[python]


def _installed_in(python: str) -> str:
    """Changes when a package is installed, or the code of an engine is patched."""
    answer = subprocess.run([python, "-c", WHERE_CODE_LIES], capture_output=True, check=True, timeout=60)
    search_path, packages = json.loads(answer.stdout)
    files = [
        file for folder in search_path for pattern in ("*.dist-info", "*.py") for file in Path(folder).glob(pattern)
    ]
    files += [file for origin in packages for file in Path(origin).parent.rglob("*") if file.suffix in (".py", ".so")]
    return digest(sorted((str(file), file.stat().st_ctime_ns) for file in files))
