"""`numdrift profile` beside `vllm bench serve`: python benchmarks/load_client.py [cost] [memory] [agreement]"""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from measuring import VLLM_BENCH, measured

from numdrift.engines.local import served
from numdrift.engines.spec import parse_spec
from numdrift.inputs.model import read_model
from numdrift.inputs.parameters import GENERATOR

CLIENTS = {"numdrift": ["-m", "numdrift", "profile", "--check"], "vllm bench serve": ["-c", VLLM_BENCH]}
RANDOM = ["--model", GENERATOR, "--dataset-name", "random", "--random-input-len", "200"]
WORKLOADS = {
    "embeddings": [*RANDOM, "--backend", "openai-embeddings", "--endpoint", "/v1/embeddings"],
    "200-chunk streams": [*RANDOM, "--backend", "vllm", "--random-output-len", "200"],
}
FEW, MANY = 200, 10_200


@contextlib.contextmanager
def instant() -> Iterator[list[str]]:
    command = [sys.executable, Path(__file__).with_name("instant_server.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield ["--base-url", server.stdout.readline().strip()]


def cost() -> None:
    """Processor time for each further request, so that neither client's start counts. Target: 0.4."""
    with instant() as url:
        for name, flags in WORKLOADS.items():
            each = []
            for client in CLIENTS.values():
                few, many = (
                    measured(*client, *url, *flags, "--max-concurrency", 16, "--num-prompts", n) for n in (FEW, MANY)
                )
                each.append(1000 * (many.cpu - few.cpu) / (MANY - FEW))
            print(f"{name}: {each[0]:.2f} ms against {each[1]:.2f} ms, ratio {each[0] / each[1]:.2f}", flush=True)


def memory() -> None:
    """Targets: 150 MB at 10,000 requests, 300 MB at 100,000."""
    runs = {
        "10,000, 16 at once": (10_000, 16),
        "100,000, 16 at once": (100_000, 16),
        "10,000, all at once": (10_000, 0),
    }
    with instant() as url:
        for name, flags in WORKLOADS.items():
            for title, (requests, most) in runs.items():
                usage = measured(
                    *CLIENTS["numdrift"],
                    *url,
                    *flags,
                    "--num-prompts",
                    requests,
                    *["--max-concurrency", most] * bool(most),
                )
                print(f"{name}, {title}: {usage.megabytes:.0f} MB", flush=True)


def agreement() -> None:
    """Both clients in turn against one real vLLM server."""
    with (
        tempfile.TemporaryDirectory() as folder,
        served(parse_spec("vllm:dtype=float32"), read_model(GENERATOR), Path(folder)) as server,
    ):
        flags = [*RANDOM, "--random-input-len", 32, "--random-output-len", 16, "--num-prompts", 32, "--num-warmups", 4]
        flags += ["--max-concurrency", 4, "--base-url", server["url"].removesuffix("/v1"), "--save-result"]
        for seed in range(3):
            for name, client in CLIENTS.items():
                measured(*client, *flags, "--seed", seed, "--result-dir", folder, "--result-filename", "r.json")
                result = json.loads(Path(folder, "r.json").read_text())
                keys = (
                    "total_input_tokens",
                    "total_output_tokens",
                    "output_throughput",
                    "mean_ttft_ms",
                    "mean_tpot_ms",
                )
                print(name, {key: round(result[key], 1) for key in keys}, flush=True)


if __name__ == "__main__":
    for benchmark in sys.argv[1:] or ["cost", "memory", "agreement"]:
        {"cost": cost, "memory": memory, "agreement": agreement}[benchmark]()
