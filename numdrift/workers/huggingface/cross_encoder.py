"""Engine `st` for scores: sentence-transformers' `CrossEncoder`."""

from __future__ import annotations

from collections import defaultdict, deque
from typing import Any

import numpy as np
import torch
from sentence_transformers import CrossEncoder

from numdrift.protocol.capture import Capture, schedule_of
from numdrift.protocol.channel import PublicRefusal
from numdrift.protocol.inputs import Input, are_pairs, as_given
from numdrift.protocol.recipe import ModelSource, Recipe
from numdrift.workers.huggingface.plain import as_numpy
from numdrift.workers.huggingface.sentence import PACKED, loading_arguments, settings_of, token_ids_in
from numdrift.workers.serving import choose_device, describe_environment

ACTIVATIONS = {"sigmoid": torch.nn.Sigmoid(), "softmax": torch.nn.Softmax(-1), "tanh": torch.nn.Tanh()}


class CrossEncoderEngine:
    def __init__(self, source: ModelSource, recipe: Recipe, options: dict[str, Any]) -> None:
        if not hasattr(CrossEncoder, "preprocess"):
            raise PublicRefusal("this sentence-transformers is too old for numdrift to watch. Upgrade it, or use `hf`.")
        self.device = choose_device(options.get("device"))
        self.model = CrossEncoder(
            source.name,
            **loading_arguments(source, options, self.device),
            max_length=options.get("max_length"),
            # By itself it gives a classifier no softmax.
            activation_fn=torch.nn.Sequential(*(ACTIVATIONS[name] for name in recipe.score_activations)),
        ).eval()
        tokenizer = self.model.tokenizer
        tokenizer.padding_side = options.get("padding_side", tokenizer.padding_side)
        self.model.default_prompt_name = None  # the recipe's prompt already is the default one
        self.settings = settings_of(self.model, recipe, options, self.device)
        self.batches: list[list[tuple[Any, np.ndarray]]] = []
        self._preprocess, self.model.preprocess = self.model.preprocess, self._observed

    def network(self) -> Any:
        return self.model[0].auto_model

    def _observed(self, inputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        features = self._preprocess(inputs, *args, **kwargs)
        self.settings["packed"] |= PACKED in features
        self.batches.append(list(zip(inputs, token_ids_in(features))))
        return features

    @torch.no_grad()
    def _classified(self, texts: list[Input]) -> torch.Tensor:
        """`predict` takes only pairs."""
        size, scores = self.settings["batch_size"], []
        for start in range(0, len(texts), size):
            features = self.model.preprocess(
                as_given(texts[start : start + size]), prompt=self.settings["prompt"] or None
            )
            features = {
                name: value.to(self.device) if torch.is_tensor(value) else value for name, value in features.items()
            }
            scores.append(self.model.activation_fn(self.model(features)["scores"].float()))
        return torch.cat(scores)

    def embed(self, texts: list[Input]) -> Capture:
        self.batches.clear()
        given, request = as_given(texts), {"prompt": self.settings["prompt"] or None, "convert_to_tensor": True}
        if are_pairs(texts):
            scores = self.model.predict(
                given, batch_size=self.settings["batch_size"], show_progress_bar=False, **request
            )
        else:
            scores = self._classified(texts)
        waiting: dict[Any, deque[int]] = defaultdict(deque)  # `predict` sorts by length
        for row, item in enumerate(given):
            waiting[item].append(row)
        batches = [[(waiting[item].popleft(), ids) for item, ids in batch] for batch in self.batches]
        token_ids = dict(pair for batch in batches for pair in batch)
        return Capture(
            vectors=as_numpy(scores).reshape(len(texts), -1),
            token_ids=[token_ids[row] for row in range(len(texts))],
            schedule=schedule_of(
                [[(row, len(ids)) for row, ids in batch] for batch in batches], not self.settings["packed"]
            ),
            settings=self.settings,
            environment=describe_environment(self.device, "sentence-transformers"),
        )
