"""For copies of earlier notebooks."""

from __future__ import annotations

from typing import Any

from matplotlib.figure import Figure

from numdrift.figures.style import Picture

__all__ = ["Picture", "show"]


def show(study: Any, name: str, figure: Figure) -> Picture:
    """Add a figure to the study's report, and display it."""
    return study.report.show(name, figure)
