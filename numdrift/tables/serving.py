"""Saved results of `numdrift profile` and `vllm bench serve`, side by side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pandas as pd

from numdrift.experiments.endpoint_profile import SPEED
from numdrift.records.verdicts import Verdicts, remark
from numdrift.records.wording import listing

WORKLOAD = ("backend", "input_tokens", "output_tokens", "batch_size", "request_rate", "max_concurrency")
SAME_LENGTH = 1.05


def _filled(results: Sequence[dict[str, Any]]) -> pd.DataFrame:
    table = pd.DataFrame(results).rename(columns={"model_id": "model"})
    needed = ["model", "total_input_tokens", "total_output_tokens", "wrong_values", *WORKLOAD, *SPEED]
    table = table.reindex(columns=list(dict.fromkeys([*table.columns, *needed])))
    for side in ("input", "output"):
        total = pd.to_numeric(table[f"total_{side}_tokens"], errors="coerce")
        table[f"{side}_tokens"] = (total / table["completed"].clip(lower=1)).round()
    table = table.astype(dict.fromkeys(("model", "max_concurrency", "wrong_values"), object)).fillna(
        {"batch_size": 1, "max_concurrency": "unlimited", "model": "not stated", "wrong_values": "not checked"}
    )
    return table.assign(backend=table["backend"].replace("vllm", "openai"))  # two names of one endpoint


def saved_benchmarks(results: Sequence[dict[str, Any]]) -> pd.DataFrame | Verdicts:
    """By hardware, model and precision."""
    if not results:
        return remark("No saved results were named in `results`.")
    table = _filled(results).set_index(["hardware", "model", "precision"]).sort_index()
    return table[[*SPEED, "wrong_values", *WORKLOAD, "file"]]


def workload_warning(results: Sequence[dict[str, Any]]) -> str:
    """Empty if the saved results can be compared."""
    differing = []
    for name, column in _filled(results)[list(WORKLOAD)].items() if results else []:
        levels = column.dropna().unique().tolist()
        if len(levels) > 1 and not (name.endswith("tokens") and max(levels) <= SAME_LENGTH * min(levels)):
            shown = [f"{level:g}" if isinstance(level, float) else level for level in levels]
            differing.append(f"{name.replace('_', ' ')} ({listing(shown)})")
    if not differing:
        return ""
    return f"The saved results' workloads differ in {listing(differing, 9)}, so their figures cannot be compared."
