"""For copies of earlier notebooks."""

from __future__ import annotations

from typing import Any

from matplotlib.figure import Figure

from numdrift import figures
from numdrift.studies.triage import Triage


def hypotheses(study: Triage, investigations: list[Any]) -> Figure:
    return figures.hypotheses(investigations)


def errors_by_text(study: Triage, investigations: list[Any]) -> Figure:
    return figures.errors_by_text(investigations)
