"""Whether the engines behind finished work can have changed since, so that it must be done again."""

from __future__ import annotations

import json
import subprocess
import uuid
from pathlib import Path
from typing import Any

from numdrift.engines.local import interpreter_of
from numdrift.inputs.parameters import listed
from numdrift.records.errors import EngineError
from numdrift.records.files import digest
from numdrift.records.spec import EngineSpec, parse_spec

DEFAULT_ENGINES = ("vllm", "hf")  # `st` has the interpreter of `hf`
WHERE_CODE_LIES = """
import importlib.util, json, sys
found = [importlib.util.find_spec(name) for name in ("vllm", "transformers", "sentence_transformers", "torch")]
print(json.dumps([sys.path[1:], [spec.origin for spec in found if spec and spec.origin]]))
"""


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
