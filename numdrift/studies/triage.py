"""For copies of the earlier triage notebook."""

from __future__ import annotations

from typing import Any

import pandas as pd

from numdrift import experiments, tables
from numdrift.notebook.parameters import TriageParameters
from numdrift.records.verdicts import Verdicts
from numdrift.studies.study import Study

__all__ = ["Triage", "TriageParameters"]


class Triage(Study):
    """Passes its calls on to the library, as today's `triage` notebook makes them."""

    name = "triage"

    @property
    def investigations(self) -> list[Any]:
        return self.values

    def investigate(self) -> pd.DataFrame:
        lab, prompts = self._lab, self.parameters.try_prompts
        self._measure_each(
            lambda spec: [self._diagnosed(lab.compare(lab.capture(spec, self.texts, probes=True)), prompts)]
        )
        self.report.warn(experiments.wrong_side(self.values), topic="wrong side")
        return tables.stacked(self.values, "trials")

    def run_control(self) -> Verdicts:
        return self._run_control(lambda: experiments.triage_control(self._lab, self.parameters.seed))

    def settings(self) -> pd.DataFrame:
        return tables.declared_settings(self.values)

    def token_differences(self) -> pd.DataFrame | Verdicts:
        return tables.token_differences(self.values)

    def smallest_batches(self) -> pd.DataFrame | Verdicts:
        return tables.smallest_batches(self.values)
