"""Transformers in bfloat16 with one of several kernels, and perhaps a fault of a given size. It uses no numdrift."""

from __future__ import annotations

import contextlib
import copy
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

# The last two round in a way that is itself a bias.
KERNELS = ("eager", "sdpa", "math", "autocast", "cast after loading", "truncating")
LISTED = ("one module", "one module", "one module", "every layer", "attention scale", "config", "temperature")
UNLISTED = ("some channels", "noise in a matrix", "a constant added")
BATCH = 16


@dataclass(frozen=True)
class Fault:
    kind: str
    names: tuple[str, ...]  # the modules that it is in, or the config's field
    slot: str  # what a right cause is about
    seed: int


def _leaves(model: Any) -> list[str]:
    kinds = (torch.nn.Linear, torch.nn.Embedding)
    found = (
        name for name, own in model.base_model.named_modules() if isinstance(own, kinds) or "Norm" in type(own).__name__
    )
    return [name for name in found if not name.startswith("pooler")]


def draw_fault(model: Any, kind: str, draw: random.Random) -> Fault:
    leaves, seed = _leaves(model), draw.randrange(2**31)
    if kind == "config":
        field = draw.choice(
            [name for name in ("rope_theta", "rms_norm_eps", "layer_norm_eps") if name in str(model.config)]
        )
        return Fault(kind, (field,), field, seed)
    if kind == "temperature":
        return Fault(kind, (), "temperature", seed)
    if kind == "attention scale":
        leaves = [
            name
            for name in leaves
            if re.search(r"(q_norm|query)$" if any("q_norm" in own for own in leaves) else r"(q_proj|query)$", name)
        ]
    elif kind in UNLISTED:
        leaves = [name for name in leaves if isinstance(model.base_model.get_submodule(name), torch.nn.Linear)]
    name = draw.choice(leaves)
    if kind not in ("every layer", "attention scale"):
        return Fault(kind, (name,), name, seed)
    pattern = re.sub(r"\.\d+\.", ".*.", name)
    return Fault(kind, tuple(own for own in leaves if re.sub(r"\.\d+\.", ".*.", own) == pattern), pattern, seed)


class Engine:
    """Gives a generator's logprobs of all tokens but the first, or an encoder's normalized mean."""

    def __init__(self, folder: str, is_generator: bool, kernel: str, dtype: str = "bfloat16") -> None:
        loader = transformers.AutoModelForCausalLM if is_generator else transformers.AutoModel
        self.is_generator, self.kernel, self.temperature = is_generator, kernel, 1.0
        loaded = "float32" if kernel in ("autocast", "cast after loading") else dtype
        attention = "eager" if kernel == "eager" else "sdpa"
        self.model = loader.from_pretrained(folder, dtype=loaded, attn_implementation=attention)
        if kernel == "cast after loading":  # which rounds the rotary frequencies too
            self.model.to(torch.bfloat16)
        if kernel == "truncating":
            for module in (own for own in self.model.base_model.modules() if isinstance(own, torch.nn.Linear)):
                _in_float32(module, lambda own: (own.view(torch.int32) & -(1 << 16)).view(torch.float32))

    @contextlib.contextmanager
    def with_fault(self, fault: Fault, amount: float) -> Iterator[Engine]:
        faulty = copy.copy(self)
        with contextlib.ExitStack() as undo:
            if fault.kind == "temperature":
                faulty.temperature = 1 + amount
            elif fault.kind == "config":
                _misread(self.model, fault.names[0], amount, undo)
            else:
                for module in map(self.model.base_model.get_submodule, fault.names):
                    _plant(module, fault, amount)
                    undo.callback(delattr, module, "forward")
            yield faulty

    @torch.no_grad()
    def __call__(self, rows: list[list[int]]) -> list[np.ndarray]:
        order, found = sorted(range(len(rows)), key=lambda row: len(rows[row])), {}
        with contextlib.ExitStack() as stack:
            if self.kernel == "math":
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            stack.enter_context(torch.autocast("cpu", torch.bfloat16, enabled=self.kernel == "autocast"))
            for some in (order[first : first + BATCH] for first in range(0, len(rows), BATCH)):
                found.update(zip(some, self._batch([rows[row] for row in some])))
        return [found[row].double().numpy() for row in range(len(rows))]

    def _batch(self, rows: list[list[int]]) -> list[torch.Tensor]:
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True)
        mask = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
        outputs = [own[: len(row)].float() for own, row in zip(self.model(ids, attention_mask=mask.long())[0], rows)]
        if not self.is_generator:
            return [torch.nn.functional.normalize(own.mean(0), dim=0) for own in outputs]
        return [
            (own[:-1] / self.temperature).log_softmax(1)[range(len(row) - 1), row[1:]]
            for own, row in zip(outputs, rows)
        ]


def _in_float32(module: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """As inside a kernel, before the result is rounded. Afterwards a small change would be rounded away."""
    wide, dtype = copy.deepcopy(module).float(), module.weight.dtype
    module.forward = lambda given: change(wide(given.float() if given.is_floating_point() else given)).to(dtype)
    return wide


def _plant(module: Any, fault: Fault, amount: float) -> None:
    draw = torch.Generator().manual_seed(fault.seed)
    if fault.kind == "noise in a matrix":
        weight = _in_float32(module, lambda own: own).weight.data
        weight += amount * weight.std() * torch.randn(weight.shape, generator=draw)
    elif fault.kind == "a constant added":
        constant = amount * torch.randn(module.out_features, generator=draw)
        _in_float32(module, lambda own: own + constant)
    elif fault.kind == "some channels":
        factors = 1 + amount * (torch.arange(module.out_features) * 4 // module.out_features == fault.seed % 4)
        _in_float32(module, lambda own: own * factors)
    else:
        _in_float32(module, lambda own: own * (1 + amount))


def _misread(model: Any, field: str, amount: float, undo: contextlib.ExitStack) -> None:
    for module in model.modules():
        for name in ("inv_freq",) if field == "rope_theta" else ("variance_epsilon", "eps"):
            if (own := getattr(module, name, None)) is None:
                continue
            undo.callback(setattr, module, name, own)
            if field == "rope_theta":
                setattr(module, name, own * torch.exp(-amount * torch.arange(len(own)) / len(own)))
            else:
                setattr(module, name, own + abs(amount) * 1e-3)


def distance(one: list[np.ndarray], other: list[np.ndarray], is_generator: bool) -> float:
    gaps = [first - second for first, second in zip(one, other)]
    return float(np.abs(np.concatenate(gaps)).mean() if is_generator else np.linalg.norm(gaps, axis=1).mean())


def amount_for(
    exact: Engine, fault: Fault, rows: list[list[int]], wanted: float, plain: list[np.ndarray]
) -> float | None:
    """The amount of the fault that moves the outputs by `wanted` on average. None if no plausible amount does."""
    amount = 0.02 * (-1) ** fault.seed
    for _ in range(6):
        with exact.with_fault(fault, amount) as faulty:
            ratio = wanted / max(distance(faulty(rows), plain, exact.is_generator), 1e-12)
        if abs(ratio - 1) < 0.07:
            return amount
        if abs(amount) == 0.9 and ratio > 1:
            break
        amount = float(np.clip(amount * ratio, -0.9, 0.9))
    return None
