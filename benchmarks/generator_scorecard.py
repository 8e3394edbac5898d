"""How often is a generator's fault named from saved logprobs alone?

python benchmarks/generator_scorecard.py --seed N
"""

import argparse
import contextlib
import io
import itertools
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import generator_faults as faults
import pandas as pd
import tiny_checkpoints
import torch
import transformers

import numdrift as nd

ARCHITECTURES = ("Llama", "Qwen2", "Qwen3-MoE", "Gemma 2", "GPT-2", "DeepSeek-V3 (MLA)")
ROLLOUTS, PROMPT, COMPLETION = 8, 8, 40
# For each architecture: what may be planted, and how many of those are.
KINDS = {
    "config field": ([faults.config_field] * 3, 3),
    "other fault": (faults.OTHER_FAULTS, 5),
    "outside the catalogue": (faults.OUTSIDE, 1),
    "healthy": ([faults.healthy] * 2, 2),
}
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 64}


def checkpoint(name: str, folder: Path, seed: int) -> Path:
    path = Path(tiny_checkpoints.save(name, folder, seed)[0])
    if name == "Llama":
        config = json.loads((path / "config.json").read_text())
        config["rope_parameters"] = {**YARN, "attention_factor": 1.0, "beta_fast": 8.0}
        (path / "config.json").write_text(json.dumps(config))
    return path


def scored(lab: nd.Lab, sequences: list[list[int]], planted: faults.Planted, dtype: str, path: Path) -> dict[str, Any]:
    with path.open("w") as file:
        for ids, values in zip(sequences, faults.logprobs(planted.model, sequences)):
            record = {"prompt_ids": ids[:PROMPT], "completion_ids": ids[PROMPT:], "logprobs": values[PROMPT - 1 :]}
            print(json.dumps(record), file=file)
    with contextlib.redirect_stdout(io.StringIO()):
        finding = lab.diagnose(lab.compare(lab.capture(f"file:path={path},dtype={dtype}"))).finding
    # Changes with one effect are one cause, so it is right under any id if it names the planted part.
    right = [c for c in finding.causes if (planted.named in c.detail if planted.named else c.id in planted.causes)]
    right = right if planted.causes else []
    wrong = [cause for cause in finding.causes if cause not in right]
    return {
        "verdict": finding.verdict,
        "above the floor": finding.verdict not in ("rounding", "identical"),
        "named": bool(right),
        "confirmed": any(cause.evidence == "confirmed" for cause in right),
        "wrong confirmed": any(cause.evidence == "confirmed" for cause in wrong),
        "wrong suspected": any(cause.evidence == "suspected" for cause in wrong),
        "said": " | ".join(f"{cause.id} {cause.evidence}: {cause.detail}" for cause in finding.causes),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("architectures", nargs="*", default=ARCHITECTURES)
    arguments = parser.parse_args()
    transformers.utils.logging.set_verbosity(transformers.utils.logging.CRITICAL)
    rows = []
    for name in arguments.architectures:
        draw = random.Random(f"{arguments.seed} {name}")
        sequences = [[draw.randrange(4, 512) for _ in range(PROMPT + COMPLETION)] for _ in range(ROLLOUTS)]
        with tempfile.TemporaryDirectory() as scratch:
            folder = checkpoint(name, Path(scratch), arguments.seed)
            lab, dtypes = nd.Lab(folder), itertools.cycle(draw.sample(["float32", "bfloat16"], 2))
            for kind, (plants, wanted) in KINDS.items():
                for plant in draw.sample(plants, len(plants)):
                    dtype = next(dtypes)
                    torch.manual_seed(draw.randrange(2**31))
                    if wanted and (planted := plant(folder, dtype, draw)):
                        wanted -= 1
                        rows.append(
                            {"kind": kind, "cases": 1}
                            | scored(lab, sequences, planted, dtype, Path(scratch, "r.jsonl"))
                        )
                        print(f"{name}, {dtype}, {planted.what}: {rows[-1]['verdict']}. {rows[-1]['said']}", flush=True)
    print(pd.DataFrame(rows).drop(columns=["verdict", "said"]).groupby("kind", sort=False).sum().to_markdown())


if __name__ == "__main__":
    main()
