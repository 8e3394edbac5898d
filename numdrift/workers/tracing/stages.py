"""Which modules of a transformers or vLLM model are which stage, where they have the usual names."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from numdrift.protocol.architecture import POST_NORM, PRE_NORM, BlockLayout

LINEAR_STAGES = ("attention.qkv", "attention.out", "mlp.up", "mlp.down")


@dataclass(frozen=True)
class Tap:
    stage: str
    modules: tuple[Any, ...]
    side: str  # the stage's value is these modules' "in" or "out"

    @property
    def is_linear(self) -> bool:
        return self.stage.endswith(LINEAR_STAGES)


@dataclass
class StageMap:
    root: Any
    taps: list[Tap]  # in the order in which they run
    blocks_prefix: str


def map_stages(root: Any) -> StageMap:
    lists = [(name, module) for name, module in root.named_modules() if isinstance(module, torch.nn.ModuleList)]
    lists = [item for item in lists if "language_model" in item[0]] or lists  # text never reaches a vision tower
    prefix, blocks = max(lists, key=lambda item: len(list(item[1].modules())))
    layout = next((own for own in (PRE_NORM, POST_NORM) if all(_has(block, own) for block in blocks)), {})
    taps = [Tap("embeddings", (blocks[0],), "in")]
    for index, block in enumerate(blocks):
        taps += [Tap(f"layers.{index}.{name}", _find(block, options), side) for name, (side, options) in layout.items()]
        taps.append(Tap(f"layers.{index}.output", (block,), "out"))
    if layout is PRE_NORM and (norm := _find(root.get_submodule(prefix.rpartition(".")[0]), [["norm"], ["ln_f"]])):
        taps.append(Tap("final_norm", norm, "out"))
    return StageMap(root, taps, prefix + ".")


def _has(block: Any, layout: BlockLayout) -> bool:
    """With further norms, the same names mean other steps."""
    found = [_find(block, options) for _, options in layout.values()]
    norms = [child for child in block.children() if "Norm" in type(child).__name__]
    return all(found) and all((norm,) in found for norm in norms)


def _find(owner: Any, options: list[list[str]]) -> tuple[Any, ...]:
    for paths in options:
        with contextlib.suppress(AttributeError):
            return tuple(owner.get_submodule(path) for path in paths)
    return ()


def first_of(output: Any) -> torch.Tensor:
    return output[0] if isinstance(output, (tuple, list)) else output


def with_first(output: Any, value: torch.Tensor) -> Any:
    return (value, *output[1:]) if isinstance(output, (tuple, list)) else value


Visit = Callable[[Tap, int, torch.Tensor], None]


@contextlib.contextmanager
def tapped(
    taps: list[Tap], visit: Visit, split_residual: bool = False, within: Callable = contextlib.nullcontext
) -> Iterator[None]:
    """Call `visit(tap, part, value)` at every tap.

    With `split_residual`, a block returns its update and the residual apart, as vLLM's decoders do.
    Each hook runs `within` that context.
    """

    def before(tap: Tap, part: int) -> Callable:
        def hook(_: Any, args: tuple, kwargs: dict) -> None:
            with within():
                if (value := states_among(args, kwargs)) is not None:
                    visit(tap, part, value)

        return hook

    def after(tap: Tap, part: int) -> Callable:
        def hook(_: Any, __: Any, output: Any) -> None:
            value, *rest = output if isinstance(output, (tuple, list)) else [output]
            is_split = split_residual and tap.stage.endswith(".output") and rest and _is_states(rest[0])
            with within():
                visit(tap, part, value.float() + rest[0].float() if is_split else value)

        return hook

    with contextlib.ExitStack() as hooks:
        for tap in taps:
            for part, module in enumerate(tap.modules):
                if tap.side == "in":
                    hooks.enter_context(module.register_forward_pre_hook(before(tap, part), with_kwargs=True))
                else:
                    hooks.enter_context(module.register_forward_hook(after(tap, part)))
        yield


def states_among(args: tuple, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Argument order differs between engines and releases, but the states are the first float matrix."""
    return next(filter(_is_states, (kwargs.get("hidden_states"), *args, *kwargs.values())), None)


def _is_states(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim >= 2
