"""For copies of the earlier gemm_kernels notebook."""

from __future__ import annotations

from typing import Any

import pandas as pd

from numdrift import experiments, tables
from numdrift.notebook.parameters import GemmKernelsParameters
from numdrift.studies.study import Study

__all__ = ["GemmKernels", "GemmKernelsParameters"]


class GemmKernels(Study):
    """Passes its calls on to the library, as today's `gemm_kernels` notebook makes them."""

    name = "gemm_kernels"

    @property
    def surveys(self) -> list[Any]:
        return self.values

    def survey(self) -> pd.DataFrame:
        self._measure_each(
            lambda spec: [experiments.survey_kernels(self._lab, spec, self.texts, self.parameters.most_rows)]
        )
        return tables.stacked(self.values).set_index("subject")

    def factors(self) -> pd.DataFrame:
        return tables.stacked(self.values, "factors").set_index("subject")
