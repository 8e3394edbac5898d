"""For copies of earlier notebooks."""

from __future__ import annotations

from matplotlib.figure import Figure

from numdrift import figures
from numdrift.studies.remedies import Remedies


def error_against_speed(study: Remedies) -> Figure:
    return figures.error_against_speed(study.values)
