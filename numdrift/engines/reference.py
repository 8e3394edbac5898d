"""The reference: numdrift's own pinned transformers, in float64 for the truth and in a dtype for its floor."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from numdrift.engines import pool
from numdrift.inputs.model import Model
from numdrift.measure.errors import is_broken, relative_error
from numdrift.measure.floor import floor_by_length
from numdrift.protocol.channel import Message, unpack_rows
from numdrift.protocol.machine import gpus, processor, versions
from numdrift.protocol.recipe import Recipe
from numdrift.records.captures import load_message, save_message
from numdrift.records.errors import EngineError, InputError
from numdrift.records.files import PACKAGE, cache_folder, digest

SAMPLE = 1000
KERNEL_VARIABLES = ("ONEDNN_", "DNNL_", "MKL_", "OMP_", "ATEN_", "CUDA_", "CUBLAS", "NVIDIA_TF32", "TORCH_")


class Reference:
    def __init__(self, model: Model, recipe: Recipe, logs: Path) -> None:
        self.model, self.recipe = model, recipe
        env = {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0", "NVIDIA_TF32_OVERRIDE": "0"}
        self.launch = pool.Launch("huggingface.reference", sys.executable, env, logs / "reference.log")
        self.remembered: dict[str, Message] = {}
        self.sampled_truths: dict[str, np.ndarray] = {}

    def call(self, op: str, **arguments: Any) -> Message:
        try:
            load = {"source": asdict(self.model.source)}
            return pool.call(self.launch, self.model.identity, load, op, **arguments)
        except EngineError as error:
            raise InputError(f"The reference cannot run {self.model.source.name}: {error}") from None

    def cached(self, op: str, **arguments: Any) -> Message:
        """Like `call`, but kept on disk for any later run with the same weights, code and hardware."""
        key = digest(_platform(), asdict(self.model.source), self.model.identity, op, arguments)
        path = cache_folder() / "reference" / f"{key}.safetensors"
        if key not in self.remembered:
            try:
                self.remembered[key] = load_message(path)
            except InputError:
                self.remembered[key] = self.call(op, **arguments)
                with contextlib.suppress(InputError):  # a cache that cannot be written only costs time
                    save_message(path, self.remembered[key])
        return self.remembered[key]

    @property
    def facts(self) -> dict[str, Any]:
        return self.cached("describe").body

    @property
    def max_length(self) -> int:
        return int(self.recipe.max_length or self.facts["max_length"])

    def _tokenized(self, texts: list[str]) -> dict[str, np.ndarray]:
        return self.cached("tokenize", **as_request([(self.recipe, text) for text in texts])).arrays

    def token_ids(self, texts: list[str]) -> list[np.ndarray]:
        return unpack_rows(self._tokenized(texts))

    def lengths(self, texts: list[str]) -> np.ndarray:
        return self._tokenized(texts)["token_counts"]

    def uncut_lengths(self, texts: list[str]) -> np.ndarray:
        return self._tokenized(texts)["full_lengths"]

    def device_for(self, device: str | None) -> str:
        """The candidate's kind of device where this machine has it."""
        return "cpu" if device == "cpu" else str(self.facts["device"])

    def vectors(self, texts: list[str], precision: str, device: str | None = None) -> np.ndarray:
        request = as_request([(self.recipe, text) for text in texts])
        reply = self.cached("embed", **request, precision=precision, device=self.device_for(device)).arrays
        if not reply["widths"].all():
            row = int(reply["widths"].argmin())
            raise InputError(f"Text {row} has no tokens, or more than the model has positions for. Remove or cut it.")
        return reply["values"].reshape(len(texts), -1)

    def _sample(self, texts: list[str]) -> np.ndarray:
        """The rows that get the slow precisions: all, or an even spread over the lengths."""
        if len(texts) <= SAMPLE:
            return np.arange(len(texts))
        by_length = np.argsort(self.lengths(texts), kind="stable")
        return np.sort(by_length[np.linspace(0, len(texts) - 1, SAMPLE).astype(int)])

    def truth(self, texts: list[str]) -> np.ndarray:
        rows = self._sample(texts)
        exact = self.vectors([texts[row] for row in rows], "float64")
        if len(rows) == len(texts):
            return exact
        if (key := digest(texts)) not in self.sampled_truths:
            whole = np.empty((len(texts), exact.shape[1]))
            rest = np.setdiff1d(np.arange(len(texts)), rows)
            for part in np.array_split(rest, -(-len(rest) // SAMPLE)):
                whole[part] = self.vectors([texts[row] for row in part], "float32")
                self.remembered.popitem()  # it is in `whole` now, and on disk
            whole[rows] = exact
            self.sampled_truths[key] = whole
        return self.sampled_truths[key]

    def floor(self, texts: list[str], precision: str, device: str | None = None) -> np.ndarray:
        rows, errors = self._sample(texts), np.full(len(texts), -1.0)
        vectors = self.vectors([texts[row] for row in rows], precision, device)
        errors[rows] = np.where(is_broken(vectors), np.nan, relative_error(vectors, self.truth(texts)[rows]))
        return floor_by_length(errors, self.lengths(texts), precision)


def as_request(jobs: list[tuple[Recipe, str]]) -> dict[str, Any]:
    """Jobs of (recipe, text) as the worker takes them, each recipe spelt out once."""
    numbers: dict[Recipe, int] = {}
    numbered = [(numbers.setdefault(recipe, len(numbers)), text) for recipe, text in jobs]
    return {"recipes": [vars(recipe) for recipe in numbers], "jobs": numbered}


@functools.cache
def _platform() -> str:
    """Everything besides the request that decides the reference's bits."""
    sources = sorted([*(PACKAGE / "workers" / "huggingface").glob("*.py"), *(PACKAGE / "protocol").glob("*.py")])
    return digest(
        [path.read_text("utf-8") for path in sources],
        versions("torch", "transformers", "tokenizers"),
        processor(),
        gpus(),
        {name: value for name, value in os.environ.items() if name.startswith(KERNEL_VARIABLES)},
    )
