"""For copies of the earlier batch_effects notebook."""

from __future__ import annotations

from typing import Any

import pandas as pd

from numdrift import experiments, tables
from numdrift.notebook.parameters import BatchEffectsParameters
from numdrift.studies.study import Study

__all__ = ["BatchEffects", "BatchEffectsParameters"]


class BatchEffects(Study):
    """Passes its calls on to the library, as today's `batch_effects` notebook makes them."""

    name = "batch_effects"

    @property
    def sweeps(self) -> list[Any]:
        return self.values

    @property
    def followed(self) -> list[str]:
        return experiments.short_texts(self._lab, self.texts, self.parameters.follow)

    def inputs(self) -> pd.DataFrame:
        return pd.DataFrame({"tokens": self._lab.reference.lengths(self.followed), "text": self.followed})

    def sweep(self) -> pd.DataFrame:
        self._measure_each(
            lambda spec: experiments.sweep_batches(self._lab, spec, self.followed, self.parameters.factors)
        )
        self.report.note(*experiments.batch_size_answers(self.values), topic="batch size")
        return tables.stacked(self.values)

    def curves(self) -> pd.DataFrame:
        return tables.metrics(self.result.findings, "curve", "noise_ratio", "bit_patterns")
