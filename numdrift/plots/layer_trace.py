"""For copies of earlier notebooks."""

from __future__ import annotations

from typing import Any

from matplotlib.figure import Figure

from numdrift import figures
from numdrift.studies.layer_trace import LayerTrace


def along_depth(study: LayerTrace, traces: list[Any]) -> Figure:
    return figures.along_depth(traces)


def by_operation(study: LayerTrace, traces: list[Any]) -> Figure:
    return figures.by_operation(traces)


def by_token(study: LayerTrace, traces: list[Any]) -> Figure:
    return figures.by_token(traces, show_tokens=study._inputs.are_bundled)
