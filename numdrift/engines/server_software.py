"""Which program a server is, by its own account."""

from __future__ import annotations

import contextlib
import re

from numdrift.engines.connection import Connection
from numdrift.engines.replies import MALFORMED
from numdrift.records.errors import EngineError

# By `owned_by` in the list of models: the program, and the path and field that tell its release.
PROGRAMS = {
    "vllm": ("vLLM", "/version", "version"),
    "sglang": ("SGLang", "/get_server_info", "version"),
    "llamacpp": ("llama.cpp", "/props", "build_info"),
}
TEI = ("TEI", "/info", "version")  # known by its `/info`, where there is no list of models
RELEASE = re.compile(r"b?\d{1,6}(\.\d{1,4}){0,3}")  # issue.md shows it, so nothing else of a reply is kept


def server_environment(connection: Connection) -> dict[str, str]:
    """Such as {"server_software": "vLLM 0.32.0"}. Empty for a server that does not tell."""
    environment = {}
    with contextlib.suppress(EngineError, *MALFORMED):
        if models := connection.get("models"):
            name, path, field = PROGRAMS[models["data"][0]["owned_by"]]
        elif "tokenization_workers" in connection.get("/info"):
            name, path, field = TEI
        else:
            return {}
        environment["server_software"] = name
        if release := RELEASE.match(connection.get(path)[field]):
            environment["server_software"] = f"{name} {release[0]}"
    return environment
