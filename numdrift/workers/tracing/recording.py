"""Record the chosen texts of an engine that numdrift runs, while the whole batch runs."""

from __future__ import annotations

import contextlib
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Input
from numdrift.workers.tracing.fingerprints import fixed_probe
from numdrift.workers.tracing.recorder import Recorder, eagerly
from numdrift.workers.tracing.stages import Tap, map_stages, tapped

MEGABYTES = 768
SKETCHED_TOKENS = 48
SKETCHED_DIRECTIONS = 16

Rows = Callable[[], "dict[int, slice]"]


class Inspectable(Protocol):
    """What an engine must offer to be traced."""

    settings: dict[str, Any]

    def network(self) -> Any: ...

    def embed(self, texts: list[Input]) -> Capture: ...

    def decode(self, texts: list[Input], new_tokens: int) -> Capture:
        """The logits after that many greedy tokens, which the capture's token ids include."""

    def current_rows(self) -> dict[int, slice]:
        """Where each text lies on the flattened token axis of the batch that is running."""


def recording_of(engine: Any, keep: list[int] | None, folder: Path) -> contextlib.AbstractContextManager:
    """Without rows to `keep`, the engine gets one text at a time."""
    if ranks := getattr(engine, "ranks", None):
        return ranks.recording(keep, folder)
    network = engine.network()
    sketches = Sketches(network, engine.current_rows, keep, engine.settings["packed"]) if keep else None
    return recording(network, folder / "0", sketches)


@contextlib.contextmanager
def recording(network: Any, file: Path, sketches: Sketches | None) -> Iterator[dict[str, Any]]:
    """Yields a report that is filled at the end. The `sketches` tell which rows are followed, and where they lie."""
    report: dict[str, Any] = {}
    keep = sketches.keep if sketches else [0]
    recorder = Recorder(megabytes=MEGABYTES)
    seen: dict[str, dict[int, list[int]]] = {"token_ids": defaultdict(list), "positions": defaultdict(list)}

    def forward(*args: Any, **kwargs: Any) -> Any:
        ids = kwargs.get("input_ids", args[0] if args else None)
        texts, length = [1, *(kwargs["inputs_embeds"].shape[:-1] if ids is None else ids.shape)][-2:]
        rows = sketches.current_rows() if sketches else {0: slice(None)}
        places = {row: range(texts * length)[place] for row, place in rows.items() if row in keep}
        recorder.begin((texts, length), places, list(rows))
        with _disable_current_modes():
            for kind, values in (("token_ids", ids), ("positions", kwargs.get("positions"))):
                if isinstance(values, torch.Tensor):
                    for row, span in places.items():
                        seen[kind][row] += values.reshape(-1)[span.start : span.stop].tolist()
        return own_forward(*args, **kwargs)

    own_forward = network.forward  # vLLM calls that of a model which it can compile without its hooks
    watching = sketches.watching() if sketches else contextlib.nullcontext()
    with mock.patch.object(network, "forward", forward), watching, eagerly(), recorder:
        yield report
    recorder.save(file)
    report.update({kind: [rows.get(row) for row in keep] for kind, rows in seen.items()})
    report.update(paths=[str(file)], tokens=[recorder.lengths.get(row, 0) for row in keep])
    if sketches:
        report["sketched"], report["sketches"] = sketches.taken(report["tokens"])


class Sketches:
    """What two engines' traces are compared by, which needs no reference: at each stage that has the usual names, some
    tokens' norms and random projections, which keep distances, and a checksum.
    """

    def __init__(
        self, network: Any, current_rows: Rows, keep: list[int], is_packed: bool, left_out: tuple[str, ...] = ()
    ) -> None:
        self.taps = [tap for tap in map_stages(network).taps if not tap.stage.endswith(left_out)]
        self.current_rows, self.keep, self.is_packed = current_rows, keep, is_packed
        self._parts: dict[tuple[int, str], list[torch.Tensor]] = defaultdict(list)
        self._sketches: dict[tuple[int, str], list[torch.Tensor]] = defaultdict(list)
        self._checksums: dict[tuple[int, str], int] = defaultdict(int)

    def watching(self) -> contextlib.AbstractContextManager:
        return tapped(self.taps, self._visit, self.is_packed, _disable_current_modes)

    def _visit(self, tap: Tap, part: int, value: torch.Tensor) -> None:
        flat = value.reshape(-1, value.shape[-1])
        for row, place in self.current_rows().items():
            if row in self.keep:
                self._parts[key := (row, tap.stage)].append(flat[place].to("cpu", copy=True))
                if part == len(tap.modules) - 1:
                    whole = torch.cat(self._parts.pop(key), -1)
                    self._checksums[key] = zlib.crc32(whole.float().numpy().tobytes(), self._checksums[key])
                    directions = fixed_probe(whole.shape[1], SKETCHED_DIRECTIONS).double() / SKETCHED_DIRECTIONS**0.5
                    whole = whole.double()
                    self._sketches[key].append(torch.cat([whole.norm(dim=1, keepdim=True), whole @ directions], 1))

    def taken(self, tokens: list[int]) -> tuple[list[str], dict[str, np.ndarray]]:
        """The stages that saw so many `tokens` of each row, and their sketches."""
        lengths, arrays = dict(zip(self.keep, tokens)), {}
        stages = [
            tap.stage
            for tap in self.taps
            if all(sum(map(len, self._sketches[row, tap.stage])) == length > 0 for row, length in lengths.items())
        ]
        for row, length in lengths.items() if stages else ():
            positions = np.unique(np.linspace(0, length - 1, SKETCHED_TOKENS).astype(np.int64))
            sketches = [torch.cat(self._sketches[row, stage]).float().numpy()[positions] for stage in stages]
            arrays[f"sketch/{row}"], arrays[f"positions/{row}"] = np.stack(sketches), positions
            arrays[f"checksums/{row}"] = np.array([self._checksums[row, stage] for stage in stages], np.int64)
        return stages, arrays
