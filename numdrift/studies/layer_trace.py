"""For copies of the earlier layer_trace notebook."""

from __future__ import annotations

from typing import Any

import pandas as pd

from numdrift import experiments, tables
from numdrift.notebook.parameters import LayerTraceParameters
from numdrift.records.verdicts import Verdicts
from numdrift.studies.study import Study

__all__ = ["LayerTrace", "LayerTraceParameters"]


class LayerTrace(Study):
    """Passes its calls on to the library, as today's `layer_trace` notebook makes them."""

    name = "layer_trace"

    @property
    def traces(self) -> list[Any]:
        return self.values

    def trace(self) -> pd.DataFrame:
        rows, follow = self.parameters.rows, self.parameters.follow
        self._measure_each(
            lambda spec: [
                experiments.trace_layers(self._lab, spec, self.texts, rows, follow, self.parameters.new_tokens)
            ]
        )
        return tables.stacked(self.values)

    def run_control(self) -> Verdicts:
        return self._run_control(lambda: experiments.trace_control(self._lab, self.texts, self.parameters.seed))

    def self_checks(self) -> pd.DataFrame:
        return tables.self_checks(self.values)
