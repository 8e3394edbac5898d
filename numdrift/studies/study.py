"""What all the classes of earlier notebooks share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import pandas as pd

from numdrift.experiments import NO_CONTROL
from numdrift.experiments.control import Control
from numdrift.notebook.definitions import parameter_class
from numdrift.notebook.starting import start_with
from numdrift.outputs.measurement import Measurement
from numdrift.records import runs
from numdrift.records.spec import EngineSpec
from numdrift.records.verdicts import Verdicts


class Study:
    name: ClassVar[str]

    def __init__(self, parameters: Any) -> None:
        self._lab, self.report, self._inputs = start_with(self.name, parameters)
        self.parameters, self.specs, self.texts = self._inputs.parameters, self._inputs.engines, self._inputs.texts
        self.lab, self.out, self.result = self._lab and self._lab.bench, self.report.out, self.report.result
        self.values: list[Any] = []  # what the library returned
        self._control = NO_CONTROL
        runs.mark(self, runs.runs_of(self.report))

    @classmethod
    def parameter_class(cls) -> Any:
        return parameter_class(cls.name)

    def _measure_each(self, measure: Callable[[EngineSpec], Iterable[Measurement]]) -> None:
        self.values = []
        for spec in self.specs:
            with self.report.trying(spec):
                self._keep(measure(spec))

    def _keep(self, values: Iterable[Measurement]) -> None:
        for value in values:
            self.report.add(value)
            self.values.append(value)

    def _diagnosed(self, comparison: Measurement, prompts: Sequence[str] = ()) -> Measurement:
        self.report.add(comparison)
        return self._lab.diagnose(comparison, prompts, search_minutes=self.parameters.search_minutes)

    def _run_control(self, run: Callable[[], Control]) -> Verdicts:
        self._control = self.report.add_control(run() if self._inputs.runs_control else NO_CONTROL)
        return Verdicts(self._control.findings, [self._control.outcome])

    @property
    def control(self) -> Any:
        return next(iter(self._control.values), None)

    def inputs(self) -> pd.DataFrame:
        return self._inputs.table

    def note(self, text: str) -> None:
        self.report.note(text)

    def verdicts(self) -> Verdicts:
        return self.report.verdicts()
