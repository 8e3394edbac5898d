"""What naming a cause costs, and how judging rollouts grows with their number. Each is a ratio within this run.

python benchmarks/generator_speed.py [cause] [rollouts]
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import tiny_checkpoints
from huggingface_hub import hf_hub_download

import numdrift as nd

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Puts a wrong rotary base into vLLM itself, so that no config tells of it.
HIDDEN_FAULT = """
import os, sys
if "vllm.engine" in " ".join(sys.orig_argv):
    from vllm.model_executor.layers.rotary_embedding import base
    own = base.RotaryEmbeddingBase._compute_inv_freq
    base.RotaryEmbeddingBase._compute_inv_freq = lambda self, _: own(self, 31000.0)
"""


def timed(folder: Path, *arguments: str) -> tuple[float, float]:
    """Seconds and peak MB, in all processes, of one `numdrift run` with an empty cache."""
    command = [sys.executable, "-m", "numdrift", "run", *arguments, "--out", str(folder / "out")]
    start, peak = time.perf_counter(), 0
    env = os.environ | {"NUMDRIFT_CACHE": str(folder / "cache")}
    with psutil.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
        while run.poll() is None:
            time.sleep(0.2)
            try:
                peak = max(peak, sum(each.memory_info().rss for each in [run, *run.children(recursive=True)]))
            except psutil.Error:  # one has just ended
                continue
    return time.perf_counter() - start, peak / 1e6


def cause(scratch: Path) -> None:
    hf_hub_download(MODEL, "model.safetensors")
    (scratch / "sitecustomize.py").write_text(HIDDEN_FAULT)
    seconds = {}
    for name, fault in {"plain": "", "faulty": f",env.PYTHONPATH={scratch}"}.items():
        seconds[name], _ = timed(scratch / name, "logprob_parity", "--engine", f"vllm:dtype=float32{fault}")
        finding = nd.load_result(scratch / name / "out" / "logprob_parity.json").findings[0]
        print(f"{name}: {seconds[name]:.0f} s, {finding.verdict}", *(found.detail for found in finding.causes))
    print(f"Naming the cause takes {seconds['faulty'] / seconds['plain']:.2f} times the plain run.")


def rollouts(scratch: Path) -> None:
    """Only the time to judge counts, so the values are placeholders and a tolerance accepts them."""
    model, draw, found = tiny_checkpoints.save("Llama", scratch)[0], random.Random(0), []
    for number in (300, 3000):
        with (scratch / f"{number}.jsonl").open("w") as file:
            for _ in range(number):
                ids = [draw.randrange(512) for _ in range(draw.randrange(60, 140))]
                values = [-10 * draw.random() for _ in ids[20:]]
                record = {"prompt_ids": ids[:20], "completion_ids": ids[20:], "logprobs": values}
                print(json.dumps(record | {"trainer_logprobs": values}), file=file)
        engine = f"file:path={file.name},dtype=bfloat16,tolerance=100"
        found.append(timed(scratch / str(number), "rollouts", "--model", model, "--engine", engine))
        verdict = nd.load_result(scratch / str(number) / "out" / "rollouts.json").findings[0].verdict
        print(f"{number} rollouts: {found[-1][0]:.0f} s, {found[-1][1]:,.0f} MB, {verdict}")
    print(
        f"10 times the rollouts take {found[1][0] / found[0][0]:.1f} times as long, and"
        f" {found[1][1] / found[0][1]:.2f} times the memory."
    )


if __name__ == "__main__":
    for measure in (cause, rollouts):
        if measure.__name__ in (sys.argv[1:] or [measure.__name__]):
            with tempfile.TemporaryDirectory() as folder:
                measure(Path(folder))
