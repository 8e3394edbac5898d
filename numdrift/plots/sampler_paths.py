"""For copies of earlier notebooks."""

from __future__ import annotations

from matplotlib.figure import Figure

from numdrift import figures
from numdrift.studies.sampler_paths import SamplerPaths


def matrix(study: SamplerPaths) -> Figure:
    return figures.failing_cases(study.values)


def kept_per_row(study: SamplerPaths) -> Figure:
    return figures.kept_per_row(study.values)


def memory(study: SamplerPaths) -> Figure:
    return figures.memory_used(study.with_control)
