"""A sweep's jobs on a Ray cluster. Input files travel with a job, and its report comes back as bytes."""

from __future__ import annotations

import copy
import io
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from numdrift.batch.sweep_file import Job
from numdrift.engines.sharing import joined
from numdrift.records.errors import InputError
from numdrift.records.files import write_atomically
from numdrift.report.folder import unpack

RunJob = Callable[[list[str], dict[str, Any], Path], int]


def _on_a_node(run_job: RunJob, job: Job, inputs: list[tuple[dict[str, Any], str, bytes]]) -> tuple[int, bytes]:
    """Each input's dict is a part of the job's parameters."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for number, (owner, key, content) in enumerate(inputs):
            owner[key] = str(scratch / "inputs" / str(number) / Path(owner[key]).name)
            write_atomically(Path(owner[key]), content)
        status = run_job(job.notebooks, job.parameters, scratch / "report")
        return status, Path(shutil.make_archive(str(scratch / "packed"), "zip", scratch / "report")).read_bytes()


def on_ray(jobs: list[Job], out: Path, address: str, run_job: RunJob) -> Iterator[tuple[Job, int]]:
    with joined(address) as ray:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        most_gpus, cpus = max(node.get("GPU", 0) for node in nodes), max(node.get("CPU", 0) for node in nodes)
        # One argument, so that the parameters and the places in them stay the same objects on the way.
        task: Any = ray.remote(max_calls=1, max_retries=0)(lambda packed: _on_a_node(*packed))
        running = {}
        for job in jobs:
            sent, gpus = copy.deepcopy(job), job.gpus if most_gpus else 0
            if gpus > most_gpus:
                yield job, _failed(out, job, f"It needs {gpus} GPUs, and no node has more than {most_gpus:g}.", 2)
                continue
            inputs = [(owner, key, Path(owner[key]).read_bytes()) for owner, key in sent.files()]
            # A CPU job takes a whole node: engines use every core, and a neighbour would change the timings.
            options = task.options(
                num_gpus=gpus, num_cpus=1 if gpus else min(node.get("CPU") or cpus for node in nodes)
            )
            running[options.remote((run_job, sent, inputs))] = job
        while running:
            for done in ray.wait(list(running), timeout=1)[0]:
                job = running.pop(done)
                try:
                    status, report = ray.get(done)
                    unpack(io.BytesIO(report), out / job.name)
                except (ray.exceptions.RayError, InputError) as error:
                    status = _failed(out, job, f"Ray lost the job: {str(error).strip().splitlines()[-1]}", 3)
                yield job, status


def _failed(out: Path, job: Job, problem: str, status: int) -> int:
    write_atomically(out / job.name / "run.log", f"numdrift: {problem}\n")
    return status
