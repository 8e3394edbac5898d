"""Open a capture of vectors, scores or logprobs, whichever the file holds."""

from __future__ import annotations

import os
from typing import Any

from numdrift.records import captures, logprob_captures
from numdrift.records.files import user_path


def load_capture(path: str | os.PathLike[str]) -> Any:
    """Open a file from a report's `captures/` folder. `Lab.compare` takes what it returns."""
    if captures.capture_kind(user_path(path)) == logprob_captures.KIND:
        return logprob_captures.load_logprob_capture(user_path(path))
    return captures.load_capture(path)
