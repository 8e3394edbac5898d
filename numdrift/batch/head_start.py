"""Start the reference's worker together with the kernel, so that its imports run beside the first notebook's."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from numdrift.engines import pool
from numdrift.engines.reference import Reference
from numdrift.inputs.model import read_model
from numdrift.records.errors import ENGINE_FAILURES


def code_for(first_notebook: str, parameters: dict[str, Any], out: Path) -> str:
    """For the kernel to run. Empty unless a model is named, and its reference is needed at once."""
    if "model" not in parameters or parameters.get("reference") or first_notebook == "endpoint_profile":
        return ""
    arguments = ascii((str(parameters["model"]), str(parameters.get("revision") or ""), str(out)))
    # Jupyter fills in names in braces on a kernel's command line.
    return f"from {__name__} import start_reference; start_reference" + arguments.replace("{", r"\x7b")


def start_reference(name: str, revision: str, out: str) -> None:
    with contextlib.suppress(*ENGINE_FAILURES):  # the notebook reports them
        model = read_model(name, revision)
        pool.start(Reference(model, model.recipe, Path(out) / "logs").launch)
