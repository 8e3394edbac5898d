"""Which row counts give the same bits, and what else changes a product. Uses layer 0 and its real inputs."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import tempfile
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile

from numdrift.protocol.channel import PublicRefusal
from numdrift.protocol.inputs import Input
from numdrift.workers.kernels.linears import Linear, as_function, split_k, ulps, weights_of
from numdrift.workers.kernels.switches import under_switches
from numdrift.workers.tracing.recording import Inspectable
from numdrift.workers.tracing.stages import StageMap, Tap, tapped

EVERY_COUNT_UP_TO = 32
MOST_PROBES = 160
MOST_NAMED = 6  # runs of row counts whose kernel is profiled, besides the last
MATRIX_ROWS = 64
# Rounding the output to half precision hides most differences in the sum, so one row is not enough.
COMPARED_ROWS = 4
PRODUCT = re.compile(r"mm|gemm|gemv|linear|matmul|addmv", re.IGNORECASE)  # in the name of an operator


class RowCounts(NamedTuple):
    """A run of row counts that all give the same result."""

    first: int
    last: int
    signature: Hashable


def boundaries(signature: Callable[[int], Hashable], most: int) -> tuple[list[RowCounts], bool]:
    """The runs of row counts up to `most`, and whether each boundary was narrowed down to the row."""
    grid = {most, *range(1, min(most, EVERY_COUNT_UP_TO) + 1)}
    for power in range(5, most.bit_length()):  # 32, 48, 64, 96, ...
        grid.update(count for count in (2**power, 3 * 2 ** (power - 1)) if count < most)
    seen = {count: signature(count) for count in sorted(grid)}
    while True:
        counts = sorted(seen)
        gaps = [(a + b) // 2 for a, b in zip(counts, counts[1:]) if seen[a] != seen[b] and b - a > 1]
        if not gaps or len(seen) >= MOST_PROBES:
            break
        seen.update((count, signature(count)) for count in gaps)
    runs: list[RowCounts] = []
    for count in counts:
        if runs and runs[-1].signature == seen[count]:
            runs[-1] = runs[-1]._replace(last=count)
        else:
            runs.append(RowCounts(count, count, seen[count]))
    return runs, not gaps


def _bits(values: torch.Tensor) -> bytes:
    return values.float().cpu().numpy().tobytes()


def _classes(linear: Linear, rows: torch.Tensor, exact: torch.Tensor, most: int) -> list[dict[str, Any]]:
    def first_rows(count: int) -> torch.Tensor:
        return torch.stack([linear(rows[start : start + count])[0] for start in range(COMPARED_ROWS)])

    outputs = functools.cache(first_rows)
    runs, is_exact = boundaries(lambda count: _bits(outputs(count)), most)
    numbers: dict[Hashable, int] = {}
    found = []
    for index, (first, last, bits) in enumerate(runs):
        named = index < MOST_NAMED or index == len(runs) - 1
        found.append(
            {
                "first_rows": first,
                "last_rows": last,
                "class": numbers.setdefault(bits, len(numbers)),
                "ulps": ulps(outputs(first), exact[:COMPARED_ROWS], rows.dtype),
                "kernel": kernel_name(functools.partial(linear, rows[:last]), rows.is_cuda) if named else "",
                "boundaries_exact": is_exact,
            }
        )
    return found


def _real_inputs(engine: Inspectable, taps: list[Tap], texts: list[Input], count: int) -> dict[str, torch.Tensor]:
    seen: dict[str, list[torch.Tensor]] = {tap.stage: [] for tap in taps}

    def visit(tap: Tap, _: int, value: torch.Tensor) -> None:
        flat = value.reshape(-1, value.shape[-1])
        seen[tap.stage] += [flat[place].clone() for place in engine.current_rows().values()]

    with tapped([Tap(tap.stage, tap.modules[:1], "in") for tap in taps], visit):
        engine.embed(texts)
    if not all(seen.values()):
        raise PublicRefusal(
            "the engine skips forward hooks, so its linear layers cannot be probed. Set `enforce_eager=true`."
        )
    joined = {stage: torch.cat(parts) for stage, parts in seen.items()}
    return {stage: rows[torch.arange(count) % len(rows)] for stage, rows in joined.items()}


def survey(engine: Inspectable, stages: StageMap, texts: list[Input], most: int) -> dict[str, list[dict[str, Any]]]:
    taps = [tap for tap in stages.taps if tap.is_linear and tap.stage.startswith("layers.0.")]
    if not taps:
        raise PublicRefusal("this model's linear layers do not have the usual names, those of Llama, GPT-2 or BERT.")
    inputs = _real_inputs(engine, taps, texts, max(most + COMPARED_ROWS, 2 * MATRIX_ROWS))
    classes, factors = [], []
    with torch.inference_mode():
        for tap in taps:
            rows, name = inputs[tap.stage], tap.stage.removeprefix("layers.0.")
            weight, bias = weights_of(tap.modules[0], rows)
            exact = functional.linear(
                rows[:MATRIX_ROWS].double(), weight.double(), None if bias is None else bias.double()
            )
            paths: dict[str, Linear] = {"transformers": as_function(tap.modules[0])}
            if engine.settings["packed"]:
                paths = {
                    "vLLM": paths["transformers"],
                    "transformers": functools.partial(functional.linear, weight=weight, bias=bias),
                }
            for path, linear in paths.items():
                common = {"stage": name, "path": path, "shape": f"{weight.shape[1]} to {weight.shape[0]}"}
                classes += [{**common, **found} for found in _classes(linear, rows, exact, most)]
            factors += [{"stage": name, **found} for found in _factors(tap, rows[:MATRIX_ROWS], exact)]
    return {"classes": classes, "factors": factors}


def _factor(
    name: str,
    before: torch.Tensor,
    after: torch.Tensor | None,
    exact: torch.Tensor,
    emulated: torch.dtype | None = None,
) -> dict[str, Any]:
    """A row of the table. `after` is None if the factor could not be tried. `emulated` is an emulation's dtype."""
    row = {"factor": name, "emulated": bool(emulated), "changed": None, "ulps_before": None, "ulps_after": None}
    if after is None:
        return row
    dtype = emulated or before.dtype
    changed = float((before != after).float().mean())
    return {
        **row,
        "changed": changed,
        "ulps_before": ulps(before, exact, dtype),
        "ulps_after": ulps(after, exact, dtype),
    }


def _fused_sizes(tap: Tap, weights: list[torch.Tensor]) -> list[int]:
    """The widths of the layers that this one is made of, or could be split into."""
    if len(weights) > 1:
        return [len(weight) for weight in weights]
    if declared := getattr(tap.modules[0], "output_sizes", None):
        return declared
    return [len(weights[0]) // 3] * 3 if tap.stage.endswith("qkv") else []


def _factors(tap: Tap, rows: torch.Tensor, exact: torch.Tensor) -> Iterator[dict[str, Any]]:
    """What else changes the bits of this layer's product, at a fixed number of rows."""
    module = tap.modules[0]
    linear, shift = as_function(module), MATRIX_ROWS // 2 + 1
    yield _factor("row position", linear(rows), linear(rows.roll(shift, 0)).roll(-shift, 0), exact)

    weights = [weights_of(part, rows)[0] for part in tap.modules]
    fused, sizes = torch.cat(weights), _fused_sizes(tap, weights)
    exact_without_bias = functional.linear(rows.double(), fused.double())
    if len(sizes) > 1:
        separate = torch.cat([functional.linear(rows, weight) for weight in fused.split(sizes)], 1)
        yield _factor("fused against separate", separate, functional.linear(rows, fused), exact_without_bias)

    if not tap.stage.endswith("mlp.down"):  # the rest is tried only on the longest sums
        return
    for name, product in under_switches(rows, fused).items():
        yield _factor(name, functional.linear(rows, fused), product, exact_without_bias)
    narrow = torch.bfloat16 if rows.dtype == torch.float32 else rows.dtype
    label = str(narrow).removeprefix("torch.")
    blocks = min(64, max(2, rows.shape[1] // 16))
    whole = split_k(module, rows, 1, narrow)
    yield _factor(f"split-K in 4, {label} partial sums", whole, split_k(module, rows, 4, narrow), exact, narrow)
    yield _factor(f"{label} accumulator, {blocks} blocks", whole, split_k(module, rows, blocks, narrow), exact, narrow)


@contextlib.contextmanager
def _printed() -> Iterator[list[str]]:
    """What native libraries write to standard output."""
    text: list[str] = []
    flush, saved = ctypes.CDLL(None).fflush, os.dup(1)
    with tempfile.TemporaryFile() as file:
        flush(None)
        os.dup2(file.fileno(), 1)
        try:
            yield text
        finally:
            flush(None)
            os.dup2(saved, 1)
            os.close(saved)
            file.seek(0)
            text.append(file.read().decode(errors="replace"))


def kernel_name(call: Callable[[], object], on_gpu: bool) -> str:
    """On CUDA the kernels; on a CPU the operator, then the library and primitive where they announce themselves."""
    call()
    with _printed() as printed, contextlib.ExitStack() as stack:
        if not on_gpu and torch.backends.mkl.is_available():
            stack.enter_context(torch.backends.mkl.verbose(1))
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
        trace = stack.enter_context(profile(activities=activities))
        call()
        if on_gpu:
            torch.cuda.synchronize()
    events = trace.events()
    if on_gpu:
        kernels = [event.name[:120] for event in events if event.device_type == torch.autograd.DeviceType.CUDA]
        return " + ".join(dict.fromkeys(kernels)) or "no kernel seen by the profiler"
    operators = [event.name for event in events if PRODUCT.search(event.name)]
    # oneDNN prints only if ONEDNN_VERBOSE was set at start-up, which also reaches the copy inside vLLM.
    onednn = re.findall(r"exec,cpu,(matmul|inner_product),([^,]+),", printed[0])
    mkl = re.findall(r"MKL_VERBOSE (\w*GEM\w*)\(", printed[0])
    libraries = [f"oneDNN {kind} {name}" for kind, name in onednn] + [f"MKL {name}" for name in mkl]
    return (
        f"{operators[-1] if operators else 'unknown operator'}:"
        f" {', '.join(dict.fromkeys(libraries)) or 'no library reported'}"
    )
