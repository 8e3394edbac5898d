"""vLLM as a generator."""

from __future__ import annotations

import json
import math
from typing import Any

from numdrift.protocol.capture import NEUTRAL, TOP, Continuation, active
from numdrift.protocol.inputs import Input, as_given


class VllmGenerator:
    def __init__(self, engine: Any) -> None:
        self.llm, self.environment = engine.llm, engine.environment
        self.network, self.adapter = engine.network, engine.adapter
        resolved = self.llm.llm_engine.vllm_config.model_config.hf_config.to_dict()
        self.config = json.loads(json.dumps(resolved, default=str))
        self.defaults = active({name: getattr(self.llm.get_default_sampling_params(), name) for name in NEUTRAL})
        mode = getattr(self.llm.llm_engine.vllm_config.model_config, "logprobs_mode", None)
        self.settings = {**engine.settings, "logprobs_mode": getattr(mode, "value", mode), "defaults": self.defaults}
        self.settings["block_size"] = self.llm.llm_engine.vllm_config.cache_config.block_size

    def _run(self, prompts: list[list[int]], keep_caches: bool = False, **settings: Any) -> list[Any]:
        from vllm import SamplingParams

        if self.settings["enable_prefix_caching"] and not keep_caches:
            self.llm.reset_prefix_cache()
        requests = [{"prompt_token_ids": ids} for ids in prompts]
        return self.llm.generate(requests, SamplingParams(detokenize=False, **settings), use_tqdm=False, **self.adapter)

    def tokenize(self, texts: list[Input], chat: bool) -> list[list[int]]:
        from vllm import SamplingParams

        one = SamplingParams(max_tokens=1, temperature=0)
        if chat:
            outputs = self.llm.chat([[{"role": "user", "content": text.text}] for text in texts], one, use_tqdm=False)
        else:
            outputs = self.llm.generate(as_given(texts), one, use_tqdm=False)
        return [list(output.prompt_token_ids) for output in outputs]

    def generate(
        self, prompts: list[list[int]], tokens: int, settings: dict, keep_caches: bool = False, **_: Any
    ) -> list[Continuation]:
        """What `settings` leaves out comes from the model's defaults, as in vLLM's server."""
        settings = {**self.defaults, **settings}
        settings["top_k"] = settings.get("top_k") or -1  # older releases refuse 0
        found = []
        for output in self._run(prompts, keep_caches, max_tokens=tokens, ignore_eos=True, logprobs=TOP, **settings):
            ids, positions = list(output.outputs[0].token_ids), output.outputs[0].logprobs
            top = [
                [(token, v.logprob) for token, v in position.items() if math.isfinite(v.logprob)]
                for position in positions
            ]
            best = [sorted(position, key=lambda entry: -entry[1])[:TOP] for position in top]
            found.append(Continuation(ids, [position[token].logprob for token, position in zip(ids, positions)], best))
        return found

    def score(self, sequences: list[list[int]]) -> list[list[float]]:
        outputs = self._run(sequences, max_tokens=1, temperature=0, prompt_logprobs=1)
        return [
            [position[token].logprob for token, position in zip(ids[1:], list(output.prompt_logprobs)[1:])]
            for ids, output in zip(sequences, outputs)
        ]
