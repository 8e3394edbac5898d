"""Start a worker: `python launch.py MODULE CHANNEL_FD LIFELINE_FD`, in any interpreter that has the engine."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent

# This folder holds a `vllm` of its own, which would hide the real one.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != HERE]


def mount_numdrift() -> None:
    """Make numdrift importable without exposing the packages that are installed beside it."""
    spec = importlib.util.spec_from_file_location("numdrift", HERE.parent / "__init__.py")
    assert spec and spec.loader
    sys.modules["numdrift"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["numdrift"])


mount_numdrift()

if __name__ == "__main__":
    importlib.import_module("numdrift.workers.serving").serve(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
