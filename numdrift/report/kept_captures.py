"""A report keeps the captures that it judged, so that they can be analysed again on another machine."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from numdrift.records.captures import save_capture
from numdrift.records.files import digest, slug
from numdrift.records.logprob_captures import LogprobCapture, save_logprob_capture
from numdrift.records.sampler_captures import SamplerCapture, save_sampler_capture


def save_any_capture(path: Path, capture: Any) -> None:
    if isinstance(capture, LogprobCapture):
        save_logprob_capture(path, capture)
    elif isinstance(capture, SamplerCapture):
        save_sampler_capture(path, capture)
    else:
        save_capture(path, capture)


def capture_path(out: Path, name: str, subject: str) -> Path:
    return out / "captures" / f"{name}-{slug(subject)}-{digest(subject)[:6]}.safetensors"


def keep_capture(out: Path, name: str, capture: Any, subject: str) -> str:
    """Returns the path within the report. Notebooks of one run share the file of a capture that they share."""
    path = getattr(capture, "path", None)
    if not (path and path.is_relative_to(out)):
        path = capture_path(out, name, subject)
    save_any_capture(path, capture)
    return str(path.relative_to(out))
