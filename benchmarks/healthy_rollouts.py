"""How high does each noise ratio of logprobs get on healthy rollouts? Transformers samples them with its cache.

python benchmarks/healthy_rollouts.py [--model NAME] [--rollouts N] [--tokens N] [--keep FOLDER]

On a GPU, each of torch's attention kernels takes its turn. The trainer's logprobs come from one pass over all rollouts.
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
from random_models import DEVICE
from torch.nn.attention import SDPBackend, sdpa_kernel

import numdrift as nd

ARCHITECTURES = ("Llama", "Qwen3-MoE", "Gemma 2", "GPT-2")
DTYPES = ("float32", "float16", "bfloat16")
PROMPT = 12


@torch.no_grad()
def save_rollouts(model: Any, path: Path, ids: torch.Tensor, tokens: int, is_greedy: bool) -> None:
    cache, steps = None, []
    for _ in range(tokens):
        output = model(ids if cache is None else ids[:, -1:], past_key_values=cache, use_cache=True)
        cache, logprobs = output.past_key_values, output.logits[:, -1].float().log_softmax(1)
        weights = logprobs.exp().nan_to_num(1.0)  # an overflow is saved as it is
        chosen = logprobs.argmax(1, keepdim=True) if is_greedy else torch.multinomial(weights, 1)
        ids = torch.cat([ids, chosen], 1)
        steps.append(logprobs.gather(1, chosen))
    trainer = [
        model(some, use_cache=False).logits[:, PROMPT - 1 : -1].float().log_softmax(2).gather(2, some[:, PROMPT:, None])
        for some in ids.split(16)
    ]
    with path.open("w") as file:
        for row, values, again in zip(ids.tolist(), torch.cat(steps, 1).tolist(), torch.cat(trainer)[..., 0].tolist()):
            record = {"prompt_ids": row[:PROMPT], "completion_ids": row[PROMPT:], "logprobs": values}
            print(json.dumps(record | {"trainer_logprobs": again}), file=file)


def prompts(folder: str, count: int) -> torch.Tensor:
    """The starts of the bundled texts."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = tokenizer(list(nd.read_texts(Path(__file__).parents[1] / "data" / "texts.jsonl")))["input_ids"]
    starts = itertools.cycle(row[:PROMPT] for row in rows if len(row) >= PROMPT)
    return torch.tensor(list(itertools.islice(starts, count)), device=DEVICE)


def ratios(lab: nd.Lab, path: Path, dtype: str) -> list[dict[str, Any]]:
    with contextlib.redirect_stdout(io.StringIO()):
        comparison = lab.compare(lab.capture(f"file:path={path},dtype={dtype}"))
    return [
        {"side": role, "verdict": side.verdict, "size": side.sums.ratio_by_size, "stretch": side.patterns.stretch.ratio}
        | {"sign": side.patterns.bias.ratio, "log-odds": side.patterns.outlier.ratio}
        for role, side in comparison.sides.items()
    ]


def ways(name: str) -> list[tuple[str, str, bool]]:
    """Each dtype with each kernel that takes it, sampled; and with the first kernel, greedy."""
    found = []
    for dtype in DTYPES:
        kernels = ["default", "eager"]
        if DEVICE == "cuda" and dtype != "float32":
            kernels += ["FLASH_ATTENTION", "CUDNN_ATTENTION"]
        kernels = ["eager"] if name == "Gemma 2" else kernels  # the others leave out its soft cap
        found += [(dtype, kernels[0], True), *((dtype, kernel, False) for kernel in kernels)]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="*", default=ARCHITECTURES, help="tiny architectures, or real models")
    parser.add_argument("--dtypes", nargs="*", default=DTYPES)
    parser.add_argument("--rollouts", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=100)
    parser.add_argument("--keep", help="a folder for the rollouts")
    arguments = parser.parse_args()
    transformers.utils.logging.set_verbosity_error()
    rows = []
    if arguments.keep:
        Path(arguments.keep).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.model:
            folder = tiny_checkpoints.save(name, Path(scratch, name))[0] if name in tiny_checkpoints.ALL else name
            lab, ids = nd.Lab(folder), prompts(folder, arguments.rollouts)
            for dtype, kernel, is_greedy in (way for way in ways(name) if way[0] in arguments.dtypes):
                torch.manual_seed(0)
                attention = "eager" if kernel == "eager" else "sdpa"
                loader = transformers.AutoModelForCausalLM
                model = loader.from_pretrained(folder, dtype=dtype, attn_implementation=attention).to(DEVICE)
                path = Path(arguments.keep or scratch, f"{Path(name).name}-{dtype}-{kernel}-{is_greedy}.jsonl")
                with sdpa_kernel(getattr(SDPBackend, kernel)) if kernel.isupper() else contextlib.nullcontext():
                    save_rollouts(model, path, ids, arguments.tokens, is_greedy)
                way = {"model": Path(name).name, "dtype": dtype, "kernel": kernel, "greedy": is_greedy}
                rows += [way | side for side in ratios(lab, path, dtype)]
                print(
                    *(
                        f"{value:.2f}" if isinstance(value, float) else value
                        for side in rows[-2:]
                        for value in side.values()
                    ),
                    flush=True,
                )
    table = pd.DataFrame(rows).round(2)
    print(table.groupby("dtype", sort=False).max(numeric_only=True).drop(columns="greedy").to_markdown())
    print(table["verdict"].value_counts().to_string())


if __name__ == "__main__":
    main()
