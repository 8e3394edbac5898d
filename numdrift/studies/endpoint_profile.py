"""08_endpoint_profile: how fast is the server, and are its values still right under load?"""

from __future__ import annotations

import contextlib
import itertools
from dataclasses import dataclass, replace
from typing import Any, Literal
from urllib.parse import urlsplit

import pandas as pd
from pydantic import Field

from numdrift.engines.lab import origin_of
from numdrift.engines.vllm_server import served
from numdrift.inputs.benchmarks import read_benchmarks
from numdrift.inputs.model import read_model
from numdrift.inputs.parameters import EMBEDDER, GENERATOR, Counts, Parameters, Text, Texts
from numdrift.load import summary
from numdrift.load.driver import INTERRUPTED, run_load
from numdrift.load.plan import PATHS, Endpoint, Plan
from numdrift.records.errors import EngineError, InputError
from numdrift.records.spec import EngineSpec
from numdrift.records.urls import api_key, endpoint_path
from numdrift.records.wording import listing, progress
from numdrift.report import repro
from numdrift.studies.study import ENGINE_FAILURES, Study, Verdicts

CONCURRENCY, BATCH_SIZES = (1, 4, 16), (1, 4)
SPEED = (
    "request_throughput",
    "output_throughput",
    "total_token_throughput",
    "median_e2el_ms",
    "p99_e2el_ms",
    "mean_ttft_ms",
    "mean_tpot_ms",
    "mean_itl_ms",
)
WORKLOAD = ("backend", "input_tokens", "output_tokens", "batch_size", "request_rate", "max_concurrency")
SAME_LENGTH = 1.05


class EndpointParameters(Parameters):
    url: Text = ""
    endpoint: Literal["", "embeddings", "completions", "chat"] = ""
    concurrency: Counts = []
    batch_sizes: Counts = []
    requests: int = Field(16, ge=1, le=10**6)
    input_tokens: int = Field(32, ge=1, le=10**6)
    output_tokens: int = Field(8, ge=1, le=10**6)
    results: Texts = []


@dataclass
class Sweep:
    """One server and endpoint."""

    spec: EngineSpec
    model: str
    endpoint: Endpoint
    environment: dict[str, Any]
    origin: dict[str, Any]
    points: list[dict[str, Any]]


class EndpointProfile(Study[EndpointParameters]):
    name = "endpoint_profile"
    kinds = ("vllm", "openai")
    default_dtypes = ("float32",)

    def __init__(self, parameters: EndpointParameters) -> None:
        self.saved = read_benchmarks(parameters.results)
        self.texts = tuple(parameters.read_texts()) if parameters.texts else ()
        if parameters.url:
            parameters = parameters.model_copy(
                update={"engines": [*parameters.engines, {"kind": "openai", "url": parameters.url}]}
            )
        super().__init__(parameters)
        self.specs = [] if self.saved and not parameters.engines else self.specs
        is_tour = not parameters.engines and parameters.model == EMBEDDER and not parameters.endpoint
        self.models = [parameters.model, *[GENERATOR] * is_tour]
        self.sweeps: list[Sweep] = []

    def sweep(self) -> pd.DataFrame:
        """Load each server at every concurrency and batch size. Returns a row for each run."""
        self.start_over()
        self.sweeps = []
        for model, spec in itertools.product(self.models, self.specs):
            try:
                with contextlib.ExitStack() as stack:
                    self._sweep(spec, model, self._server(stack, spec, model))
            except ENGINE_FAILURES as error:
                self.record_failure(replace(spec, subject=spec.subject + f" / {model}" * (len(self.models) > 1)), error)
        columns = [
            "endpoint",
            "max_concurrency",
            "batch_size",
            "verdict",
            *SPEED,
            "max_value_error",
            "wrong_values",
            "failed",
        ]
        points = [
            {"subject": s.spec.subject, "endpoint": s.endpoint, **point} for s in self.sweeps for point in s.points
        ]
        return pd.DataFrame(points, columns=["subject", *columns])

    def _server(self, stack: contextlib.ExitStack, spec: EngineSpec, model: str) -> dict[str, Any]:
        if spec.kind == "openai":
            return {"environment": {}, "defaults": {}, "served_model": model, **spec.options}
        progress(f"{spec.subject}: starting vLLM's server for {model} on loopback")
        described = read_model(model, self.parameters.revision, self.parameters.trust_remote_code)
        return stack.enter_context(served(spec, described, self.out / "logs"))

    def _endpoint(self, model: str, url: str) -> Endpoint:
        if self.parameters.endpoint:
            return self.parameters.endpoint
        for endpoint, path in reversed(PATHS.items()):
            if url.rstrip("/").endswith(path):
                return endpoint
        try:
            return "completions" if read_model(model, self.parameters.revision).is_generator else "embeddings"
        except InputError:
            self.note(f"{model} is not on Hugging Face, so it is taken for an embedder. `endpoint` says otherwise.")
            return "embeddings"

    def _sweep(self, spec: EngineSpec, model: str, server: dict[str, Any]) -> None:
        parameters, url = self.parameters, urlsplit(server["url"])
        endpoint = self._endpoint(model, server["url"])
        generates, variable = endpoint != "embeddings", spec.get("api_key_env")
        plan = Plan(
            f"{url.scheme}://{url.netloc}{endpoint_path(url, PATHS[endpoint])}",
            endpoint,
            server["served_model"],
            tokenizer=model,
            stream=generates,
            headers={"Authorization": f"Bearer {api_key(variable)}"} if variable else {},
            extra={"ignore_eos": True} if generates else {},
            texts=self.texts,
            input_tokens=parameters.input_tokens,
            output_tokens=parameters.output_tokens,
            timeout=spec.get("timeout", Plan.timeout),
            dtype=spec.get("dtype", ""),
            tolerance=spec.get("tolerance"),
        )
        sweep = Sweep(spec, model, endpoint, server["environment"], origin_of(spec), [])
        self.sweeps.append(sweep)
        self.record_setup(spec, sweep.environment, {"dtype": plan.dtype, "set_by_numdrift": server["defaults"]})
        sizes = [1] if generates else sorted(set(parameters.batch_sizes or BATCH_SIZES))
        for turn, (size, concurrency) in enumerate(
            itertools.product(sizes, sorted(set(parameters.concurrency or CONCURRENCY)))
        ):
            # A new seed each time, or the server's prefix cache would know the prompts.
            shape = {
                "batch_size": size,
                "concurrency": concurrency,
                "warmups": concurrency,
                "seed": parameters.seed + turn,
            }
            found = run_load(replace(plan, requests=max(parameters.requests, 2 * concurrency), **shape))  # type: ignore[arg-type]
            figures = summary.summarize(found)
            subject = f"{spec.subject} / {endpoint}, concurrency {concurrency}" + f", batch {size}" * (not generates)
            finding = summary.finding_of(subject, found, figures)
            if finding.verdict == "not-run" and found.ending != INTERRUPTED:
                raise EngineError(finding.summary)
            sweep.points.append({**figures, "verdict": finding.verdict})
            for remark in summary.remarks(found, figures):
                self.note(f"{subject}: {remark}" if "was the limit" in remark else remark)
            if finding.verdict == "defect":
                repro.for_endpoint(self.out, self.name, finding, spec, found)
            self.record(finding)
            if found.ending == INTERRUPTED:
                raise KeyboardInterrupt
            if found.ending:
                raise EngineError(f"{found.ending}.")

    def saved_results(self) -> pd.DataFrame | Verdicts:
        """Saved results by hardware, model and precision. Workloads that differ are noted in the verdict."""
        if not self.saved:
            return Verdicts([], ["No saved results were named in `results`."])
        table = pd.DataFrame(self.saved).rename(columns={"model_id": "model"})
        table = table.reindex(
            columns=[
                *dict.fromkeys(
                    [
                        *table.columns,
                        "model",
                        "total_input_tokens",
                        "total_output_tokens",
                        "wrong_values",
                        *WORKLOAD,
                        *SPEED,
                    ]
                )
            ]
        )
        for side in ("input", "output"):
            total = pd.to_numeric(table[f"total_{side}_tokens"], errors="coerce")
            table[f"{side}_tokens"] = (total / table["completed"].clip(lower=1)).round()
        table = table.astype(dict.fromkeys(("model", "max_concurrency", "wrong_values"), object)).fillna(
            {"batch_size": 1, "max_concurrency": "unlimited", "model": "not stated", "wrong_values": "not checked"}
        )
        table["backend"] = table["backend"].replace("vllm", "openai")  # two names of one endpoint
        differing = []
        for name in WORKLOAD:
            levels = table[name].dropna().unique().tolist()
            if len(levels) > 1 and not (name.endswith("tokens") and max(levels) <= SAME_LENGTH * min(levels)):
                shown = [f"{level:g}" if isinstance(level, float) else level for level in levels]
                differing.append(f"{name.replace('_', ' ')} ({listing(shown)})")
        if differing:
            self.note(
                f"Warning: the saved results' workloads differ in {listing(differing, 9)}, so their figures cannot be"
                " compared."
            )
            self.save()
        return table.set_index(["hardware", "model", "precision"]).sort_index()[
            [*SPEED, "wrong_values", *WORKLOAD, "file"]
        ]
