"""Which modules of a transformers or vLLM model are which stage."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from numdrift.protocol.architecture import FAMILIES, PRE_NORM, TOKEN_TABLES

LINEAR_STAGES = ("attention.qkv", "attention.out", "mlp.up", "mlp.down")


@dataclass(frozen=True)
class Tap:
    stage: str
    modules: tuple[Any, ...]
    side: str  # the stage's value is these modules' "in" or "out"

    @property
    def is_linear(self) -> bool:
        return self.stage.endswith(LINEAR_STAGES)

    @property
    def ends_a_file(self) -> bool:
        return self.stage.endswith(("embeddings", ".output", "final_norm"))


@dataclass
class StageMap:
    root: Any
    taps: list[Tap]  # in the order in which they run
    blocks_prefix: str
    detailed: bool  # False: block boundaries only

    @property
    def token_table(self) -> Any:
        return next((m for name, m in self.root.named_modules() if name.rpartition(".")[2] in TOKEN_TABLES), None)


def map_stages(root: Any, family: str) -> StageMap:
    lists = [(name, module) for name, module in root.named_modules() if isinstance(module, torch.nn.ModuleList)]
    lists = [item for item in lists if "language_model" in item[0]] or lists  # text never reaches a vision tower
    prefix, blocks = max(lists, key=lambda item: len(list(item[1].modules())))
    layout = FAMILIES.get(family, {})
    if not all(_find(blocks[0], options) for _, options in layout.values()):
        layout = {}
    taps = [Tap("embeddings", (blocks[0],), "in")]
    for index, block in enumerate(blocks):
        taps += [Tap(f"layers.{index}.{name}", _find(block, options), side) for name, (side, options) in layout.items()]
        taps.append(Tap(f"layers.{index}.output", (block,), "out"))
    if layout is PRE_NORM:
        taps.append(
            Tap("final_norm", _find(root.get_submodule(prefix.rpartition(".")[0]), [["norm"], ["ln_f"]]), "out")
        )
    return StageMap(root, taps, prefix + ".", bool(layout))


def _find(owner: Any, options: list[list[str]]) -> tuple[Any, ...]:
    for paths in options:
        with contextlib.suppress(AttributeError):
            return tuple(owner.get_submodule(path) for path in paths)
    return ()


def first_of(output: Any) -> torch.Tensor:
    return output[0] if isinstance(output, (tuple, list)) else output


def with_first(output: Any, value: torch.Tensor) -> Any:
    return (value, *output[1:]) if isinstance(output, (tuple, list)) else value


Visit = Callable[[Tap, int, torch.Tensor], "torch.Tensor | None"]


@contextlib.contextmanager
def tapped(taps: list[Tap], visit: Visit, split_residual: bool = False) -> Iterator[None]:
    """Call `visit(tap, part, value)` at every tap; what it returns replaces the value.

    With `split_residual`, a block returns its update and the residual apart, as vLLM's decoders do.
    """

    def before(tap: Tap, part: int) -> Callable:
        def hook(_: Any, args: tuple, kwargs: dict) -> Any:
            # Argument order differs between engines and releases, but the states are the first float matrix.
            value = next(v for v in (kwargs.get("hidden_states"), *args, *kwargs.values()) if _is_states(v))
            if (new := visit(tap, part, value)) is None:
                return None
            return tuple(new if a is value else a for a in args), {
                k: new if v is value else v for k, v in kwargs.items()
            }

        return hook

    def after(tap: Tap, part: int) -> Callable:
        def hook(_: Any, __: Any, output: Any) -> Any:
            value = first_of(output)
            if split_residual and tap.stage.endswith(".output") and isinstance(output, tuple) and _is_states(output[1]):
                value = value.float() + output[1].float()
            return None if (new := visit(tap, part, value)) is None else with_first(output, new)

        return hook

    with contextlib.ExitStack() as hooks:
        for tap in taps:
            for part, module in enumerate(tap.modules):
                if tap.side == "in":
                    hooks.enter_context(module.register_forward_pre_hook(before(tap, part), with_kwargs=True))
                else:
                    hooks.enter_context(module.register_forward_hook(after(tap, part)))
        yield


def _is_states(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim >= 2
