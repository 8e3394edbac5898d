"""Judges vLLM on a tiny random checkpoint of every text architecture that it shares with transformers.

python benchmarks/census.py [MODEL_TYPE ...] [--out FOLDER] [--dtype float32]

With --out, it goes on where it stopped. Model types that you name are built and judged anew.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import multiprocessing
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import shrunk_configs
import transformers
from tabulate import tabulate
from transformers.models.auto import modeling_auto

from numdrift import Lab, experiments, read_texts
from numdrift.engines import pool
from numdrift.records.files import bundled
from numdrift.records.results import HEALTHY, Finding
from numdrift.records.wording import excerpt, times

TEXTS = [text for text in read_texts(bundled("data") / "texts.jsonl") if len(text.encode()) < 70][:8]
GENERATION = {"new_tokens": 4, "samples": 32}
ARGUMENTS = {"enforce_eager": True, "enable_prefix_caching": False, "max_num_batched_tokens": 512, "max_num_seqs": 16}
WITHOUT_KERNELS = {"compilation_config": {"custom_ops": ["none"]}}
WORST_FIRST = ("defect", "inconclusive", "not-run", *HEALTHY)
NOT_BUILT, NOT_STARTED, NOT_JUDGED = "did not build", "vLLM did not start", "not judged"


@dataclass
class Row:
    model_type: str
    dtype: str
    outcome: str = NOT_BUILT
    noise_ratio: float | None = None
    where: str | None = None
    causes: list[str] = field(default_factory=list)
    without_kernels: str = ""  # after a defect, the verdict with plain torch operations
    trace: str = ""  # without a defect, the verdict of `layer_trace`
    unseen: int = 0  # stages in that trace
    arguments: dict[str, Any] = field(default_factory=dict)  # for vLLM
    reason: str = ""
    findings: list[str] = field(default_factory=list)  # those that are not healthy, in full
    seconds: int = 0


class OutOfTime(BaseException):
    """No `except Exception` on the way may take it for an engine's failure."""


@contextlib.contextmanager
def time_limit(seconds: int) -> Iterator[None]:
    def stop(*_: object) -> None:
        raise OutOfTime(f"no result in {seconds} s")

    signal.signal(signal.SIGALRM, stop)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


def shared_architectures() -> dict[str, bool]:
    """Whether each model type is an encoder. Call it in a child, since vLLM replaces some of transformers' configs."""
    from vllm.model_executor.models import registry

    known = registry.ModelRegistry.models
    generators, bodies = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_MAPPING_NAMES
    encoders = {name: bodies[name] for name in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES if name in bodies}
    classes = {name: own for name, own in [*encoders.items(), *generators.items()] if own in known}
    configs = {name: transformers.CONFIG_MAPPING[name] for name in sorted(classes)}
    # Neither aliases nor wrappers, whose text model has a model type of its own.
    names = [name for name, own in configs.items() if own.model_type == name and "text_config" not in own.sub_configs]
    registry._run_in_subprocess = lambda inspect: inspect()  # fills vLLM's cache, which saves 10 s for each class
    for name in names:
        with contextlib.suppress(Exception):
            known[classes[name]].inspect_model_cls()
    return {name: name in encoders for name in sorted([*names, *shrunk_configs.WRAPPERS])}


def worst(findings: list[Finding]) -> Finding:
    judged = [finding for finding in findings if finding.verdict != "not-run" or finding.is_unjudged] or findings
    return min(judged, key=lambda finding: WORST_FIRST.index(finding.verdict))


def captured(lab: Lab, arguments: dict[str, Any]) -> Any:
    return lab.capture("vllm", TEXTS, generation=GENERATION if lab.output == "logprobs" else None, **arguments)


def judge(row: Row, folder: Path, is_encoder: bool, search_minutes: float) -> None:
    """Fills `row` step by step, so that after an error it says how far it came."""
    shutil.rmtree(folder, ignore_errors=True)
    shrunk_configs.save(row.model_type, folder, is_encoder)
    row.outcome = NOT_JUDGED
    lab = Lab(folder, "embeddings" if is_encoder else "logprobs", folder=folder.parent)
    _ = lab.reference.facts
    row.outcome, row.arguments = NOT_STARTED, {"dtype": row.dtype, **ARGUMENTS}
    if row.model_type in shrunk_configs.WRAPPERS:
        row.arguments["language_model_only"] = True  # these checkpoints have no image processor
    try:
        capture = captured(lab, row.arguments)
    except Exception as error:
        if row.dtype == "bfloat16" or not re.search("bfloat16|bf16", str(error), re.IGNORECASE):
            raise
        row.arguments["dtype"] = "bfloat16"  # some kernels take nothing else
        capture = captured(lab, row.arguments)
    row.outcome = NOT_JUDGED
    findings = lab.diagnose(lab.compare(capture), search_minutes=search_minutes).findings
    row.outcome, row.where = worst(findings).verdict, worst(findings).where
    row.noise_ratio = findings[0].metrics.get("noise_ratio")
    row.causes = sorted({f"{cause.id} ({cause.evidence})" for finding in findings for cause in finding.causes})
    if row.outcome not in HEALTHY:
        row.findings = [str(finding) for finding in findings if finding.verdict not in HEALTHY]
    if row.outcome == "not-run":
        row.reason = worst(findings).summary
    if row.outcome in (*HEALTHY, "inconclusive"):
        trace = experiments.trace_layers(lab, lab.engine("vllm", **row.arguments), TEXTS[:3], follow=1, new_tokens=2)
        row.trace, row.unseen = trace.verdict, len(trace.finding.metrics.get("unseen", []))
        row.findings += [] if trace.verdict in HEALTHY else [str(trace.finding)]
    if row.outcome == "defect":
        row.without_kernels = lab.compare(captured(lab, row.arguments | WITHOUT_KERNELS)).verdict


def examined(model_type: str, is_encoder: bool, out: Path, options: argparse.Namespace) -> Row:
    row, started = Row(model_type, options.dtype), time.monotonic()
    try:
        with time_limit(options.seconds):
            judge(row, out / model_type, is_encoder, options.search_minutes)
    except OutOfTime as error:
        row.reason = str(error)
        pool.close()
    except Exception as error:
        row.reason = " ".join(str(error).split()) or type(error).__name__
    row.seconds = round(time.monotonic() - started)
    return row


def read_rows(path: Path, dtype: str) -> dict[str, Row]:
    """The last of each model type."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {row.model_type: row for row in (Row(**json.loads(line)) for line in lines) if row.dtype == dtype}


def cells(row: Row) -> list[str]:
    outcome = f"`{row.outcome}`" if row.outcome in WORST_FIRST else row.outcome
    if (dtype := row.arguments.get("dtype", row.dtype)) != row.dtype:
        outcome += f" in {dtype}"
    if row.without_kernels in HEALTHY:
        outcome += f"; `{row.without_kernels}` without vLLM's own kernels"
    ratio = times(row.noise_ratio) if row.noise_ratio else ""
    trace = row.trace and f"`{row.trace}`" + (f", {row.unseen} unseen" if row.unseen else "")
    return [row.model_type, outcome, ratio, trace, row.where or "", ", ".join(row.causes) or excerpt(row.reason, 140)]


def table(rows: list[Row]) -> str:
    counts = ", ".join(f"{number} {outcome}" for outcome, number in Counter(row.outcome for row in rows).most_common())
    headings = ["Model type", "Verdict", "Noise ratio", "Trace", "Where", "Causes, or reason"]
    return f"{tabulate(map(cells, rows), headings, 'github')}\n\nOf {len(rows)} architectures: {counts}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="MODEL_TYPE", help="as in config.json (default: all)")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="keep the checkpoints, results and logs here")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--seconds", type=int, default=180, help="the time limit for each architecture")
    parser.add_argument("--search-minutes", type=float, default=0.25, help="for the cause of each defect")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            shared = child.submit(shared_architectures).result()
        if unknown := [name for name in options.names if name not in shared]:
            parser.error(f"no such model type: {', '.join(unknown)}. Choose from {', '.join(shared)}.")
        out = options.out or Path(scratch)
        out.mkdir(parents=True, exist_ok=True)
        results = out / "results.jsonl"
        rows = read_rows(results, options.dtype)
        for name in options.names or [name for name in shared if name not in rows]:
            rows[name] = examined(name, shared[name], out, options)
            with results.open("a") as file:
                print(json.dumps(asdict(rows[name])), file=file)
            print(*cells(rows[name]), sep=" | ", flush=True)
    print(table([rows[name] for name in options.names or shared]))


if __name__ == "__main__":
    main()
