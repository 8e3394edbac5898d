"""numdrift: is the difference between two inference engines rounding or a defect, and what causes it?

`__all__` is the supported API. Names load on first use, so that worker processes and `--help` import nothing heavy.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numdrift.inputs.texts import read_texts
    from numdrift.lab import Lab, assert_rounding
    from numdrift.records.captures import load_capture
    from numdrift.records.errors import InputError
    from numdrift.records.results import load_result
    from numdrift.report.report import Report
    from numdrift.training.check import check_trainer
    from numdrift.training.trl import TrlCallback
    from numdrift.training.weights import Weights
    from numdrift.workers.tracing.recorder import record

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "Lab",
    "Report",
    "TrlCallback",
    "Weights",
    "assert_rounding",
    "check_trainer",
    "load_capture",
    "load_result",
    "read_texts",
    "record",
]

_HOMES = {
    "InputError": "numdrift.records.errors",
    "Lab": "numdrift.lab",
    "Report": "numdrift.report.report",
    "TrlCallback": "numdrift.training.trl",
    "Weights": "numdrift.training.weights",
    "assert_rounding": "numdrift.lab",
    "check_trainer": "numdrift.training.check",
    "load_capture": "numdrift.records.captures",
    "load_result": "numdrift.records.results",
    "read_texts": "numdrift.inputs.texts",
    "record": "numdrift.workers.tracing.recorder",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'numdrift' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
