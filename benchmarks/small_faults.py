"""How small a fault does `diagnose` see in bfloat16, and how often does a healthy engine fail?

python benchmarks/small_faults.py faults  MODEL --sample 2000 --floors 0.5 --runs 20 [--unlisted]
python benchmarks/small_faults.py healthy MODEL --sample 2000 --runs 20 [--kernels vllm]

MODEL is a name, or a tiny architecture. `--sample` counts a generator's tokens or an embedder's texts, which are drawn
from `--texts`. Each run is appended to `--out`, and `python benchmarks/small_faults_summary.py` sums such files up.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import tiny_checkpoints
import transformers
from biased_engines import KERNELS, LISTED, UNLISTED, Engine, Fault, amount_for, distance, draw_fault

import numdrift as nd
from numdrift.causes.bias_finding import BiasCheck

SIZED_ON = 600  # tokens
LENGTHS = (24, 64)  # of a generator's sequences


class Trials:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        name, self.arguments, self.scratch = arguments.model, arguments, scratch
        self.folder = tiny_checkpoints.save(name, scratch)[0] if name in tiny_checkpoints.ALL else name
        self.lab, self.draw = nd.Lab(self.folder), random.Random(arguments.seed)
        self.is_generator = self.lab.output == "logprobs"
        self.tokenizer, self.texts = (
            transformers.AutoTokenizer.from_pretrained(self.folder),
            nd.read_texts(arguments.texts),
        )

    def inputs(self) -> tuple[list[str], list[list[int]]]:
        """An embedder's texts, and the token ids of each input."""
        if not self.is_generator:
            texts = self.draw.sample(list(self.texts), self.arguments.sample)
            return texts, self.tokenizer(texts, truncation=True)["input_ids"]
        rows: list[list[int]] = []
        while (missing := self.arguments.sample - sum(len(row) - 1 for row in rows)) > 0:
            ids = self.tokenizer(" ".join(self.draw.sample(list(self.texts), 8)))["input_ids"]
            ids = ids[self.draw.randrange(len(ids) // 4) :]  # or many would start alike
            rows.append(ids[: min(self.draw.randint(*LENGTHS), missing + 1)])
        return [], rows

    def judged(self, texts: list[str], rows: list[list[int]], values: list[np.ndarray]) -> dict[str, Any]:
        if not self.is_generator:
            return self.diagnosed(self.lab.capture(np.stack(values).astype(np.float32), texts, dtype="bfloat16"))
        records = ({"prompt_ids": r[:1], "completion_ids": r[1:], "logprobs": v.tolist()} for r, v in zip(rows, values))
        (path := self.scratch / "rollouts.jsonl").write_text("\n".join(map(json.dumps, records)))
        return self.diagnosed(self.lab.capture(f"file:path={path},dtype=bfloat16"))

    def diagnosed(self, capture: Any) -> dict[str, Any]:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            comparison, start = self.lab.compare(capture), time.monotonic()
            result = self.lab.diagnose(comparison, search_minutes=60)
        finding = result.findings[0]
        check: BiasCheck = result.sides["sampler"].bias if hasattr(result, "sides") else result.bias
        named = check.bias.causes if check.bias and check.causes else []
        return {
            "plain": comparison.findings[0].verdict,
            "verdict": finding.verdict,
            "confirmed": [cause.id for cause in finding.causes if cause.evidence == "confirmed"],
            "named": [[item.slot for item in (own.edit, *own.alike)] for own in named[:4]],
            "visible": check.test.visible if check.test else None,
            "seconds": round(time.monotonic() - start, 1),
            "text": str(finding),
        } | {name: finding.metrics.get(name) for name in ("noise_ratio", "bias_sample", "bias_floors", "bias_score")}

    def faults(self) -> Any:
        exact = Engine(self.folder, self.is_generator, "sdpa", "float32")
        engines = [
            Engine(self.folder, self.is_generator, kernel) for kernel in ("eager", "math")
        ]  # not the reference's
        texts, rows = self.inputs()
        few = rows[: max(8, int(np.cumsum([len(row) for row in rows]).searchsorted(SIZED_ON)))]
        plain = exact(few)
        floor = distance(Engine(self.folder, self.is_generator, "sdpa")(few), plain, self.is_generator)
        drawn: set[tuple[str, str, int]] = set()
        kinds = [kind for kind in LISTED if self.is_generator or kind != "temperature"]
        while True:
            engine = self.draw.choice(engines)
            fault = draw_fault(
                engine.model, self.draw.choice(UNLISTED if self.arguments.unlisted else kinds), self.draw
            )
            if (key := (engine.kernel, fault.slot, fault.seed if fault.kind in UNLISTED else fault.seed % 2)) in drawn:
                continue
            drawn.add(key)
            if (amount := amount_for(exact, fault, few, self.arguments.floors * floor, plain)) is None:
                continue  # such as a factor that the next norm undoes
            with engine.with_fault(fault, amount) as faulty:
                yield {"kernel": engine.kernel} | _about(fault, amount) | self.judged(texts, rows, faulty(rows))

    def healthy(self) -> Any:
        while True:
            for kernel in self.arguments.kernels:
                texts, rows = self.inputs()
                if kernel != "vllm":
                    yield {"kernel": kernel} | self.judged(
                        texts, rows, Engine(self.folder, self.is_generator, kernel)(rows)
                    )
                    continue
                # A generator scores the prompts, and as many tokens that it writes itself.
                prompts = [self.tokenizer.decode(row[: len(row) // 2 + 1]) for row in rows]
                options = {"generation": {"new_tokens": 22, "samples": 16}} if self.is_generator else {}
                with contextlib.redirect_stdout(io.StringIO()):
                    capture = self.lab.capture("vllm:dtype=bfloat16", texts or prompts, **options)
                given = capture if self.is_generator else self.lab.capture(capture.vectors, texts, dtype="bfloat16")
                yield {"kernel": kernel} | self.diagnosed(given)


def _about(fault: Fault, amount: float) -> dict[str, Any]:
    return {"kind": fault.kind, "slot": fault.slot, "amount": round(amount, 5)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["faults", "healthy"])
    parser.add_argument("model")
    parser.add_argument("--texts", default=Path(__file__).parents[1] / "data" / "texts.jsonl")
    parser.add_argument("--sample", type=int, required=True)
    parser.add_argument("--floors", type=float, default=0.5)
    parser.add_argument("--unlisted", action="store_true", help="faults that are among no directions of the test")
    parser.add_argument("--kernels", nargs="*", default=KERNELS, choices=[*KERNELS, "vllm"])
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--out", type=Path, default=Path("small_faults.jsonl"))
    arguments = parser.parse_args()
    transformers.utils.logging.set_verbosity_error()
    setting = {name: getattr(arguments, name) for name in ("model", "sample", "seed")}
    setting["floors"] = arguments.floors if arguments.what == "faults" else 0
    with tempfile.TemporaryDirectory() as scratch:
        for _, run in zip(range(arguments.runs), getattr(Trials(arguments, Path(scratch)), arguments.what)()):
            with arguments.out.open("a") as file:
                print(json.dumps(setting | run), file=file)
            shown = {name: own for name, own in run.items() if name not in ("text", "plain", "bias_sample") and own}
            print(*(f"{name}={own:.3g}" if isinstance(own, float) else own for name, own in shown.items()), flush=True)


if __name__ == "__main__":
    main()
