"""`TrlCallback` in real GRPO with vLLM inside the trainer, where some steps go wrong on purpose. It needs `trl`.

python benchmarks/live_trl.py [--rate 1e-4] [--completions 48] [--tokens 32]

`--rate` is the learning rate, which sets how stale a sampler is that misses one update.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from numdrift.engines.process import DEFAULT_ENVIRONMENT

os.environ.update(DEFAULT_ENVIRONMENT, VLLM_CPU_OMP_THREADS_BIND="nobind")

import datasets
import torch
import trl
import vllm
from trl.generation import vllm_generation

import numdrift as nd

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = ("healthy", "stale by a step that changed next to nothing", "stale", "healthy", "top-p on the sampler only")


class FaultyTrainer(trl.GRPOTrainer):
    def _generate_and_score_completions(self, inputs: Any) -> Any:
        step = self.state.global_step
        print(f"\n=== step {step}: {STEPS[step]}", flush=True)
        if STEPS[step].startswith("stale"):
            self._last_loaded_step = step  # so the weights are not sent
        self.vllm_generation.top_p = 0.9 if STEPS[step].startswith("top-p") else 1.0
        return super()._generate_and_score_completions(inputs)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 1 if step else 1e-6)
        return self.lr_scheduler


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=float, default=1e-4)
    parser.add_argument("--completions", type=int, default=48)
    parser.add_argument("--tokens", type=int, default=32)
    arguments, on_cpu = parser.parse_args(), not torch.cuda.is_available()
    if on_cpu:
        small = {"enforce_eager": True, "kv_cache_memory_bytes": 2**28, "distributed_executor_backend": "uni"}
        vllm_generation.LLM = lambda **given: vllm.LLM(**given | small | {"gpu_memory_utilization": 0.1})
    texts = nd.read_texts(Path(__file__).parents[1] / "data" / "texts.jsonl")
    prompts = datasets.Dataset.from_dict({"prompt": [" ".join(text.split()[:8]) for text in texts]})
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            folder,
            use_cpu=on_cpu,
            bf16=True,
            max_steps=len(STEPS),
            learning_rate=arguments.rate,
            per_device_train_batch_size=arguments.completions,
            num_generations=2,
            max_completion_length=arguments.tokens,
            temperature=0.8,
            use_vllm=True,
            vllm_mode="colocate",
            vllm_max_model_length=256,
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = FaultyTrainer(MODEL, lambda completions, **_: [len(set(own)) for own in completions], config, prompts)
        trainer.add_callback(callback := nd.TrlCallback(trainer, every=1, search_minutes=10))
        start = time.monotonic()
        trainer.train()
    print(f"\n{len(STEPS)} steps took {time.monotonic() - start:.0f} s.")
    for (step, findings), logged in zip(callback.findings.items(), trainer.state.log_history):
        print(STEPS[step], findings, {name: own for name, own in logged.items() if name.startswith("numdrift")})


if __name__ == "__main__":
    main()
