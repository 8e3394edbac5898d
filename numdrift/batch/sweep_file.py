"""A sweep's YAML file, and the jobs that it stands for."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from numdrift.batch.resuming import fingerprint
from numdrift.engines.spec import EngineSpec, parse_spec
from numdrift.inputs.parameters import listed, read_parameter_file
from numdrift.notebook.definitions import check_names, find_notebooks
from numdrift.records.errors import InputError, suggestion
from numdrift.records.files import digest, slug, user_path

KEYS = ("notebooks", "models", "engines", "texts", "parameters", "out", "gpus")
MOST_JOBS = 10_000
# vLLM starts a worker for every combination of these.
PARALLEL = ("tensor_parallel_size", "pipeline_parallel_size", "prefill_context_parallel_size", "data_parallel_size")


@dataclass(frozen=True)
class Job:
    notebooks: list[str]
    parameters: dict[str, Any]
    title: tuple[str, str, str]  # model, engines and texts, as written
    gpus: int

    def files(self) -> list[tuple[dict[str, Any], str]]:
        """Each place in the parameters that names an input file."""
        places = [
            (self.parameters, "texts"),
            (self.parameters, "pairs"),
            *((e, "path") for e in self.parameters.get("engines", [])),
        ]
        return [(owner, key) for owner, key in places if isinstance(owner.get(key), str) and Path(owner[key]).is_file()]

    @cached_property
    def name(self) -> str:
        """Changes with any input, so that a resumed sweep never shows a report on other inputs."""
        readable = slug(f"{Path(self.title[0]).name}-{self.title[1]}")
        return f"{readable}-{digest(self.notebooks, fingerprint(self.parameters))[:8]}"


@dataclass(frozen=True)
class SweepPlan:
    jobs: list[Job]
    out: str


def _gpus_of(spec: EngineSpec) -> int:
    for key in PARALLEL:
        if not str(spec.get(key, 1)).isdecimal() or not int(spec.get(key, 1)):
            raise InputError(f"`{key}` of {spec.subject} must be a positive whole number, not {spec.get(key)!r}.")
    return math.prod(int(spec.get(key, 1)) for key in PARALLEL)


def read_sweep(path: str, out: str | None) -> SweepPlan:
    values, home = read_parameter_file(path), user_path(path).absolute().parent
    if not values:
        raise InputError(f"{path} is empty. List `models`, `engines` or `texts` in it.")
    for key in values.keys() - KEYS:
        raise InputError(f"{path} has the unknown key `{key}`. {suggestion(key, KEYS)}")
    common, gpus = values.get("parameters") or {}, values.get("gpus")
    if not isinstance(common, dict):
        raise InputError(f"`parameters` in {path} must map names to values, such as `seed: 1`.")
    if gpus is not None and (type(gpus) is not int or gpus < 0):
        raise InputError(f"`gpus` in {path} must be a whole number: engines cannot share a GPU.")
    notebooks = find_notebooks([str(name) for name in listed(values.get("notebooks")) or ["embedding_parity"]])
    check_names(notebooks, common)

    def beside(value: Any) -> Any:
        return str(home / value) if isinstance(value, str) and value and (home / value).exists() else value

    axes = [listed(values.get(key)) or [None] for key in ("models", "engines", "texts")]
    if len(axes[0]) * len(axes[1]) * len(axes[2]) > MOST_JOBS:
        raise InputError(f"{path} makes more than {MOST_JOBS:,} jobs. Split it.")
    jobs = []
    for model, engines, texts in itertools.product(*axes):
        given = {**common, **{k: v for k, v in {"model": model, "engines": engines, "texts": texts}.items() if v}}
        specs = [parse_spec(spec) for spec in listed(given.get("engines"))]
        parameters = {
            key: beside(value) if key in ("model", "texts", "pairs") else value for key, value in given.items()
        }
        parameters["engines"] = [
            {
                "kind": s.kind,
                **{k: beside(v) if k in ("path", "model") else v for k, v in s.options.items()},
                "label": s.subject,
            }
            for s in specs
        ]
        title = (
            str(given.get("model", "default model")),
            ", ".join(s.subject for s in specs) or "default engines",
            str(given.get("texts", "bundled texts"))[:200],
        )
        needed = max(map(_gpus_of, specs), default=1)
        jobs.append(Job([notebook.name for notebook in notebooks], parameters, title, needed if gpus is None else gpus))
    unique = list({job.name: job for job in jobs}.values())
    return SweepPlan(unique, out or str(values.get("out") or f"reports/sweep-{Path(path).stem}"))
