"""For copies of earlier notebooks."""

from __future__ import annotations

from matplotlib.figure import Figure

from numdrift import figures
from numdrift.studies.logprob_parity import LogprobParity


def error_by_position(study: LogprobParity) -> Figure:
    return figures.error_by_position(study.values)


def self_agreement(study: LogprobParity) -> Figure:
    return figures.self_agreement(study.values)
