"""Change only the kernel behind every linear layer, and follow the divergence to the final vector."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from numdrift.protocol.inputs import Input
from numdrift.workers.kernels.linears import as_function, in_groups, split_k
from numdrift.workers.tracing.recording import Inspectable
from numdrift.workers.tracing.stages import StageMap, Tap, first_of, tapped, with_first

PINNED_ROWS = 16
SPLITS = 4
Product = Callable[[Any, torch.Tensor], torch.Tensor]  # module, rows


def _run(engine: Inspectable, stages: StageMap, texts: list[Input], product: Product) -> list[list[torch.Tensor]]:
    """For each text, alone: its states after every block, then its vector."""

    def replace(module: Any, inputs: tuple, output: Any) -> Any:
        rows = inputs[0].reshape(-1, inputs[0].shape[-1])
        return with_first(output, product(module, rows).reshape(first_of(output).shape))

    found = []
    for text in texts:
        seen: dict[str, list[torch.Tensor]] = defaultdict(list)

        def visit(tap: Tap, _: int, value: torch.Tensor, seen: dict = seen) -> None:
            seen[tap.stage].append(value.reshape(-1, value.shape[-1]).to("cpu", torch.float64, copy=True))

        with contextlib.ExitStack() as hooks:
            for module in (module for tap in stages.taps if tap.is_linear for module in tap.modules):
                hooks.enter_context(module.register_forward_hook(replace))
            blocks = [tap for tap in stages.taps if tap.stage.endswith(".output")]
            hooks.enter_context(tapped(blocks, visit, split_residual=engine.settings["packed"]))
            vector = torch.from_numpy(engine.embed([text]).vectors).double()
        found.append([*(torch.cat(chunks) for chunks in seen.values()), vector])
    return found


def _divergence(one: list[list[torch.Tensor]], other: list[list[torch.Tensor]]) -> list[list[float]]:
    """(texts, depth): the root mean square over tokens of each token's relative difference."""
    return [
        [float(((a - b).norm(dim=-1) / b.norm(dim=-1)).square().mean().sqrt()) for a, b in zip(first, second)]
        for first, second in zip(one, other)
    ]


def experiments(engine: Inspectable, stages: StageMap, texts: list[Input], row_counts: list[int]) -> dict[str, Any]:
    """`row_counts` holds one count for each kernel class; the last is the one that a large batch gets."""

    def shaped(group: int, shape: int) -> list[list[torch.Tensor]]:
        return _run(engine, stages, texts, lambda module, rows: in_groups(as_function(module), rows, group, shape))

    *others, usual = row_counts
    base = shaped(usual, usual)
    real = {count: _divergence(shaped(count, count), base) for count in others}
    worst = max(real, key=lambda count: max(text[-1] for text in real[count]))
    pinned = _divergence(*(shaped(min(count, PINNED_ROWS), PINNED_ROWS) for count in (worst, usual)))
    narrow = torch.float16 if engine.settings["dtype"] == "float16" else torch.bfloat16

    def split(parts: int) -> list[list[torch.Tensor]]:
        return _run(engine, stages, texts, lambda module, rows: split_k(module, rows, parts, narrow))

    return {
        "rows": [worst, usual],
        "real": real[worst],
        "pinned": pinned,
        "pinned_rows": PINNED_ROWS,
        "emulated": _divergence(split(SPLITS), split(1)),
        "emulated_dtype": str(narrow).removeprefix("torch."),
    }
