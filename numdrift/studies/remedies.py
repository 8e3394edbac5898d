"""For copies of the earlier remedies notebook."""

from __future__ import annotations

from typing import Any

import pandas as pd

from numdrift import experiments, tables
from numdrift.notebook.parameters import RemediesParameters
from numdrift.records.verdicts import Verdicts
from numdrift.studies.study import Study

__all__ = ["Remedies", "RemediesParameters"]


class Remedies(Study):
    """Passes its calls on to the library, as today's `remedies` notebook makes them."""

    name = "remedies"

    @property
    def timed(self) -> list[Any]:
        return self.values

    def _time(self, engine: Any) -> list[Any]:
        return [
            experiments.time_engine(self._lab, engine, self.texts, self.parameters.repeats, self.parameters.tolerance)
        ]

    def measure(self) -> pd.DataFrame:
        self._measure_each(self._time)
        for variant in experiments.variants_of(self.values, self.parameters.switches, self.parameters.releases):
            with self.report.trying(variant, optional=variant.is_optional):
                self._keep(self._time(variant))
        self.advice()
        return tables.timings(self.result.findings)

    def best(self) -> Any:
        return experiments.advise(self.values).best

    def advice(self) -> Verdicts:
        advice = experiments.advise(self.values)
        self.report.add(*advice.timings)
        self.report.note(*advice.notes, topic="advice")
        return Verdicts(notes=advice.notes)
