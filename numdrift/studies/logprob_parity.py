"""For copies of the earlier logprob_parity notebook."""

from __future__ import annotations

from typing import Any

import pandas as pd

from numdrift import experiments, tables
from numdrift.notebook.parameters import LogprobParameters
from numdrift.records.verdicts import Verdicts
from numdrift.studies.study import Study

__all__ = ["LogprobParameters", "LogprobParity"]


class LogprobParity(Study):
    """Passes its calls on to the library, as today's `logprob_parity` notebook makes them."""

    name = "logprob_parity"

    @property
    def aligned(self) -> list[Any]:
        return self.values

    def measure(self) -> pd.DataFrame:
        lab, generation = self._lab, self.parameters.generation
        self._measure_each(
            lambda spec: [self._diagnosed(lab.compare(lab.capture(spec, self.texts, generation=generation)))]
        )
        return tables.stacked(self.values, "tokens").set_index("subject")

    def run_control(self) -> Verdicts:
        return self._run_control(lambda: experiments.logprob_control(self._lab, self.texts, self.parameters.generation))

    def forks(self) -> pd.DataFrame | Verdicts:
        return tables.forks(self.values)

    def importance(self) -> pd.DataFrame:
        return tables.importance(self.values)

    def settings(self) -> pd.DataFrame:
        return tables.settings(self.values)
