"""transformers as a generator: `generate` on a batch padded on the left."""

from __future__ import annotations

import json
from typing import Any

import torch
import transformers

from numdrift.protocol.capture import NEUTRAL, TOP, UNKNOWN_TO_TRANSFORMERS, Answer, Continuation, active
from numdrift.protocol.inputs import Input
from numdrift.protocol.recipe import ModelSource
from numdrift.workers.huggingface import loading
from numdrift.workers.huggingface.adapters import inject
from numdrift.workers.huggingface.arithmetic import float32_is_exact
from numdrift.workers.huggingface.plain import quantization_of
from numdrift.workers.huggingface.prompts import REFUSED, prompt_ids
from numdrift.workers.serving import choose_device, describe_environment, dtype_name

# Of a generation config, what no request of ours can turn off is dropped: its end token, banned words and the like.
KEPT = (*NEUTRAL, "use_cache", "cache_implementation", "cache_config")
PLANTED_TOP_K = (50, 40)  # the first that is not the model's own


class TransformersGenerator:
    def __init__(self, source: ModelSource, options: dict[str, Any]) -> None:
        self.device = choose_device(options.get("device"))
        attention = options.get("attn_implementation")
        self.model = loading.load_language_model(source, options.get("dtype", "auto"), attn_implementation=attention)
        if source.adapter:
            inject(self.model, source.adapter)
        self.model.to(self.device)
        self.config = json.loads(self.model.config.to_json_string(False))
        self.tokenizer = loading.load_tokenizer(source)
        self.environment = describe_environment(self.device)
        shipped = self.model.generation_config.to_diff_dict()
        kept = {name: shipped[name] for name in KEPT if name in shipped and name not in UNKNOWN_TO_TRANSFORMERS}
        self.model.generation_config = transformers.GenerationConfig(do_sample=True, **kept)
        self.settings = {
            "dtype": dtype_name(self.model.dtype),
            "device": torch.device(self.device).type,
            "quantization": quantization_of(self.model),
            "attn_implementation": self.model.config._attn_implementation,
            "tf32": not float32_is_exact(self.device),
            "defaults": active(kept),
        }

    def network(self) -> Any:
        return self.model

    def answer(self, prompts: list[Input]) -> list[Answer]:
        answers = []
        for prompt in prompts:
            try:
                answers.append(Answer(prompt_ids(self.tokenizer, prompt)))
            except REFUSED as error:
                answers.append(Answer(refusal=str(error)))
        return answers

    def _batch(self, rows: list[list[int]], side: str) -> dict[str, torch.Tensor]:
        def padded(values: list[torch.Tensor]) -> torch.Tensor:
            return torch.nn.utils.rnn.pad_sequence(values, True, 0, side).to(self.device)

        ids = [torch.tensor(row) for row in rows]
        return {"input_ids": padded(ids), "attention_mask": padded([torch.ones_like(row) for row in ids])}

    def generate(
        self, prompts: list[list[int]], tokens: int, settings: dict, seed: int, processed: bool, plant: bool, **_: Any
    ) -> list[Continuation]:
        """`plant` adds the control's faults: top-p before top-k, logprobs after temperature, and a default top-k."""
        # Unless told, `generate` adds a top-k that the model did not ask for.
        defaults = {"top_k": 0, **self.settings["defaults"]}
        if plant:
            defaults = {**NEUTRAL, "top_k": next(k for k in PLANTED_TOP_K if k != defaults["top_k"])}
        settings = {name: value for name, value in (defaults | settings).items() if name not in UNKNOWN_TO_TRANSFORMERS}
        temperature = settings["temperature"]
        if not temperature:
            settings = {name: value for name, value in settings.items() if name == "repetition_penalty"}
        elif plant and settings.get("top_p", 1) < 1:
            steps = [
                transformers.TemperatureLogitsWarper(temperature),
                transformers.TopPLogitsWarper(settings["top_p"]),
            ]
            settings |= {"temperature": 1.0, "top_p": 1.0, "logits_processor": transformers.LogitsProcessorList(steps)}
        torch.manual_seed(seed)
        outputs = {"return_dict_in_generate": True, "output_scores": processed, "output_logits": not processed}
        lengths = {"max_new_tokens": tokens, "pad_token_id": 0, "num_beams": 1, "do_sample": temperature > 0}
        result = self.model.generate(**self._batch(prompts, "left"), **settings, **outputs, **lengths)
        logits = torch.stack(result.scores if processed else result.logits, 1).float()
        logprobs = (logits / temperature if plant and temperature else logits).log_softmax(-1)
        ids, best = result.sequences[:, -logits.shape[1] :], logprobs.topk(TOP)
        chosen = logprobs.gather(2, ids[..., None])[..., 0]
        return [
            Continuation(row, own, [[(i, v) for i, v in zip(*place) if v > -torch.inf] for place in zip(names, values)])
            for row, own, names, values in zip(*(part.tolist() for part in (ids, chosen, best.indices, best.values)))
        ]

    @torch.no_grad()
    def score(self, sequences: list[list[int]]) -> list[list[float]]:
        batch = self._batch(sequences, "right")
        return [
            logits[: len(row) - 1].float().log_softmax(-1).gather(1, ids[1 : len(row), None])[:, 0].tolist()
            for row, ids, logits in zip(sequences, batch["input_ids"], self.model(**batch).logits)
        ]
