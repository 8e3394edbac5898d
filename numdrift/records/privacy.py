"""Take keys, hosts, folders and this user's name out of a label, a file's name or an error that the user shares.

That cannot make outside text safe: a sentence's marks and `report/public.py` decide what may be shown at all.
"""

from __future__ import annotations

import contextlib
import functools
import getpass
import os
import re
import socket
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from numdrift.records.urls import SECRET_NAME

URL = re.compile(r"(https?://)(\[[^\]]*\]|[^/\s:,\"')]+)")
# Quoted, a path may hold spaces. An endpoint such as /v1/embeddings is not one.
PATH = re.compile(r"""(?<=["'])~?/[^"'\n]+(?=["'])|(?<![\w/:>.…-])(?!/v1/)(?:~|\.\.?)?(?:/[^\s/,"'():]+){2,}/?""")
LOOPBACK = ("localhost", "127.0.0.1")
ANONYMOUS = (*LOOPBACK, "root", "user", "admin", "ubuntu", "runner", "vllm", "numdrift", "torch")
# vLLM has releases such as 0.10.1.1, and no address starts with 0.
BARE_HOST = re.compile(
    r"(?<![\w.])([1-9]\d{0,2}(\.\d{1,3}){3}|([A-Za-z0-9-]+\.)+(internal|local|lan|corp|com|net|org|io))(?![\w-]|\.\w)"
)


def _last_part(match: re.Match[str]) -> str:
    path = PurePosixPath(match[0])
    return f"…/{path.parent.parent.name if path.parent.name == 'bin' else path.name}"


@functools.cache
def _own_names() -> dict[str, str]:
    names = {
        Path.home().name: "<user>",
        socket.gethostname(): "<host>",
        socket.gethostname().partition(".")[0]: "<host>",
    }
    with contextlib.suppress(KeyError, OSError):
        names[getpass.getuser()] = "<user>"
    return names


def scrubbed(text: str, hosts: Iterable[str] = ()) -> str:
    """`text` without keys, URLs' hosts, folders, and the names of this user and machine."""
    for name, value in os.environ.items():
        if len(value) > 7 and value in text and SECRET_NAME.search(name):
            text = text.replace(value, "<key>")
    text = URL.sub(lambda match: match[0] if match[2] in ANONYMOUS else f"{match[1]}<host>", text)
    text = BARE_HOST.sub(lambda match: match[0] if match[0] in LOOPBACK else "<host>", text)
    if len(home := str(Path.home())) > 1:
        text = re.sub(rf"(?<![\w/]){re.escape(home)}(?![\w.-])", "~/home", text)  # it may hold spaces
    text = PATH.sub(_last_part, text)
    for name, mark in {**dict.fromkeys(hosts, "<host>"), **_own_names()}.items():
        if len(name) > 2 and name.lower() not in ANONYMOUS:
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", mark, text)
    return text


def strings_in(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [text for item in value.items() for text in strings_in(item)]
    if isinstance(value, (list, tuple)):
        return [text for item in value for text in strings_in(item)]
    return [value] if isinstance(value, str) else []


def hosts_in(parameters: dict[str, Any]) -> set[str]:
    return {
        match[2]
        for key in ("engines", "against", "url")
        for text in strings_in(parameters.get(key))
        for match in URL.finditer(text)
    }
