"""Record rollouts: real vLLM samples, and transformers scores the same tokens as a trainer would.

python benchmarks/record_rollouts.py data/cases/rollouts/rollouts.jsonl
"""

import json
import os
import sys
from pathlib import Path

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_HOST_IP="127.0.0.1")

import torch
import transformers
import vllm

import numdrift as nd

MODEL, TEMPERATURE, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 0.8, 40


def main() -> None:
    prompts = nd.read_texts(Path(__file__).parents[1] / "data" / "prompts.jsonl")
    settings = {"dtype": "bfloat16", "logprobs_mode": "processed_logprobs", "max_model_len": 512}
    llm = vllm.LLM(MODEL, **settings, enforce_eager=True, kv_cache_memory_bytes=2**28)
    sampling = vllm.SamplingParams(temperature=TEMPERATURE, max_tokens=NEW_TOKENS, logprobs=0, seed=0)
    trainer = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    with Path(sys.argv[1]).open("w") as file, torch.no_grad():
        for result in llm.generate(prompts, sampling):
            prompt, new = list(result.prompt_token_ids), list(result.outputs[0].token_ids)
            logits = trainer(torch.tensor([prompt + new])).logits[0, len(prompt) - 1 : -1].float() / TEMPERATURE
            record = {
                "prompt_ids": prompt,
                "completion_ids": new,
                "logprobs": [top[token].logprob for token, top in zip(new, result.outputs[0].logprobs)],
                "trainer_logprobs": logits.log_softmax(1)[range(len(new)), new].tolist(),
                "temperature": TEMPERATURE,
            }
            print(json.dumps(record), file=file)


if __name__ == "__main__":
    main()
