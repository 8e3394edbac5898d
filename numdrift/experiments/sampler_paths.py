"""Do an engine's top-k and top-p paths keep the right tokens, in every memory layout?"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from numdrift.compare.measurement import Measurement
from numdrift.engines import pool
from numdrift.engines.bench import origin_of
from numdrift.engines.kinds.file import read_recorded
from numdrift.engines.local import Sampler
from numdrift.engines.spec import EngineSpec, labelled_spec, parse_spec
from numdrift.experiments.control import Control, confirmed_in, marked, number_caught
from numdrift.lab import Lab
from numdrift.protocol.inputs import Given
from numdrift.protocol.sampling import FilterCase
from numdrift.records.errors import EngineError
from numdrift.records.files import cache_folder
from numdrift.records.progress import progress
from numdrift.records.results import Finding
from numdrift.records.sampler_captures import FilterTrial, PathRecord, SamplerCapture, load_sampler_capture
from numdrift.records.sentences import Public, Sentence, say
from numdrift.records.wording import count, listing
from numdrift.samplers import grid
from numdrift.samplers.findings import PathResult, concluded, edge_of, production_note
from numdrift.samplers.probing import Prober

PLANTED = labelled_spec("planted", "planted control")


@dataclass(frozen=True, eq=False, repr=False)
class SamplerRun(Measurement):
    """What each of an engine's sampler paths kept. There is a finding for each path, and `table` has every row."""

    engine: EngineSpec
    capture: SamplerCapture
    reference = None  # an exact filter stands in for it

    @property
    def spec(self) -> EngineSpec:
        return self.engine

    @property
    def settings(self) -> dict[str, Any]:
        return {"production": self.capture.production}

    @cached_property
    def paths(self) -> list[PathResult]:
        return [concluded(self.spec, self.capture, record) for record in self.capture.paths]

    def _findings(self) -> list[Finding]:
        return [path.finding for path in self.paths]

    @property
    def could_run(self) -> bool:
        return self.verdict != "not-run"

    @property
    def notes(self) -> list[Sentence]:
        return [production_note(self.spec, self.capture, place) for place in self.capture.production]

    @property
    def table(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"path": path.finding.subject, "case": grid.label_of(item.trial.case), "row": row, **vars(verdict)}
            for path in self.paths
            for item in path.judged
            for row, verdict in enumerate(item.rows)
        )


def real_logits(lab: Lab, texts: Sequence[Given]) -> np.ndarray:
    """A generator's next-token logits after each text."""
    progress("reference: computing real logits")
    logits = lab.reference.vectors(texts, "float32").astype(np.float32)
    # Every other row is cut to bfloat16, as most engines' logits are: that is where real ties come from.
    logits[::2] = (logits[::2].view(np.int32) & -0x10000).view(np.float32)
    return logits


def sampler_cases(
    real: np.ndarray | None = None,
    logits: Sequence[str] = (),
    seed: int = 0,
    temperatures: Sequence[float] = (),
    vocabularies: Sequence[int] = (),
    full: bool = False,
) -> list[FilterCase]:
    """Logits, filters and memory layouts in combination. `real` comes from `real_logits`, and `logits` names kinds."""
    kinds = [kind for kind in logits or grid.LOGITS if kind != "real" or real is not None]
    return grid.build_grid(kinds, seed, temperatures, vocabularies, real, full)


def run_sampler(
    engine: str | dict[str, Any] | EngineSpec,
    cases: list[FilterCase],
    paths: Sequence[str] = (),
    seed: int = 0,
    folder: Path | None = None,
    logits_of: Lab | None = None,
) -> SamplerRun:
    """Run the `cases` on the engine's `paths`, by default all, and shrink each failure. Logs go into `folder`.

    A `file` engine names the capture of an earlier run, whose own cases are then judged. `logits_of` gave the real
    logits, if the cases hold any.
    """
    spec = engine if isinstance(engine, EngineSpec) else parse_spec(engine)
    if not spec.is_live:
        return SamplerRun(spec, read_recorded(spec, load_sampler_capture))
    pool.close_outdated()
    sampler = Sampler(spec, (folder or cache_folder()) / "logs", seed)
    described = sampler.describe()
    names = [path["name"] for path in described["paths"]]
    if paths and not set(paths) & set(names):
        raise EngineError(say("it has none of these `paths`. It has {}.", listing([Public(name) for name in names], 9)))
    if any(case.kind != "reported" for case in cases):
        thresholds = {rows for choices in described["production"].values() for rows, _ in choices}
        cases = cases + [case for rows in sorted(thresholds) for case in grid.around(rows, seed)]
    records = [
        _run_path(sampler, spec, path, cases) for path in described["paths"] if path["name"] in paths or not paths
    ]
    origin = origin_of(spec) | ({"logits_of": logits_of.model.source.name} if logits_of else {})
    capture = SamplerCapture(records, described["production"], described["environment"], origin)
    if "pytorch" in names:  # does the plain path cope with a view that spoils another?
        for record in records:
            if failing := concluded(spec, capture, record).worst_layout_case():
                case = failing.trial.case
                record.trials.append(FilterTrial("pytorch", case, sampler.run("pytorch", case)))
    return SamplerRun(spec, capture)


def _run_path(sampler: Sampler, spec: EngineSpec, path: dict[str, Any], cases: list[FilterCase]) -> PathRecord:
    name = path["name"]
    if not path["run"]:
        return PathRecord(name, path["how"], error=path["error"])
    if path["most_rows"]:  # the engine takes this path only for small batches with top-p
        cases = [case for case in cases if case.p and case.rows <= path["most_rows"]]
    cases = [case for case in cases if sampler.affords(name, case)]
    if cases:
        progress(f"{spec.name} / {name}: {count(len(cases), 'case')}")
    try:
        return Prober(sampler, name, edge_of(spec)).record(path["how"], cases)
    except EngineError as error:  # a kernel can take its process down; the other paths still run
        return PathRecord(name, "Could not run:", error=str(error))


def sampler_control(seed: int = 0, folder: Path | None = None) -> Control:
    """Run numdrift's own filters: a healthy one named `ties`, and one named after each fault."""
    run = run_sampler(PLANTED, grid.build_grid([*grid.CRAFTED, "reported"], seed), (), seed, folder)
    findings = []
    for path in run.paths:
        is_healthy = path.record.name == "ties"
        # Any of them may break ties in its own way.
        has_own_cause = confirmed_in(path.finding) - {"ties"} == {path.record.name} - {"ties"}
        has_own_verdict = is_healthy == (path.finding.verdict == "rounding")
        findings.append(marked(path.finding, has_own_cause and has_own_verdict))
    outcome = say("{} of {} planted filters got their own cause and no other.", number_caught(findings), len(findings))
    return Control(outcome, findings, [run])
