"""vLLM's offline `LLM` as a generator."""

from __future__ import annotations

import itertools
import json
import math
from typing import Any

from numdrift.protocol.capture import NEUTRAL, TOP, Answer, Continuation, active
from numdrift.protocol.inputs import Input

STEPS_BEFORE_ABORT = 3


def _options_of(conversation: Input) -> dict[str, Any]:
    return {name: value for name, value in conversation.request.items() if name != "messages"}


class VllmGenerator:
    def __init__(self, engine: Any) -> None:
        self.llm, self.environment, self.batches = engine.llm, engine.environment, engine.batches
        self.network, self.adapter, self.ranks = engine.network, engine.adapter, engine.ranks
        resolved = self.llm.llm_engine.vllm_config.model_config.hf_config.to_dict()
        self.config = json.loads(json.dumps(resolved, default=str))
        self.defaults = active({name: getattr(self.llm.get_default_sampling_params(), name) for name in NEUTRAL})
        mode = getattr(self.llm.llm_engine.vllm_config.model_config, "logprobs_mode", None)
        self.settings = {**engine.settings, "logprobs_mode": getattr(mode, "value", mode), "defaults": self.defaults}
        self.settings["block_size"] = self.llm.llm_engine.vllm_config.cache_config.block_size
        self.settings["speculative"] = self.llm.llm_engine.vllm_config.speculative_config is not None

    def _begin(self, keep_caches: bool) -> None:
        if self.settings["enable_prefix_caching"] and not keep_caches:
            self.llm.reset_prefix_cache()
        self.batches.clear()

    def _run(self, prompts: list[list[int]], keep_caches: bool = False, **settings: Any) -> list[Any]:
        from vllm import SamplingParams

        self._begin(keep_caches)
        requests = [{"prompt_token_ids": ids} for ids in prompts]
        return self.llm.generate(requests, SamplingParams(detokenize=False, **settings), use_tqdm=False, **self.adapter)

    def _prompted(self, prompts: list[Input], **settings: Any) -> list[Any]:
        """They differ only in their text or messages."""
        from vllm import SamplingParams

        sampling = SamplingParams(temperature=0, **settings)
        if not prompts[0].is_conversation:
            return self.llm.generate([prompt.text for prompt in prompts], sampling, use_tqdm=False)
        options = _options_of(prompts[0])
        options["add_generation_prompt"] = not options.get("continue_final_message")
        return self.llm.chat([prompt.request["messages"] for prompt in prompts], sampling, use_tqdm=False, **options)

    def answer(self, prompts: list[Input]) -> list[Answer]:
        groups = itertools.groupby(prompts, lambda own: own.is_conversation and json.dumps(_options_of(own)))
        return [answer for _, group in groups for answer in self._answers(list(group))]

    def _answers(self, prompts: list[Input]) -> list[Answer]:
        try:
            return [Answer(list(output.prompt_token_ids)) for output in self._prompted(prompts, max_tokens=1)]
        except Exception as error:  # a template may raise anything. A broken engine fails its next request too.
            if len(prompts) == 1:
                return [Answer(refusal=str(error) or type(error).__name__)]
        return [answer for prompt in prompts for answer in self._answers([prompt])]

    def stops_at(self, prompt: Input, token: int) -> bool | None:
        try:
            (output,) = self._prompted([prompt], max_tokens=2, allowed_token_ids=[token])
        except Exception:  # not every release and setting can force a token
            return None
        written = list(output.outputs[0].token_ids)
        return len(written) == 1 if written[:1] == [token] else None

    def abort(self, prompt: list[int], tokens: int) -> bool:
        from vllm import SamplingParams

        self._begin(keep_caches=False)
        engine, name = self.llm.llm_engine, str(next(self.llm.request_counter))
        sampling = SamplingParams(max_tokens=tokens, ignore_eos=True, temperature=0)
        engine.add_request(name, {"prompt_token_ids": prompt}, sampling, **self.adapter)
        steps = 0
        while steps < STEPS_BEFORE_ABORT and engine.has_unfinished_requests():
            steps += bool(engine.step())
        was_running = engine.has_unfinished_requests()
        engine.abort_request([name])
        return was_running

    def _seen(self, output: Any) -> dict[str, int]:
        """From the scheduler's steps. One behind the prompt has a token of its own, and any that were drafted."""
        cached = getattr(output, "num_cached_tokens", None)
        seen = {} if cached is None else {"cached": cached}
        name = output.request_id.partition("-")[0]
        steps = [(size, len(batch)) for batch in self.batches for own, size in batch if own.partition("-")[0] == name]
        if not steps:
            return seen
        sizes, left = [size for size, _ in steps], len(output.prompt_token_ids) - (cached or 0)
        chunks = 1 + sum(done < left for done in itertools.accumulate(sizes))
        seen |= {"chunks": chunks, "together": max(others for _, others in steps)}
        if self.settings["speculative"]:
            decoding, written = sizes[chunks:], len(output.outputs[0].token_ids)
            seen |= {"drafted": sum(decoding) - len(decoding), "accepted": max(0, written - 1 - len(decoding))}
        return seen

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
            logprobs = [position[token].logprob for token, position in zip(ids, positions)]
            found.append(Continuation(ids, logprobs, best, self._seen(output)))
        return found

    def score(self, sequences: list[list[int]]) -> list[list[float]]:
        outputs = self._run(sequences, max_tokens=1, temperature=0, prompt_logprobs=1)
        return [
            [position[token].logprob for token, position in zip(ids[1:], list(output.prompt_logprobs)[1:])]
            for ids, output in zip(sequences, outputs)
        ]
