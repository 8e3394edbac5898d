"""For copies of earlier notebooks."""

from __future__ import annotations

from matplotlib.figure import Figure

from numdrift import figures
from numdrift.studies.endpoint_profile import EndpointProfile


def under_load(study: EndpointProfile) -> Figure:
    return figures.under_load(study.values)
