"""For copies of earlier notebooks."""

from __future__ import annotations

from matplotlib.figure import Figure

from numdrift import figures
from numdrift.studies.gemm_kernels import GemmKernels


def kernel_map(study: GemmKernels) -> Figure:
    return figures.kernel_map(study.values)


def divergence(study: GemmKernels) -> Figure:
    return figures.kernel_divergence(study.values)
