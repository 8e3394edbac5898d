"""06_sampler_paths: do the top-k/top-p paths keep the right tokens, in every memory layout?"""

from __future__ import annotations

import numpy as np
import pandas as pd

from numdrift.engines.lab import origin_of
from numdrift.engines.reference import Reference
from numdrift.engines.sampler import Sampler
from numdrift.engines.saved import read_recorded
from numdrift.inputs.decoding import existing_file
from numdrift.inputs.model import read_model
from numdrift.inputs.parameters import Counts, GeneratorParameters, Numbers, Words, check_choices
from numdrift.protocol.sampling import Case
from numdrift.records import sampler_captures
from numdrift.records.errors import EngineError, InputError
from numdrift.records.sampler_captures import PathRecord, SamplerCapture, Trial, load_sampler_capture
from numdrift.records.spec import EngineSpec
from numdrift.records.wording import count, listing, progress
from numdrift.report import repro
from numdrift.samplers import grid as sampler_grid
from numdrift.samplers import judging as filters
from numdrift.samplers.findings import PathResult, concluded, edge_of, production_note
from numdrift.samplers.probing import Prober
from numdrift.studies.study import ENGINE_FAILURES, Study, Verdicts

REAL_ROWS = 8
PLANTED = EngineSpec("planted", subject="planted control")


class SamplerParameters(GeneratorParameters):
    logits: Words = []
    temperatures: Numbers = []
    vocabularies: Counts = []
    paths: Words = []
    full: bool = False

    def check(self) -> None:
        check_choices("logits", self.logits, sampler_grid.LOGITS)
        if not all(1e-3 <= temperature <= 100 for temperature in self.temperatures):
            raise InputError("`temperatures` must lie between 0.001 and 100. At 0 no filter runs.")
        if not all(256 <= size <= 2**20 for size in self.vocabularies):
            raise InputError("`vocabularies` must lie between 256 and 1,048,576, so that every k filters something.")


class SamplerPaths(Study[SamplerParameters]):
    name = "sampler_paths"
    kinds = ("vllm", "hf", "vllm-kernel", "function")
    capture_kind = sampler_captures.KIND
    default_kinds = ("vllm", "hf")
    default_dtypes = ()

    def __init__(self, parameters: SamplerParameters) -> None:
        super().__init__(parameters.model_copy(update={"dtypes": []}))  # filters always get float32
        for spec in self.specs:
            if spec.kind == "function" and len(self.specs) == 1:
                existing_file(spec.get("path"), "the filter function")
        kinds = parameters.logits or sampler_grid.LOGITS
        real = self._real_logits() if "real" in kinds and any(spec.is_live for spec in self.specs) else None
        kinds = [kind for kind in kinds if kind != "real" or real is not None]
        self.grid = sampler_grid.build_grid(
            kinds, parameters.seed, parameters.temperatures, parameters.vocabularies, real, parameters.full
        )
        self.paths: list[PathResult] = []
        self.planted: list[PathResult] = []

    def _real_logits(self) -> np.ndarray | None:
        parameters = self.parameters
        model = read_model(parameters.model, parameters.revision, parameters.trust_remote_code)
        if not model.is_generator:
            self.note(f"{parameters.model} is not a language model, so only crafted logits were used.")
            return None
        model = model.through_head()
        reference = Reference(model, model.recipe, self.out / "logs")
        progress("reference: computing real logits")
        self.record_reference(reference)
        self.texts = parameters.read_texts()[:REAL_ROWS]
        logits = reference.vectors(self.texts, "float32").astype(np.float32)
        # Every other row is cut to bfloat16, as most engines' logits are: that is where real ties come from.
        logits[::2] = (logits[::2].view(np.int32) & -0x10000).view(np.float32)
        return logits

    def cases(self) -> pd.DataFrame:
        columns = ("kind", "temperature", "rows", "vocabulary", "layout")
        rows = [[sampler_grid.filters_of(case), *(getattr(case, name) for name in columns)] for case in self.grid]
        return pd.DataFrame(rows, columns=["filter", *columns])

    def run(self) -> pd.DataFrame:
        """Run every path on the grid. Returns a row for each path and row of logits."""
        self.start_over()
        self.paths = []
        for spec in self.specs:
            try:
                capture = self._capture(spec, self.grid) if spec.is_live else read_recorded(spec, load_sampler_capture)
            except ENGINE_FAILURES as error:
                self.record_failure(spec, error)
                continue
            sampler_captures.save_sampler_capture(self.capture_path(spec), capture)
            self.record_setup(spec, capture.environment, {"production": capture.production}, self.capture_path(spec))
            for record in capture.paths:
                self.paths.append(concluded(spec, capture, record))
                # Wrong frequencies alone show in no single case, so they get no script.
                if self.paths[-1].finding.verdict == "defect" and record.of("smallest"):
                    repro.for_sampler(self.out, self.name, self.paths[-1])
                self.record(self.paths[-1].finding)
            if self.parameters.engines and all(
                path.finding.verdict == "not-run" for path in self.paths[-len(capture.paths) :]
            ):
                self.result.failed_engines.append(spec.subject)
            for place in capture.production:
                self.note(production_note(spec, capture, place))
        self.save()
        return self.per_row()

    def _capture(self, spec: EngineSpec, grid: list[Case]) -> SamplerCapture:
        sampler = Sampler(spec, self.out / "logs", self.parameters.seed)
        described = sampler.describe()
        wanted = [] if spec is PLANTED else self.parameters.paths
        paths = [path for path in described["paths"] if path["name"] in wanted or not wanted]
        if not paths:
            raise EngineError(
                f"it has none of these `paths`. It has {listing([p['name'] for p in described['paths']], 9)}."
            )
        thresholds = {rows for choices in described["production"].values() for rows, _ in choices}
        if any(case.kind != "reported" for case in grid):
            grid = grid + [
                case for rows in sorted(thresholds) for case in sampler_grid.around(rows, self.parameters.seed)
            ]
        capture = SamplerCapture([], described["production"], described["environment"], origin_of(spec))
        for path in paths:
            most = path["most_rows"]
            own = [case for case in grid if not most or (case.p and case.rows <= most)] if path["run"] else []
            own = [case for case in own if sampler.affords(path["name"], case)]
            if own:
                progress(f"{spec.subject} / {path['name']}: {count(len(own), 'case')}")
            try:
                record = Prober(sampler, path["name"], edge_of(spec)).record(path["how"], own)
            except EngineError as error:  # a kernel can take its process down; the other paths still run
                record = PathRecord(path["name"], f"Could not run: {error}")
            capture.paths.append(record)
        if any(path["name"] == "pytorch" for path in described["paths"]):
            for record in capture.paths:
                if failing := concluded(spec, capture, record).worst_layout_case():
                    case = failing.trial.case
                    record.trials.append(Trial("pytorch", case, sampler.run("pytorch", case)))
        return capture

    def run_controls(self) -> Verdicts:
        """With no engine named, run numdrift's own filters: a healthy one, and one with each fault."""
        self.result.controls, self.planted = [], []
        if self.parameters.engines:
            return Verdicts([], ["The planted controls run only when no engine is named."])
        kinds = [*sampler_grid.CRAFTED, "reported"]
        capture = self._capture(PLANTED, sampler_grid.build_grid(kinds, self.parameters.seed))
        self.planted = [concluded(PLANTED, capture, record) for record in capture.paths]
        for path in self.planted:
            confirmed = {cause.id for cause in path.finding.causes if cause.evidence == "confirmed"}
            healthy = path.record.name == "ties"
            path.finding.metrics["caught"] = confirmed | {"ties"} == {path.record.name, "ties"} and healthy == (
                path.finding.verdict == "rounding"
            )
            self.result.controls.append(path.finding)
        self.save()
        caught = sum(finding.metrics["caught"] for finding in self.result.controls)
        return Verdicts(
            self.result.controls, [f"{caught} of {len(self.planted)} planted filters got their own cause and no other."]
        )

    def per_row(self) -> pd.DataFrame:
        rows = [
            {"path": path.finding.subject, "case": sampler_grid.label_of(item.trial.case), "row": row, **vars(verdict)}
            for path in self.paths
            for item in path.judged
            for row, verdict in enumerate(item.rows)
        ]
        return pd.DataFrame(rows)

    def layout_fault(self) -> PathResult | None:
        """The path to draw: a real one with a layout fault, or else the planted one."""
        return next((path for path in [*self.paths, *self.planted] if path.worst_layout_case()), None)

    def chain(self) -> pd.DataFrame | Verdicts:
        """From a layout fault to the server's error, beside its cures."""
        path = self.layout_fault()
        failing = path and path.worst_layout_case()
        if not path or not failing:
            return Verdicts([], ["No path has a layout fault."])
        trial = failing.trial
        outcomes = {"as given": trial.outcome, "on a contiguous copy": trial.copied}
        outcomes["the PyTorch path, same view"] = next((cure.outcome for cure in path.record.of("pytorch")), None)
        table = {}
        for name, outcome in outcomes.items():
            rows = filters.judge_rows(trial.case, outcome) if outcome else []
            if outcome and rows:
                table[name] = {
                    "wrong rows": sum(row.state == "wrong" for row in rows),
                    "emptied rows": sum(row.kept == 0 for row in rows),
                    "rows with NaN logprobs": len(outcome.nan_rows),
                    "encoding them as a server does": outcome.json_error or "valid JSON",
                }
        return pd.DataFrame(table).rename_axis(columns=f"{path.finding.subject}: {sampler_grid.label_of(trial.case)}")

    def smallest_cases(self) -> pd.DataFrame | Verdicts:
        rows = [
            {"path": p.finding.subject, **case}
            for p in self.paths
            for case in p.finding.metrics.get("smallest_cases", [])
        ]
        return pd.DataFrame(rows) if rows else Verdicts([], ["No path failed, so there is nothing to shrink."])
