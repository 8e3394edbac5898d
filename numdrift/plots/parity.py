"""For copies of earlier notebooks."""

from __future__ import annotations

from matplotlib.figure import Figure

from numdrift import figures
from numdrift.studies.parity import Parity


def cosine_by_position(study: Parity) -> Figure:
    return figures.cosine_by_position(study.comparisons)


def error_by_dtype(study: Parity) -> Figure:
    return figures.error_by_dtype(study.comparisons)


def agreement(study: Parity) -> Figure:
    return figures.agreement(study.comparisons)
