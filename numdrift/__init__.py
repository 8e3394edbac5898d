"""numdrift: is the difference between two inference engines rounding or a defect, and what causes it?

`__all__` is the supported API. Names load on first use, so that worker processes and `--help` import nothing heavy.
"""

from __future__ import annotations

import importlib
from typing import Any

__version__ = "0.1.0"
__all__ = ["InputError", "load_capture", "load_result", "read_texts"]

_HOMES = {
    "InputError": "numdrift.records.errors",
    "load_capture": "numdrift.records.captures",
    "load_result": "numdrift.records.results",
    "read_texts": "numdrift.inputs.texts",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'numdrift' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
