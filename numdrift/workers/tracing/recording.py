"""Record the chosen texts at every stage while the whole batch runs. Only one layer is ever held in memory."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Input
from numdrift.workers.tracing.stages import StageMap, Tap, first_of, map_stages, tapped

PROBE_ROWS = 4


class Inspectable(Protocol):
    """What an engine must offer to be traced."""

    settings: dict[str, Any]

    def network(self) -> Any: ...

    def embed(self, texts: list[Input]) -> Capture: ...

    def decode(self, texts: list[Input], new_tokens: int) -> Capture:
        """The logits after that many greedy tokens, which the capture's token ids include."""

    def current_rows(self) -> dict[int, slice]:
        """Where each text lies on the flattened token axis of the batch that is running."""


def record(
    engine: Inspectable, family: str, texts: list[Input], keep: list[int], folder: Path, new_tokens: int = 0
) -> tuple[Capture, dict]:
    """With `new_tokens`, a generator also decodes that many, and its vectors are the logits after the last."""
    if ranks := getattr(engine, "ranks", None):
        recorder = ranks.recording(family, keep, folder)
    else:
        recorder = recording(engine.network(), engine.current_rows, engine.settings["packed"], family, keep, folder)
    with recorder as report:
        capture = engine.decode(texts, new_tokens) if new_tokens else engine.embed(texts)
    return capture, report


@contextlib.contextmanager
def recording(
    network: Any,
    current_rows: Callable[[], dict[int, slice]],
    is_packed: bool,
    family: str,
    keep: list[int],
    folder: Path,
    left_out: tuple[str, ...] = (),
) -> Iterator[dict[str, Any]]:
    """Yields a report that is filled at the end. `left_out` are the endings of stages that are not recorded."""
    stages = map_stages(network, family)
    taps = [tap for tap in stages.taps if not tap.stage.endswith(left_out)]
    report: dict[str, Any] = {"detailed": stages.detailed, "left_out": list(left_out)}
    held: dict[str, list[torch.Tensor]] = defaultdict(list)
    seen: dict[str, dict[int, list[int]]] = {"token_ids": defaultdict(list), "positions": defaultdict(list)}
    counts: dict[str, int] = dict.fromkeys((tap.stage for tap in taps), 0)
    written = 0

    def kept(flat: torch.Tensor) -> dict[int, torch.Tensor]:
        # Copied at once: engines overwrite these tensors in place.
        return {row: flat[place].to("cpu", copy=True) for row, place in current_rows().items() if row in keep}

    def visit(tap: Tap, part: int, value: torch.Tensor) -> None:
        nonlocal written
        for row, tokens in kept(value.reshape(-1, value.shape[-1])).items():
            held[f"{row}/{tap.stage}"].append(tokens)
            if part == 0:
                counts[tap.stage] += len(tokens)
        if tap.ends_a_file and held:
            name = f"{written:06d}-{tap.stage.removesuffix('.output')}.safetensors"
            save_file({key: torch.cat(parts, -1) for key, parts in held.items()}, folder / name)
            held.clear()
            written += 1

    def note(kind: str, values: Any) -> None:
        if isinstance(values, torch.Tensor):
            for row, tokens in kept(values.reshape(-1)).items():
                seen[kind][row] += tokens.tolist()

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(tapped(taps, visit, split_residual=is_packed))
        if stages.token_table is not None:
            hooks.enter_context(stages.token_table.register_forward_pre_hook(lambda _, x: note("token_ids", x[0])))
        hooks.enter_context(
            stages.root.register_forward_pre_hook(
                lambda _, __, k: note("positions", k.get("positions")), with_kwargs=True
            )
        )
        yield report
    report.update({kind: [rows.get(row) for row in keep] for kind, rows in seen.items()}, tokens_by_stage=counts)


class Recording:
    """Reads one text's value at one stage, joining the chunks that the engine split the text into."""

    def __init__(self, folder: Path) -> None:
        self.files: dict[str, list[Path]] = defaultdict(list)
        for path in sorted(folder.glob("*.safetensors")):
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    self.files[key].append(path)

    def has(self, row: int, stage: str) -> bool:
        return f"{row}/{stage}" in self.files

    def read(self, row: int, stage: str) -> torch.Tensor:
        key, chunks = f"{row}/{stage}", []
        for path in self.files[key]:
            with safe_open(path, "pt") as file:
                chunks.append(file.get_tensor(key))
        return torch.cat(chunks)


def input_width(linear: Any) -> int:
    return int(next(getattr(linear, n) for n in ("in_features", "input_size", "nx") if hasattr(linear, n)))


def output_width(linear: Any) -> int:
    return int(next(getattr(linear, n) for n in ("out_features", "output_size", "nf") if hasattr(linear, n)))


def fixed_probe(*shape: int) -> torch.Tensor:
    """The same pseudo-random signs under every torch version."""
    index = torch.arange(int(torch.tensor(shape).prod()), dtype=torch.int64)
    return ((index * index * 2654435761 + index * 40503) % 1000003 % 2 * 2 - 1).reshape(shape).float()


def fingerprint(tap: Tap, like: torch.Tensor) -> torch.Tensor | None:
    """A linear layer is identified by its output for a fixed input, since engines fuse and repack its weights."""
    if tap.is_linear:
        probe = fixed_probe(PROBE_ROWS, input_width(tap.modules[0])).to(like)
        return torch.cat([first_of(module.forward(probe)) for module in tap.modules], -1).float().cpu().flatten()
    if tap.stage.endswith("norm"):
        return torch.cat([value.float().cpu().flatten() for _, value in sorted(tap.modules[0].named_parameters())])
    return None


def table_fingerprints(stages: StageMap) -> dict[str, torch.Tensor]:
    """One number for each row of each embedding table."""
    found = {}
    for name, value in stages.root.named_parameters():
        table = name.split(".")[-2]
        if not name.startswith(stages.blocks_prefix) and ("embed" in name or table in ("wte", "wpe")):
            signs = fixed_probe(value.shape[-1]).to(value.device)
            chunks = [value.float()] if value.ndim == 1 else [rows.float() @ signs for rows in value.split(4096)]
            found[f"embeddings/{table}.{name.rpartition('.')[2]}"] = torch.cat(chunks).cpu()
    return found
