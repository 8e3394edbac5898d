"""How high does each noise ratio of logprobs get on healthy rollouts? Transformers samples them with its cache.

python benchmarks/healthy_rollouts.py [--model NAME] [--rollouts N] [--tokens N]
"""

import argparse
import contextlib
import io
import itertools
import json
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd
import tiny_checkpoints
import torch
import transformers

import numdrift as nd

ARCHITECTURES = ("Llama", "Qwen3-MoE", "Gemma 2", "GPT-2")
DTYPES = ("float32", "float16", "bfloat16")
PROMPT = 12


@torch.no_grad()
def save_rollouts(model: Any, path: Path, rollouts: int, tokens: int, is_greedy: bool) -> None:
    ids, cache, steps = torch.randint(4, model.config.vocab_size, (rollouts, PROMPT)), None, []
    for _ in range(tokens):
        output = model(ids if cache is None else ids[:, -1:], past_key_values=cache, use_cache=True)
        cache, logprobs = output.past_key_values, output.logits[:, -1].float().log_softmax(1)
        chosen = logprobs.argmax(1, keepdim=True) if is_greedy else torch.multinomial(logprobs.exp(), 1)
        ids = torch.cat([ids, chosen], 1)
        steps.append(logprobs.gather(1, chosen))
    with path.open("w") as file:
        for row, values in zip(ids.tolist(), torch.cat(steps, 1).tolist()):
            record = {"prompt_ids": row[:PROMPT], "completion_ids": row[PROMPT:], "logprobs": values}
            print(json.dumps(record), file=file)


def ratios(lab: nd.Lab, path: Path, dtype: str) -> dict[str, Any]:
    with contextlib.redirect_stdout(io.StringIO()):
        comparison = lab.compare(lab.capture(f"file:path={path},dtype={dtype}"))
    side = comparison.sides["sampler"]
    patterns = {"stretch": side.patterns.stretch, "sign": side.patterns.bias, "log-odds": side.patterns.outlier}
    return {"verdict": comparison.verdict, "size": side.sums.ratio_by_size} | {
        name: p.ratio for name, p in patterns.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="in place of the tiny random ones")
    parser.add_argument("--rollouts", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=100)
    arguments = parser.parse_args()
    transformers.utils.logging.set_verbosity_error()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "rollouts.jsonl")
        for name in [arguments.model] if arguments.model else ARCHITECTURES:
            folder = arguments.model or tiny_checkpoints.save(name, Path(scratch, name))[0]
            lab = nd.Lab(folder)
            for dtype, is_greedy in itertools.product(DTYPES, (False, True)):
                torch.manual_seed(0)
                attention = "eager" if name == "Gemma 2" else "sdpa"  # which leaves out its soft cap
                loader = transformers.AutoModelForCausalLM
                model = loader.from_pretrained(folder, dtype=dtype, attn_implementation=attention).eval()
                save_rollouts(model, path, arguments.rollouts, arguments.tokens, is_greedy)
                rows.append({"model": name, "dtype": dtype, "greedy": is_greedy} | ratios(lab, path, dtype))
    table = pd.DataFrame(rows).round(2)
    print(table.to_markdown(index=False), end="\n\n")
    print(table.groupby("dtype", sort=False).max(numeric_only=True).drop(columns="greedy").to_markdown())


if __name__ == "__main__":
    main()
