"""Which of a result's figures are about the user's engines, and which about a planted fault or about nothing."""

from __future__ import annotations

from numdrift.records.results import Result

PLACEHOLDER = "so there is nothing to show"  # how the title of a figure without data ends


def control_figures(result: Result) -> list[str]:
    """Without its explanation, such a figure reads as a defect of the user's."""
    return [path for path in result.figures if path == f"figures/{result.notebook}-control.png"]


def own_figures(result: Result) -> list[str]:
    drawn = [path for path in result.figures if not result.captions.get(path, "").endswith(PLACEHOLDER)]
    return [path for path in drawn if path not in control_figures(result)]
