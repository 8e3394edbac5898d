"""Which of a result's figures are about a planted fault. Alone, such a figure reads as a defect of the user's."""

from __future__ import annotations

from numdrift.records.results import Result


def control_figures(result: Result) -> list[str]:
    return [path for path in result.figures if path == f"figures/{result.notebook}-control.png"]


def own_figures(result: Result) -> list[str]:
    return [path for path in result.figures if path not in control_figures(result)]
