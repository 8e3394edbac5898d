"""Errors that are the user's to fix. Each message names the cause and the remedy."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A file, model, spec or parameter cannot be used."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback."""
        return [f"{type(self).__name__}: {self}"]


class ContentError(ValueError):
    """What is wrong inside a file, and what to do. The reader that catches it adds the file's name."""


class EngineError(RuntimeError):
    """An engine could not start, or failed on a request."""

    status = 0  # of HTTP, if a server refused


def suggestion(name: str, known: Iterable[str]) -> str:
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, 1)
    return f"Did you mean `{nearest[0]}`?" if nearest else f"Choose from: {', '.join(names)}."


ENGINE_FAILURES = (EngineError, InputError)  # they cost one engine its finding, and the others still run
