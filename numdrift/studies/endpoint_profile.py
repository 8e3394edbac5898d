"""For copies of the earlier endpoint_profile notebook."""

from __future__ import annotations

import pandas as pd

from numdrift import experiments, tables
from numdrift.notebook.parameters import EndpointParameters
from numdrift.records.verdicts import Verdicts
from numdrift.studies.study import Study

__all__ = ["EndpointParameters", "EndpointProfile"]


class EndpointProfile(Study):
    """Passes its calls on to the library, as today's `endpoint_profile` notebook makes them."""

    name = "endpoint_profile"

    def sweep(self) -> pd.DataFrame:
        self.values = []
        for spec, model, part in self._inputs.servers:
            with self.report.trying(spec, part):
                self._keep(experiments.load_server(spec, model, self.texts, self.parameters.load, self.out))
        return tables.stacked(self.values)

    def saved_results(self) -> pd.DataFrame | Verdicts:
        self.report.warn(tables.workload_warning(self._inputs.saved), topic="saved results")
        return tables.saved_benchmarks(self._inputs.saved)
