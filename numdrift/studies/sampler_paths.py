"""For copies of the earlier sampler_paths notebook."""

from __future__ import annotations

from typing import Any

import pandas as pd

from numdrift import experiments, tables
from numdrift.notebook.parameters import SamplerParameters
from numdrift.records.verdicts import Verdicts
from numdrift.studies.study import Study

__all__ = ["SamplerParameters", "SamplerPaths"]


class SamplerPaths(Study):
    """Passes its calls on to the library, as today's `sampler_paths` notebook makes them."""

    name = "sampler_paths"

    def __init__(self, parameters: SamplerParameters) -> None:
        super().__init__(parameters)
        real = self._lab and experiments.real_logits(self._lab, self.texts)
        self.grid = experiments.sampler_cases(real, **self.parameters.grid)

    @property
    def with_control(self) -> list[Any]:
        return self.values + self._control.values

    def cases(self) -> pd.DataFrame:
        return tables.sampler_cases(self.grid)

    def run(self) -> pd.DataFrame:
        paths, seed = self.parameters.paths, self.parameters.seed
        self._measure_each(lambda spec: [experiments.run_sampler(spec, self.grid, paths, seed, self.out, self._lab)])
        return tables.stacked(self.values).drop(columns="subject")

    def run_controls(self) -> Verdicts:
        return self._run_control(lambda: experiments.sampler_control(self.parameters.seed, self.out))

    def chain(self) -> pd.DataFrame | Verdicts:
        return tables.layout_chain(self.with_control)

    def smallest_cases(self) -> pd.DataFrame | Verdicts:
        return tables.smallest_cases(self.values)
