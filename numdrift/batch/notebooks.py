"""The notebooks, and what each one takes."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numdrift.records.errors import InputError, suggestion
from numdrift.records.files import bundled

# Listed, so that a scratch notebook in the folder never runs.
STEMS = (
    "01_embedding_parity",
    "02_triage",
    "03_batch_effects",
    "04_layer_trace",
    "05_gemm_kernels",
    "06_sampler_paths",
    "07_logprob_parity",
    "08_endpoint_profile",
    "09_remedies",
    "10_rollouts",
    "11_bisect",
    "12_reindex",
    "cases/running_sum",
    "cases/strided_logits",
)


@dataclass(frozen=True)
class Notebook:
    path: Path

    @property
    def name(self) -> str:
        return re.sub(r"^\d+_", "", self.path.stem)

    @property
    def is_case(self) -> bool:
        return self.path.parent.name == "cases"

    @property
    def _cells(self) -> list[dict[str, Any]]:
        return json.loads(self.path.read_bytes())["cells"]

    @property
    def parameter_names(self) -> list[str]:
        cell = next(cell for cell in self._cells if "parameters" in cell["metadata"].get("tags", []))
        return re.findall(r"^(\w+)\s*[:=]", "".join(cell["source"]), re.MULTILINE)

    def own(self, parameters: dict[str, Any]) -> dict[str, Any]:
        names = self.parameter_names
        return {name: value for name, value in parameters.items() if name in names}

    def parameter_class(self) -> Any:
        from numdrift.notebook.definitions import parameter_class  # slow to import, and most runs do without

        return parameter_class(self.name)


def find_notebooks(names: list[str], with_cases: bool = False) -> list[Notebook]:
    """Those named, or else all."""
    folder = bundled("notebooks")
    known = {notebook.name: notebook for notebook in (Notebook(folder / f"{stem}.ipynb") for stem in STEMS)}
    wanted = [Notebook(Path(name)).name.replace("-", "_") for name in names]
    for name in wanted:
        if name not in known:
            raise InputError(f"There is no notebook `{name}`. {suggestion(name, known)}")
    return [known[name] for name in dict.fromkeys(wanted)] or [n for n in known.values() if with_cases or not n.is_case]


def check_names(notebooks: list[Notebook], parameters: dict[str, Any]) -> None:
    known = {name for notebook in notebooks for name in notebook.parameter_names}
    for name in parameters.keys() - known:
        raise InputError(f"Unknown parameter `{name}`. {suggestion(name, known)}")
