"""Take keys, host names, user names, paths and the user's own text out of what will be pasted in public."""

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
ANONYMOUS = ("root", "user", "admin", "localhost", "127.0.0.1", "ubuntu", "runner", "vllm", "numdrift", "torch")
WINDOW = 20  # characters of a text that count as a quotation of it
LEFT_OUT = "<left out>"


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


def quoted_parts(strings: Iterable[str], texts: Iterable[str]) -> set[str]:
    """The pieces of `texts` that occur in `strings`: long stretches, and short texts in quotes."""
    whole = "\0".join(strings)
    windows = {whole[start : start + WINDOW] for start in range(len(whole))}
    found: set[str] = set()
    for text in texts:
        found.update(
            part for start in range(len(text) - WINDOW + 1) if (part := text[start : start + WINDOW]) in windows
        )
        if 3 < len(text) < WINDOW:
            found.update(text for mark in ("'", '"', "=") if mark + text in whole)
    return found


def without(text: str, parts: set[str]) -> str:
    hidden = {
        at
        for part in parts
        if part in text
        for m in re.finditer(f"(?={re.escape(part)})", text)
        for at in range(m.start(), m.start() + len(part))
    }
    return "".join(char if at not in hidden else LEFT_OUT * (at - 1 not in hidden) for at, char in enumerate(text))
