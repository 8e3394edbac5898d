"""Time, processor time and memory of a command."""

from __future__ import annotations

import contextlib
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from numdrift.engines.process import DEFAULT_ENVIRONMENT

# The CPU build's `vllm` command does not start, so its benchmark is called as a library.
VLLM_BENCH = """
from vllm.benchmarks import serve
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = FlexibleArgumentParser()
serve.add_cli_args(parser)
serve.main(parser.parse_args())
"""


class Usage(NamedTuple):
    seconds: float
    cpu: float  # of the whole process tree
    megabytes: float  # the peak of the whole process tree, looked at ten times a second
    unmapped: float  # the same without mapped files
    by_process: dict[str, float]  # each one's own peak in MB, by the module that it runs
    status: int
    output: str


def measured(
    *arguments: object, check: bool = True, data_limit: int = 0, cwd: Path | None = None, **env: object
) -> Usage:
    """Run this interpreter. `data_limit` caps each process's private memory, in bytes."""

    def limit() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (data_limit, data_limit))

    variables = {**DEFAULT_ENVIRONMENT, **os.environ, **{name: str(value) for name, value in env.items()}}
    before, start, peak = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic(), 0
    peaks: dict[str, float] = {}
    unmapped, cpu = 0.0, {}
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, *map(str, arguments)]
        process = psutil.Popen(
            command,
            cwd=cwd,
            env=variables,
            stdout=log,
            stderr=subprocess.STDOUT,
            preexec_fn=limit if data_limit else None,
        )
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                tree = [process, *process.children(recursive=True)]
                now = [("".join(part.cmdline()[2:3]), part.memory_info().rss / 1e6) for part in tree]
                peak = max(peak, sum(size for _, size in now))
                unmapped = max(
                    unmapped, sum((own.rss - own.shared) / 1e6 for own in map(psutil.Process.memory_info, tree))
                )
                cpu |= {part.pid: sum(part.cpu_times()[:2]) for part in tree}
                peaks |= {name: size for name, size in now if size > peaks.get(name, 0)}
            time.sleep(0.1)
        seconds, after = time.monotonic() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
        log.seek(0)
        output = log.read()
    if check and process.returncode:
        raise RuntimeError(output[-3000:])
    return Usage(
        seconds,
        max(sum(after[:2]) - sum(before[:2]), sum(cpu.values())),
        peak,
        unmapped,
        peaks,
        process.returncode,
        output,
    )
