"""For copies of the earlier embedding_parity notebook."""

from __future__ import annotations

from typing import Any

import pandas as pd

from numdrift import experiments, tables
from numdrift.notebook.parameters import ParityParameters
from numdrift.studies.study import Study

__all__ = ["Parity", "ParityParameters"]


class Parity(Study):
    """Passes its calls on to the library, as today's `embedding_parity` notebook makes them."""

    name = "embedding_parity"

    @property
    def measured(self) -> list[Any]:
        return self.values

    @property
    def comparisons(self) -> list[Any]:
        return [cost.comparison for cost in self.values]

    def measure(self) -> pd.DataFrame:
        lab, pairs, seed = self._lab, self._inputs.pairs, self.parameters.seed
        self._measure_each(
            lambda spec: [experiments.search_cost(lab, lab.compare(lab.capture(spec, self.texts)), pairs, seed)]
        )
        self.report.note(experiments.between_two(self.comparisons), topic="two engines")
        return self.per_text()

    def per_text(self) -> pd.DataFrame:
        return tables.stacked(self.values)

    def worst_texts(self, number: int = 10) -> pd.DataFrame:
        return tables.worst_texts(self.comparisons, number)

    def costs(self) -> pd.DataFrame:
        return tables.costs(self.result.findings)

    def settings(self) -> pd.DataFrame:
        return tables.settings(self.values).T
