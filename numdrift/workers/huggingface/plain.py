"""Engine `hf`: transformers as a script would use it, in padded batches in the order given."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from numdrift.protocol.capture import Capture, schedule_of
from numdrift.protocol.channel import PublicRefusal
from numdrift.protocol.inputs import Input
from numdrift.protocol.recipe import ModelSource, Recipe
from numdrift.workers.huggingface import loading
from numdrift.workers.huggingface.adapters import inject
from numdrift.workers.huggingface.arithmetic import float32_is_exact
from numdrift.workers.huggingface.head import body_of, through_head
from numdrift.workers.huggingface.pooling import Finishing, pool
from numdrift.workers.huggingface.tokenizing import Tokenizing
from numdrift.workers.serving import choose_device, describe_environment, dtype_name, report_progress

DEFAULT_BATCH_SIZE = 8


class TransformersEngine:
    def __init__(self, source: ModelSource, recipe: Recipe, options: dict[str, Any]) -> None:
        self.device = choose_device(options.get("device"))
        attention = options.get("attn_implementation")
        dtype = options.get("dtype", "auto")
        whole = loading.load_model(source, dtype, attn_implementation=attention)
        if source.adapter:
            inject(whole, source.adapter)
        self.model = body_of(whole.to(self.device))
        if self.model is not whole and quantization_of(whole):  # only a pass through the whole model unpacks weights
            whole(input_ids=torch.zeros(1, 1, dtype=torch.long, device=self.device))
        tokenizer = loading.load_tokenizer(source)
        self.tokenizing = Tokenizing(source, tokenizer, loading.default_max_length(self.model, tokenizer))
        self.finishing = Finishing(source, lambda _, states: through_head(whole, states))
        self.classifies = source.classifies
        if self.classifies:
            _refuse_pooling(options)
            if self.model.config.get_text_config().pad_token_id == -1:  # a decoder finds its last token by the padding
                self.model.config.get_text_config().pad_token_id = self.tokenizing.pad_id
        self.recipe = replace(
            recipe,
            pooling=(options["pooling"],) if "pooling" in options else recipe.pooling,
            **{name: options[name] for name in ("normalize", "max_length") if name in options},
        )
        self.settings = {
            "dtype": dtype_name(self.model.dtype),
            "device": torch.device(self.device).type,
            "pooling": "+".join(self.recipe.pooling),
            "normalize": self.recipe.normalize,
            "max_length": self.recipe.max_length or self.tokenizing.default_max_length,
            "prompt": self.recipe.prompt,
            "quantization": quantization_of(self.model),
            "batch_size": options.get("batch_size", DEFAULT_BATCH_SIZE),
            "padding_side": options.get("padding_side", tokenizer.padding_side),
            "attn_implementation": self.model.config._attn_implementation,
            "tf32": not float32_is_exact(self.device),
            "packed": False,
        }
        if self.classifies:
            del self.settings["pooling"], self.settings["normalize"]

    def network(self) -> Any:
        return self.model

    def current_rows(self) -> dict[int, slice]:
        return self.rows

    @torch.no_grad()
    def embed(self, texts: list[Input]) -> Capture:
        token_ids = [self.tokenizing.ids(self.recipe, text) for text in texts]
        skipped = self.tokenizing.unpooled_prompt(self.recipe)
        size, batches, vectors = self.settings["batch_size"], [], []
        for start in range(0, len(texts), size):
            report_progress(start, len(texts), "texts")
            batch = token_ids[start : start + size]
            input_ids = self._padded([torch.tensor(ids) for ids in batch], self.tokenizing.pad_id)
            mask = self._padded([torch.ones(len(ids), dtype=torch.long) for ids in batch], 0)
            width, starts = mask.shape[1], mask.argmax(1).tolist()
            self.rows = {
                start + slot: slice(slot * width + first, slot * width + first + len(ids))
                for slot, (first, ids) in enumerate(zip(starts, batch))
            }
            states = self.model(
                input_ids=input_ids, attention_mask=mask, **self._types(texts[start : start + size], batch)
            )[0]
            if not self.classifies:
                states = torch.stack(
                    [pool(text[real.bool()], self.recipe.pooling, skipped) for text, real in zip(states, mask)]
                )
            finished = self.finishing(self.recipe, states)
            is_widened = self.recipe.output == "scores" and self.settings["dtype"] != "float64"
            vectors.append(finished.float() if is_widened else finished)
            batches.append([(start + slot, len(ids)) for slot, ids in enumerate(batch)])
        return Capture(
            vectors=as_numpy(torch.cat(vectors)),
            token_ids=[np.array(ids, np.int32) for ids in token_ids],
            schedule=schedule_of(batches, padded=True),
            settings=self.settings,
            environment=describe_environment(self.device),
        )

    def _types(self, texts: list[Input], batch: list[tuple[int, ...]]) -> dict[str, torch.Tensor]:
        types = [self.tokenizing.types(self.recipe, text) for text in texts]
        rows = [torch.tensor(own or (0,) * len(ids)) for own, ids in zip(types, batch)]
        return {"token_type_ids": self._padded(rows, 0)} if any(types) else {}

    @torch.no_grad()
    def decode(self, texts: list[Input], new_tokens: int) -> Capture:
        """As `generate` does: padded on the left, with positions that skip the padding."""
        token_ids = [list(self.tokenizing.ids(self.recipe, text)) for text in texts]
        size, vectors = self.settings["batch_size"], []
        for start in range(0, len(texts), size):
            batch, cache = token_ids[start : start + size], None
            fed = self._padded([torch.tensor(ids) for ids in batch], self.tokenizing.pad_id, "left")
            mask = self._padded([torch.ones(len(ids), dtype=torch.long) for ids in batch], 0, "left")
            for step in range(new_tokens + 1):
                width = fed.shape[1]
                real = [len(ids) if step == 0 else 1 for ids in batch]
                self.rows = {start + n: slice((n + 1) * width - own, (n + 1) * width) for n, own in enumerate(real)}
                positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -width:]
                output = self.model(
                    input_ids=fed, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True
                )
                cache, logits = output.past_key_values, self.finishing(self.recipe, output[0][:, -1])
                fed, mask = logits.argmax(1, keepdim=True), torch.nn.functional.pad(mask, (0, 1), value=1)
                for ids, token in zip(batch, fed.tolist()):
                    ids += token
            vectors.append(logits)
        rows = [np.array(ids[:-1], np.int32) for ids in token_ids]
        return Capture(as_numpy(torch.cat(vectors)), token_ids=rows, settings=self.settings)

    def _padded(self, rows: list[torch.Tensor], value: int, side: str = "") -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(rows, True, value, side or self.settings["padding_side"]).to(self.device)


def _refuse_pooling(options: dict[str, Any]) -> None:
    for name in options.keys() & {"pooling", "normalize"}:
        raise PublicRefusal(f"a classifier has no setting `{name}`. Leave it out.")


def as_numpy(vectors: torch.Tensor) -> np.ndarray:
    return vectors.to("cpu", torch.promote_types(vectors.dtype, torch.float32)).numpy()


def quantization_of(model: Any) -> str | None:
    config = getattr(model.config, "quantization_config", None)
    if config is None:
        return None
    return str(config.get("quant_method") if isinstance(config, dict) else config.quant_method)
