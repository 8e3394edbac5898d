"""The reference's worker. It runs the model in float64, in an engine's dtype, and with suspected bugs put in."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from numdrift.protocol.architecture import flattened, leaf
from numdrift.protocol.channel import Message, Refusal, pack_rows
from numdrift.protocol.inputs import Input
from numdrift.protocol.recipe import ModelSource, Recipe
from numdrift.workers.huggingface import loading, old_releases
from numdrift.workers.huggingface.arithmetic import HALF_DTYPES, require_full_float32, torch_dtype
from numdrift.workers.huggingface.gradients import BackwardPass
from numdrift.workers.huggingface.module_edits import editable_modules, recurrent_modules, rotary_modules
from numdrift.workers.huggingface.pooling import jittered, means_by_start
from numdrift.workers.huggingface.prefix_search import PrefixSearch
from numdrift.workers.huggingface.prompts import Prompting
from numdrift.workers.huggingface.replay import Job, Replay
from numdrift.workers.huggingface.self_check import check_against_forward
from numdrift.workers.huggingface.unused import SCORING_HEADS
from numdrift.workers.huggingface.wiring import ACTIVATIONS, activation_modules, network_part, wired
from numdrift.workers.locating.requests import Locating
from numdrift.workers.serving import choose_device, describe_environment, dtype_name

MEDIA_TOKEN_FIELD = r"(image|img|video|audio)(_context)?_token_(id|index)"
STARTS_AT_ONCE = 128
REPLAYS = 5
PREFIX_ENDINGS = (":", "", " -", ".", ",", " |", " =")


def _parsed(recipes: list[dict[str, Any]], jobs: list[tuple[int, Input]]) -> list[Job]:
    parsed = [Recipe.from_dict(recipe) for recipe in recipes]
    return [(parsed[index], text) for index, text in jobs]


class ReferenceWorker(BackwardPass, Prompting, Locating):
    def __init__(self) -> None:
        loading.import_model_code()

    def load(self, source: dict[str, Any]) -> Message:
        with old_releases.failures_explained():
            self.replay = Replay(ModelSource(**source))
        self.traces = {}
        self.network, self.tokenizing = self.replay.network, self.replay.tokenizing
        self.device = choose_device(None)  # the parent shows this process one card, or none
        for device in {"cpu", self.device}:
            require_full_float32(device)
        return Message({"device": self.device, "reusable": True})

    def release(self) -> Message:
        """Free all memory but the stored weights, so that an engine fits while this process stays alive."""
        self.replay.release()
        return Message()

    def describe(self, recipe: dict[str, Any] | None = None) -> Message:
        """Also checks the reference against the model, and runs the whole recipe in float64, before any verdict."""
        whole, model, stored = self.network.whole, self.network.model, self.network.stored
        with old_releases.failures_explained():
            checked = check_against_forward(self.replay, Recipe.from_dict(recipe or {}), self.device)
        stored_dtype = next(iter(stored.values())).dtype
        probe = torch.linspace(-3, 3, 13)
        own = [module(probe) for module in activation_modules(model)[:1]]
        old_releases.check_attention(model.config, checked["causal"])
        return Message(
            {
                **checked,
                "device": self.device,
                "max_length": self.tokenizing.default_max_length,
                "position_limit": loading.position_limit(model),
                "first_position": loading.first_position(model),
                "activations": [
                    name for name, f in ACTIVATIONS.items() if own and (f(probe) - own[0]).abs().max() > 1e-6
                ],
                "layers": len(self.network.blocks),
                "quantization": self.network.quantization,
                "vocabulary": model.get_input_embeddings().num_embeddings,
                "pad_id": self.tokenizing.pad_id,
                "bos_id": self.tokenizing.tokenizer.bos_token_id,
                "unused_head": next((name for name in whole.unused_tensors if name.startswith(SCORING_HEADS)), ""),
                "has_chat_template": bool(self.tokenizing.tokenizer.chat_template),
                "has_token_types": bool(self.tokenizing.types(Recipe(), Input.of_pair("a", "a"))),
                "has_pooler": "pooler.dense.bias" in stored.keys() - whole.missing_tensors,
                "tensors": {name: tensor.ndim for name, tensor in stored.items() if not name.startswith("pooler.")},
                "parameters": sum(t.numel() for name, t in stored.items() if name.startswith(self.network.blocks)),
                "stored_dtype": dtype_name(stored_dtype),
                "weights_fit": [dtype_name(dtype) for dtype in HALF_DTYPES if dtype == stored_dtype],
                "media_token_ids": _media_token_ids(whole.config),
                "special_tokens": self.tokenizing.special_tokens(),
                "environment": describe_environment(self.device),
            }
        )

    def editable(self) -> Message:
        """What a search for causes can change."""
        model, source = self.network.model, self.network.source
        return Message(
            {
                "written": self.network.written_config,
                "resolved": self.resolved_config([]).body,
                "modules": editable_modules(model, list(self.network.stored)),
                "adapted": list(self.network.adapter_updates(source.adapter)) if source.adapter else [],
                "head_tensors": {name: tensor.ndim for name, tensor in self.network.in_head.items()},
                "has_rotary": bool(rotary_modules(model)),
                "has_recurrence": bool(recurrent_modules(model)),
            }
        )

    def resolved_config(self, changes: list[str]) -> Message:
        return Message(json.loads(self.network.under(tuple(changes)).whole.config.to_json_string(False)))

    def tokenize(self, recipes: list[dict[str, Any]], jobs: list[tuple[int, Input]]) -> Message:
        parsed = _parsed(recipes, jobs)
        lengths = np.array([self.tokenizing.full_length(*job) for job in parsed])
        return Message({}, {"full_lengths": lengths, **pack_rows([self.tokenizing.ids(*job) for job in parsed])})

    def cut(self, recipes: list[dict[str, Any]], jobs: list[tuple[int, Input]]) -> Message:
        return Message({"texts": [self.tokenizing.cut_text(*job) for job in _parsed(recipes, jobs)]})

    def gguf_errors(self) -> Message:
        return Message({"tensors": self.network.whole.gguf.errors()})

    def token_texts(self) -> Message:
        tokenizer = self.tokenizing.tokenizer
        return Message({"texts": tokenizer.batch_decode([[token] for token in range(len(tokenizer))])})

    def decode(self, rows: list[list[int]]) -> Message:
        tokenizer = self.tokenizing.tokenizer
        known = [[token for token in row if 0 <= token < len(tokenizer)] for row in rows]
        tokens = [tokenizer.convert_ids_to_tokens(row) for row in known]
        return Message(
            {"texts": [tokenizer.decode(row, clean_up_tokenization_spaces=False) for row in known], "tokens": tokens}
        )

    def embed(
        self, recipes: list[dict], jobs: list[tuple[int, Input]], precision: str, device: str, keep_states: bool = True
    ) -> Message:
        """The vectors concatenated, since edits can change their width. A job that cannot run has width 0."""
        vectors = self.replay.vectors(_parsed(recipes, jobs), precision, device, keep_states)
        rows = [np.empty(0) if vector is None else vector.double().numpy() for vector in vectors]
        return Message({}, {"values": np.concatenate(rows), "widths": np.array([len(row) for row in rows])})

    def peaks(self, recipes: list[dict], jobs: list[tuple[int, Input]]) -> Message:
        """Each text's largest activation in float32, and the module that first reaches it."""
        found = []
        for recipe, text in _parsed(recipes, jobs):
            seen: list[tuple[float, str]] = []
            with wired(self.network, network_part(recipe), "float32", self.device) as forward:
                for name, module in forward.model.named_modules():
                    module.register_forward_hook(_peak_recorder(name, seen))
                forward([self.replay.feed(recipe, text)])
            found.append(max(seen, key=lambda item: item[0]))
        return Message({"peaks": found})

    def differing_tensors(self, checkpoint: list[str]) -> Message:
        """No names, and a reason, for a checkpoint that cannot be tried."""
        try:
            return Message({"names": self.network.edits.differing(tuple(checkpoint))})
        except (Refusal, OSError, ValueError, ImportError) as error:
            return Message({"names": None, "reason": str(error)})

    def running_sum(
        self, recipes: list[dict], jobs: list[tuple[int, Input]], dtype: str, stepwise: bool, starts: list[int] | None
    ) -> Message:
        """The error of mean pooling by one cumulative sum over a batch.

        `starts` lists the first text of each batch, and the reply holds the error vectors of several replays. Without
        it, the reply holds the error's size for each (possible start, text), from the even coordinates only.
        """
        parsed = _parsed(recipes, jobs)
        found = {n: states[slice(*feed.real)] for n, feed, states in self.replay.states(parsed, "float32", self.device)}
        recipe = parsed[0][0]
        states = [found[number][self.tokenizing.unpooled_prompt(recipe) :] for number in range(len(parsed))]

        def finished(means: torch.Tensor) -> torch.Tensor:
            return torch.nn.functional.normalize(self.replay.finishing(recipe, means.double()), dim=-1)

        def summed(texts: list[torch.Tensor], begins: list[int]) -> torch.Tensor:
            return finished(means_by_start(texts, begins, torch_dtype(dtype), stepwise))

        def exact(texts: list[torch.Tensor]) -> torch.Tensor:
            return finished(torch.stack([text.double().mean(0) for text in texts]))

        if starts is not None:
            replays = []
            for seed in range(REPLAYS):
                perturbed = jittered(states, torch_dtype(dtype), seed)
                batches = [
                    summed(perturbed[start:end], [0])[0] for start, end in zip(starts, [*starts[1:], len(states)])
                ]
                replays.append(torch.cat(batches) - exact(perturbed))
            return Message({}, {"errors": torch.stack(replays).numpy()})
        groups = np.array_split(np.arange(len(states)), -(-len(states) // STARTS_AT_ONCE))
        sizes = [(summed(states, group.tolist()) - exact(states))[..., ::2].norm(dim=-1) for group in groups]
        return Message({}, {"sizes": torch.cat(sizes).numpy()})

    def find_prefix(
        self, recipe: dict[str, Any], texts: list[Input], good_enough: float, targets: np.ndarray
    ) -> Message:
        bare, tokenizer = replace(Recipe.from_dict(recipe), prompt=""), self.tokenizing.tokenizer
        endings = [tuple(tokenizer(end, add_special_tokens=False)["input_ids"]) for end in PREFIX_ENDINGS]
        with self.network.running("float32", self.device) as model:
            prefix = PrefixSearch(self.replay, model, bare, texts, torch.tensor(targets)).run(endings, good_enough)
        return Message({"prefix": tokenizer.decode(prefix)})


Worker = ReferenceWorker


def _media_token_ids(config: Any) -> list[int]:
    """The placeholders that stand for a part of an image, a video or a sound."""
    fields = flattened(config.to_dict()).items()
    return sorted({own for path, own in fields if re.fullmatch(MEDIA_TOKEN_FIELD, leaf(path)) and type(own) is int})


def _peak_recorder(name: str, seen: list[tuple[float, str]]) -> Any:
    def record(module: Any, inputs: Any, output: Any) -> None:
        for value in (*inputs[:1], output[0] if isinstance(output, tuple) else output):
            if isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim == 3:
                seen.append((float(value.abs().max()), name))

    return record
