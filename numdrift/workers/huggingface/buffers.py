"""A model's buffers in every precision.

Loading computes rotary frequencies in float32, and constants such as Gemma's embedding scale in the checkpoint's dtype.
Casting those to float64 afterwards would keep their rounding error, so they are computed again.
"""

from __future__ import annotations

import contextlib
import copy
import traceback
from collections.abc import Iterator, Set
from typing import Any

import torch

from numdrift.workers.huggingface.arithmetic import HALF_DTYPES, default_float64, torch_dtype, widened
from numdrift.workers.huggingface.old_releases import DTYPE_ARGUMENT, IS_TRANSFORMERS_4
from numdrift.workers.huggingface.twin import Slots, without_weights

MAX_ROUNDING = 2**-6  # a recomputed value that differs by more than this is not the same constant


def _computed_buffers(model: Any) -> Iterator[tuple[Any, str, str]]:
    """Each float buffer that is not in the checkpoint: its module, its name there, and its full name."""
    for prefix, module in model.named_modules():
        for name, value in list(module.named_buffers(recurse=False)):
            if name in module._non_persistent_buffers_set and value.is_floating_point():
                yield module, name, f"{prefix}.{name}".removeprefix(".")


def _in_float64() -> contextlib.AbstractContextManager:
    return widened(torch.float64, keeps_half_casts=True)


def _initialize_buffers(skeleton: Any) -> None:
    for module, name, _ in _computed_buffers(skeleton):
        setattr(module, name, torch.full(getattr(module, name).shape, torch.nan, dtype=torch.float64))
    for module in skeleton.modules():
        module._is_hf_initialized = not module._non_persistent_buffers_set
    with _in_float64():
        skeleton.initialize_weights()


class Buffers:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.loaded: dict[str, torch.Tensor] = dict(model.named_buffers(remove_duplicate=False))
        self.exact: dict[str, torch.Tensor] = {}
        self.in_models_dtype: set[str] = set()
        if any(_computed_buffers(model)):
            try:
                self._recompute()
            except Exception:  # some custom models cannot be built without weights; their buffers are only cast
                traceback.print_exc()

    def _recompute(self) -> None:
        """On a copy of the model that has no weights, as transformers does when it loads a model."""
        config = copy.deepcopy(self.model.config)
        # A model with several towers builds each in its own dtype.
        setattr(config.get_text_config(), DTYPE_ARGUMENT, torch.float64)
        with default_float64(), torch.device("meta"), without_weights():
            skeleton = type(self.model)(config)
        self.in_models_dtype = {name for name, value in skeleton.named_buffers() if value.dtype == torch.float64}
        # A constant that is in half precision in every dtype is like a weight: the model was trained with that value.
        always_half = {name for name, value in skeleton.named_buffers() if value.dtype in HALF_DTYPES}
        if IS_TRANSFORMERS_4:  # it computes buffers only in the constructors
            with without_weights(), _in_float64():
                skeleton = type(self.model)(config)
        else:
            _initialize_buffers(skeleton)
        for module, name, path in _computed_buffers(skeleton):
            if path in always_half:
                continue
            with contextlib.suppress(KeyError, RuntimeError):
                if torch.allclose(getattr(module, name), self.loaded[path].double(), MAX_ROUNDING, 1e-7):
                    self.exact[path] = getattr(module, name)

    def slots(self, precision: str, device: str, float32_modules: Set[str] = frozenset()) -> Slots:
        """The buffers as they would be in a model that was loaded in `precision`."""
        found: Slots = {}
        for path, value in self.loaded.items():
            if precision == "float64" and value.is_floating_point():
                value = self.exact.get(path, value).double()
            elif path in self.in_models_dtype:
                stays_float32 = float32_modules & set(path.split("."))
                value = self.exact.get(path, value).to(torch.float32 if stays_float32 else torch_dtype(precision))
            owner, _, name = path.rpartition(".")
            found.setdefault(self.model.get_submodule(owner), {})[name] = value.to(device)
        return found
