"""How fast is a server, and are its values still right under load?"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

import pandas as pd
from pydantic import Field

from numdrift.compare.measurement import Measurement
from numdrift.engines.bench import origin_of
from numdrift.engines.connection import Connection, server_environment
from numdrift.engines.local import served
from numdrift.engines.spec import EngineSpec, parse_spec
from numdrift.inputs.json_stream import read_json_values
from numdrift.inputs.model import read_model
from numdrift.inputs.parameters import Checked, Counts, Text
from numdrift.inputs.source import existing_file
from numdrift.load import summary
from numdrift.load.driver import INTERRUPTED, Measurements, run_load
from numdrift.load.plan import GENERATING, PATHS, Endpoint, LoadPlan, endpoint_at, key_header, queries_and_texts
from numdrift.protocol.inputs import Given
from numdrift.records.errors import EngineError, InputError
from numdrift.records.files import cache_folder, user_path
from numdrift.records.progress import progress
from numdrift.records.public_names import marked_setting
from numdrift.records.results import Finding
from numdrift.records.sentences import Public, Sentence, say
from numdrift.records.urls import endpoint_path

CONCURRENCY = (1, 4, 16)
BATCH_SIZES = (1, 4)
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
# No saved result has these by itself; users pass them with --metadata, under any of these names.
DESCRIPTIONS = {
    "hardware": ("hardware", "gpu", "gpu_type", "device"),
    "precision": ("precision", "quantization", "dtype"),
}


class LoadSettings(Checked):
    """As the parameters of `endpoint_profile`."""

    revision: Text = ""
    trust_remote_code: bool = False
    endpoint: Literal["", "embeddings", "completions", "chat", "rankings"] = ""
    concurrency: Counts = []
    batch_sizes: Counts = []
    requests: int = Field(16, ge=1, le=10**6)
    input_tokens: int = Field(32, ge=1, le=10**6)
    output_tokens: int = Field(8, ge=1, le=10**6)


@dataclass(frozen=True, eq=False, repr=False)
class LoadRun(Measurement):
    """One server at one concurrency and batch size. `figures` has the statistics, as `vllm bench serve` names them."""

    engine: EngineSpec
    model: str
    server: dict[str, Any]
    measurements: Measurements
    assumptions: list[Sentence]
    capture = reference = None  # the server is compared with itself when idle

    @property
    def spec(self) -> EngineSpec:
        return self.engine

    @property
    def plan(self) -> LoadPlan:
        return self.measurements.plan

    @property
    def origin(self) -> dict[str, Any]:
        return origin_of(self.spec)

    @property
    def environment(self) -> dict[str, Any]:
        return self.server["environment"]

    @property
    def settings(self) -> dict[str, Any]:
        return {"dtype": self.spec.get("dtype", ""), "set_by_numdrift": self.server["defaults"]}

    @cached_property
    def figures(self) -> dict[str, Any]:
        return summary.summarize(self.measurements)

    def _findings(self) -> list[Finding]:
        plan = self.plan
        subject = say("{} / {}, concurrency {}", self.subject, Public(plan.endpoint), Public(plan.concurrency))
        if not plan.generates:
            subject += say(", batch {}", plan.batch_size)
        return [summary.finding_of(subject, self.measurements, self.figures)]

    @property
    def notes(self) -> list[Sentence]:
        """Those that hold for the server at any load."""
        return self.assumptions + summary.remarks(self.measurements)

    @property
    def warnings(self) -> list[Sentence]:
        return [say("{}: {}", self.finding.subject, warning) for warning in summary.client_warnings(self.figures)]

    @property
    def table(self) -> pd.DataFrame:
        columns = ["endpoint", "max_concurrency", "batch_size", "verdict", *SPEED]
        row = {**self.figures, "endpoint": self.plan.endpoint, "verdict": self.verdict}
        return pd.DataFrame([row], columns=[*columns, "max_value_error", "wrong_values", "failed"])


def load_server(
    engine: str | dict[str, Any] | EngineSpec,
    model: str,
    texts: Sequence[Given] = (),
    settings: dict[str, Any] | None = None,
    folder: Path | None = None,
) -> Iterator[LoadRun]:
    """Yields a run for each concurrency and batch size. For a `vllm` engine, a server is started on loopback.

    Without `texts` the load is synthetic. `settings` are parameters of `endpoint_profile`. Logs go into `folder`.
    """
    spec = engine if isinstance(engine, EngineSpec) else parse_spec(engine)
    asked = LoadSettings.checked(settings or {})
    with contextlib.ExitStack() as stack:
        if spec.engine.is_server:
            server = {"environment": {}, "defaults": {}, "served_model": model, **spec.options}
        else:
            progress(f"{spec.name}: starting its server for {model} on loopback")
            described = read_model(model, asked.revision, asked.trust_remote_code)
            server = stack.enter_context(served(spec, described, (folder or cache_folder()) / "logs"))
        endpoint, assumptions = _endpoint(model, server["url"], asked)
        for plan in _plans(spec, model, server, endpoint, texts, asked):
            found = run_load(plan)
            if spec.engine.is_server and not found.ending:  # a server that hangs would hang on this question too
                server = {**server, "environment": server_environment(Connection(spec, model))}
            run = LoadRun(spec, model, server, found, assumptions)
            if run.verdict == "not-run" and found.ending != INTERRUPTED:
                raise EngineError(run.finding.summary)
            yield run
            if found.ending == INTERRUPTED:
                raise KeyboardInterrupt
            if found.ending:
                raise EngineError(say("{}.", found.ending))


def _endpoint(model: str, url: str, asked: LoadSettings) -> tuple[Endpoint, list[Sentence]]:
    """The endpoint, and a note if it is a guess."""
    if endpoint := asked.endpoint or endpoint_at(url):
        return endpoint, []
    name = marked_setting("model", model)
    try:
        found = read_model(model, asked.revision)
    except InputError:
        guess = say("{} is not on Hugging Face, so it is taken for an embedder. If it is not, set `endpoint`.", name)
        return "embeddings", [guess]
    if not found.is_scorer:
        return "completions" if found.is_generator else "embeddings", []
    if len(found.labels) > 1:
        raise InputError(
            say("{} is a classifier, and no load is made for those. `triage` judges a server's scores.", name)
        )
    return "rankings", []


def _plans(
    spec: EngineSpec,
    model: str,
    server: dict[str, Any],
    endpoint: Endpoint,
    texts: Sequence[Given],
    asked: LoadSettings,
) -> Iterator[LoadPlan]:
    url, generates = urlsplit(server["url"]), endpoint in GENERATING
    queries, documents = queries_and_texts(texts, endpoint)
    plan = LoadPlan(
        f"{url.scheme}://{url.netloc}{endpoint_path(url, PATHS[endpoint])}",
        endpoint,
        server["served_model"],
        tokenizer=model,
        stream=generates,
        headers=key_header(spec.get("api_key_env")),
        extra={"ignore_eos": True} if generates else {},
        texts=documents,
        queries=queries,
        input_tokens=asked.input_tokens,
        output_tokens=asked.output_tokens,
        timeout=spec.get("timeout", LoadPlan.timeout),
        dtype=spec.engine.coarsest_dtype(spec),
        tolerance=spec.get("tolerance"),
    )
    sizes = [1] if generates else sorted(set(asked.batch_sizes or BATCH_SIZES))
    concurrencies = sorted(set(asked.concurrency or CONCURRENCY))
    for turn, (size, at_once) in enumerate(itertools.product(sizes, concurrencies)):
        seed = asked.seed + turn  # a new one each time, or the server's prefix cache would know the prompts
        requests = max(asked.requests, 2 * at_once)
        yield replace(plan, requests=requests, batch_size=size, concurrency=at_once, warmups=at_once, seed=seed)


def read_benchmarks(paths: list[str]) -> list[dict[str, Any]]:
    """Results saved by `numdrift profile` or by `vllm bench serve`.

    A path is a file or a folder of them. `--append-result` puts several results in one file.
    """
    results = []
    for given in paths:
        folder = user_path(given)
        files = sorted(folder.rglob("*.json")) if folder.is_dir() else [existing_file(given, "saved results")]
        found = [_described(file, entry) for file in files for entry in _entries(file) if _is_result(entry)]
        if not found:
            raise InputError(
                f"{given} holds no result with `completed` and `request_throughput`. Give what `--save-result` wrote."
            )
        results += found
    return results


def _entries(file: Path) -> list[Any]:
    return [entry for value in read_json_values(file) for entry in (value if isinstance(value, list) else [value])]


def _is_result(entry: Any) -> bool:
    return isinstance(entry, dict) and all(
        isinstance(entry.get(key), (int, float)) for key in ("completed", "request_throughput")
    )


def _described(file: Path, entry: dict[str, Any]) -> dict[str, Any]:
    lowered = {key.lower(): value for key, value in entry.items() if not isinstance(value, (list, dict))}
    names = " ".join([str(entry.get("label")), file.stem, file.parent.name, str(entry.get("model_id"))])
    patterns = {"hardware": r"G?[ABHL]\d{2,3}S?|MI\d{3}X?|[TL]4", "precision": r"(?:b?float|fp|bf|int)(?:4|8|16|32)"}
    for column, keys in DESCRIPTIONS.items():
        guess = re.search(rf"(?<![a-z0-9])({patterns[column]})(?![a-z0-9])", names, re.IGNORECASE)
        stated = next((str(lowered[key]) for key in keys if lowered.get(key)), "")
        lowered[column] = stated or (f"{guess[1]} (from the name)" if guess else "not stated")
    return {**lowered, "file": file.name}
