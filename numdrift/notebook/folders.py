"""The folder of a notebook's report."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from numdrift.records.files import digest, output_folder
from numdrift.records.results import results_in

_last: dict[str, tuple[Path, str]] = {}  # by notebook, the folder that this kernel made, and its parameters


def folder_for(name: str, parameters: Any) -> Path:
    """Without `out`, a set-up that runs again keeps its folder, unless that holds verdicts on other parameters."""
    if parameters.out or not parameters.guard:
        return output_folder(parameters.out)
    (folder, earlier), given = _last.get(name, (None, "")), digest(parameters.model_dump())
    if not (folder and folder.is_dir()) or (given != earlier and _holds_verdicts(folder)):
        folder = output_folder("")
    _last[name] = folder, given
    return folder


def _holds_verdicts(folder: Path) -> bool:
    return any(finding.verdict != "not-run" for result in results_in(folder) for finding in result.findings)
