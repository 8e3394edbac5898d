"""For copies of earlier notebooks."""

from __future__ import annotations

from matplotlib.figure import Figure

from numdrift import figures
from numdrift.studies.batch_effects import BatchEffects


def curves(study: BatchEffects) -> Figure:
    return figures.batch_curves(study.values)
