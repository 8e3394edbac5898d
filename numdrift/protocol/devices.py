"""This machine, and every decision that depends on it: which build, which card, how much memory, which arithmetic.

A decision is a function of a description of the cards, so that it can be tested without one. run_all.py imports this
module before anything is installed, so it needs only the standard library.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib.metadata
import importlib.util
import json
import math
import os
import platform
import resource
import shutil
import subprocess
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

GB = 2**30
FIELDS = ("index", "uuid", "name", "driver_version", "memory.total", "memory.free")
CUDA_13_DRIVER = 580
CONTEXT = GB  # what a process takes on a card before it holds any tensor
WORKING_ROOM = 2 * GB  # activations, and vLLM's CUDA graphs
VLLM_SHARE = 0.92  # vLLM's default share of a card
KEPT_ON_HOST = GB  # of widened weights, which the reference keeps if the whole model fits
WEIGHTS_VARIABLE = "NUMDRIFT_REFERENCE_GB"
VALUES_A_TOKEN = 6  # that a pass of the reference holds at once, in units of its widest linear layer
LONGEST_BACKWARD = {"cpu": 2048, "cuda": 8192}  # tokens of one input; a backward pass holds a layer's values for all
FEWEST_AT_ONCE = 512  # tokens that the reference must have room for
LIBRARIES = GB  # of the host's memory, in a worker and in the notebook's kernel
WEIGHTS_SHARE = 0.6  # of a card's free memory, in which the reference keeps weights as they are stored
IDLE = 0.95  # the share of a card that is free if nobody uses it
SMALLEST_CPU_CACHE = 2**28
DEFAULT_NVCC = "/usr/local/cuda/bin/nvcc"
SHORTEST_CONTEXT = 4096  # numdrift lowers no context below this
# The extensions that decide which GEMM kernels a CPU gets.
KERNEL_FLAGS = ("avx2", "avx512f", "avx512_bf16", "avx512_fp16", "amx_bf16", "asimdhp", "bf16", "sve")


@dataclass(frozen=True)
class Card:
    index: str
    uuid: str
    name: str
    driver: str
    total: int  # bytes; 0 where the driver does not tell, as with MIG or unified memory
    free: int


@dataclass(frozen=True)
class ModelSize:
    layers: int
    layer_weights: int
    table_weights: int  # the token embeddings and the output head
    cache_values: int  # keys and values of one text of full length
    positions: int = 1  # that length
    widest: int = 1  # the most values that a linear layer inside a block gives for a token
    width: int = 1

    @property
    def weights(self) -> int:
        return self.layers * self.layer_weights + self.table_weights

    @property
    def cache_bytes(self) -> int:
        """Room for two texts of full length in float32."""
        return 2 * 4 * self.cache_values

    def engine_bytes(self, dtype: str | None, ranks: int = 1) -> int:
        """The least that an engine needs on each of its cards."""
        size = {"float64": 8, "float32": 4}.get(dtype or "", 2)
        return size * (self.weights + self.cache_values) // ranks + WORKING_ROOM

    def up_to(self, tokens: int) -> ModelSize:
        """The same model with a context of at most so many tokens."""
        kept = min(tokens, self.positions)
        return replace(self, cache_values=self.cache_values * kept // self.positions, positions=kept)

    def reference_bytes(self, tokens: int = FEWEST_AT_ONCE, value_bytes: int = 8) -> int:
        """The least that the reference needs where it computes: its largest matrix, and the longest text's values."""
        matrices = max(2 * (self.table_weights // 2), 3 * 4 * self.widest * self.width)  # as stored; being dequantized
        return matrices + max(tokens, FEWEST_AT_ONCE) * VALUES_A_TOKEN * self.widest * value_bytes + WORKING_ROOM // 2


def versions(*distributions: str) -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in distributions:
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return found


def processor() -> dict[str, Any]:
    """Without host or user names."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    flags = facts.get("flags", facts.get("Features", "")).split()
    return {
        "cpu": facts.get("model name", platform.machine()),
        "cpu_flags": [flag for flag in KERNEL_FLAGS if flag in flags],
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
    }


def memory_limit() -> int:
    """Bytes that this process may use: the machine's, a container's, or its own limit."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limit for limit in limits if limit > 0)


def installed_cards() -> list[Card]:
    """The cards and their free memory right now. Asking nvidia-smi takes no GPU memory."""
    query = ["nvidia-smi", f"--query-gpu={','.join(FIELDS)}", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=60) if shutil.which(query[0]) else None
    except (OSError, subprocess.TimeoutExpired):
        return []
    rows = [line.split(", ") for line in listing.stdout.splitlines()] if listing and not listing.returncode else []
    return [
        Card(row[0], row[1], row[2], row[3], _bytes(row[4]), _bytes(row[5])) for row in rows if len(row) == len(FIELDS)
    ]


def _bytes(mebibytes: str) -> int:
    return int(mebibytes) * 2**20 if mebibytes.isdecimal() else 0


def cards(env: Mapping[str, str] | None = None) -> list[Card]:
    """The cards that a process with these extra variables may use, in the order that it sees them."""
    found, visible = installed_cards(), {**os.environ, **(env or {})}.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not found:
        return found
    chosen = []
    for name in map(str.strip, visible.split(",")):
        if name.startswith("MIG-"):
            return [Card(name, name, found[0].name, found[0].driver, 0, 0)]
        card = next(
            (c for c in found if name == c.index or (name.startswith("GPU-") and c.uuid.startswith(name))), None
        )
        if card is None:  # CUDA ignores an invalid entry and all that follow
            break
        chosen.append(card)
    return chosen


def _cuda_of_driver() -> int:
    """The major CUDA version that the loaded library serves. NVIDIA's compatibility package raises it."""
    version = ctypes.c_int(0)
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def driver_problem(found: list[Card]) -> str:
    """Why builds for CUDA 13, such as the pinned torch and vLLM, cannot use these cards; empty if they can."""
    major = found[0].driver.partition(".")[0] if found else ""
    if not major.isdecimal() or int(major) >= CUDA_13_DRIVER or _cuda_of_driver() >= 13:
        return ""
    return (
        f"the NVIDIA driver is {found[0].driver}, and builds for CUDA 13 need {CUDA_13_DRIVER} or later. Upgrade the"
        " driver, or name an interpreter whose vLLM works here in NUMDRIFT_VLLM_PYTHON, or hide the GPU with"
        ' CUDA_VISIBLE_DEVICES="" to use the CPU'
    )


def reference_card(found: list[Card], size: ModelSize, wanted: str) -> Card | None:
    """The reference's card, or None for the CPU. `wanted` is `cpu`, `cuda`, `cuda:N`, or empty for a free choice.

    Engines take the first cards, so the last with room is best. It must be the same model of card as theirs, since
    it measures their normal rounding error.
    """
    if wanted == "cpu" or not found:
        return None
    if wanted.startswith("cuda:"):
        return found[int(wanted.partition(":")[2])]
    alike = [card for card in reversed(found) if card.name == found[0].name]
    roomy = next((card for card in alike if has_room([card], size.reference_bytes() + CONTEXT)), None)
    if wanted:
        return roomy or alike[0]
    return None if driver_problem(found) else roomy


def has_room(found: list[Card], needed: int) -> bool:
    return all(card.free >= needed or not card.total for card in found)


def idle_cards_like(found: list[Card], own: Card) -> list[Card]:
    """Those that may share the reference's work. One that is in use is left alone, since its job may need more."""
    return [
        card for card in found if card.uuid != own.uuid and card.name == own.name and card.free >= IDLE * card.total > 0
    ]


def vllm_ranks(options: Mapping[str, Any]) -> int:
    """How many cards one copy of the model is split over."""
    sizes = (options.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "pipeline"))
    return math.prod(size for size in sizes if isinstance(size, int) and size > 0)


def vllm_gpu_share(found: list[Card], size: ModelSize, options: Mapping[str, Any]) -> float | None:
    """vLLM's `gpu_memory_utilization`: what is free, less room for the reference if both fit. None if unknown."""
    ranks = vllm_ranks(options)
    used = found[:ranks]
    if not used or not all(card.total for card in used):
        return None
    needed = size.engine_bytes(options.get("dtype"), ranks)
    free = min(card.free for card in used) - CONTEXT
    reserves = (int(2 * size.weights / WEIGHTS_SHARE) + size.reference_bytes(), size.reference_bytes() + CONTEXT, 0)
    budget = next((free - reserve for reserve in reserves if free - reserve >= needed), free)
    return min(VLLM_SHARE, max(0.01, math.floor(100 * budget / max(card.total for card in used)) / 100))


def fits(found: list[Card], size: ModelSize, options: Mapping[str, Any]) -> bool:
    """Whether an engine with these options, with a short context, could have its cards or the host to itself."""
    taken = engine_cards(found, options)
    needed = size.up_to(SHORTEST_CONTEXT).engine_bytes(options.get("dtype"), len(taken) or 1)
    if not taken:
        return needed <= memory_limit()
    return all(needed <= VLLM_SHARE * card.total or not card.total for card in taken)


def _with_fitting_context(device: str, size: ModelSize, options: Mapping[str, Any]) -> ModelSize:
    """vLLM refuses to start unless its KV cache holds one text of full length. Halves that length until it does."""
    dtype, ranks = options.get("dtype"), vllm_ranks(options)
    total = min((card.total for card in cards()[:ranks]), default=0)
    share = options.get("gpu_memory_utilization") or options.get("device_memory_utilization")

    def is_held(model: ModelSize) -> bool:
        if device == "cpu":  # the other half of the memory is the reference's
            return model.up_to(1).engine_bytes(dtype) + 2 * model.cache_bytes <= memory_limit()
        return not (total and share) or model.engine_bytes(dtype, ranks) <= share * total

    while size.positions > SHORTEST_CONTEXT and not is_held(size):
        size = size.up_to(max(size.positions // 2, SHORTEST_CONTEXT))
    return size


def flashinfer_can_build() -> bool:
    """Whether FlashInfer's kernels are installed ready-made, or nvcc is where FlashInfer looks for it."""
    if importlib.util.find_spec("flashinfer_jit_cache"):
        return True
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    places = [f"{home}/bin/nvcc"] if home else ["nvcc", DEFAULT_NVCC]
    return any(map(shutil.which, [os.environ.get("FLASHINFER_NVCC", ""), *places]))


def vllm_defaults(
    device: str, size: ModelSize, options: Mapping[str, Any], known: Collection[str], longest: int | None = None
) -> tuple[dict[str, Any], dict[str, str]]:
    """The arguments and variables that numdrift adds to the user's `options`, of those `known` to this vLLM.

    On a CPU vLLM would compile for minutes and reserve most of the memory. On a GPU it would refuse a shared card, and
    fail in FlashInfer's sampler without nvcc. `longest` is an embedder's own limit, above which vLLM takes no length.
    """
    arguments: dict[str, Any] = {"enforce_eager": True} if device == "cpu" else {}
    variables = {}
    states_share = bool({"gpu_memory_utilization", "device_memory_utilization"} & options.keys())
    states_cache = "kv_cache_memory_bytes" in options or (
        device == "cpu" and (states_share or "VLLM_CPU_KVCACHE_SPACE" in os.environ)
    )
    if device == "cuda" and not states_share and (share := vllm_gpu_share(cards(), size, options)):
        arguments["gpu_memory_utilization"] = share
    if not (states_cache or "max_model_len" in options):
        full, size = size, _with_fitting_context(device, size, {**arguments, **options})
        if size != full:
            arguments["max_model_len"] = min(size.positions, longest or size.positions)
    if device == "cpu" and not states_cache:
        if "kv_cache_memory_bytes" in known:
            arguments["kv_cache_memory_bytes"] = max(size.cache_bytes, SMALLEST_CPU_CACHE)
        else:
            variables["VLLM_CPU_KVCACHE_SPACE"] = str(size.cache_bytes // GB + 1)
    if device == "cuda" and "VLLM_USE_FLASHINFER_SAMPLER" not in os.environ and not flashinfer_can_build():
        variables["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    return {name: value for name, value in arguments.items() if name not in options}, variables


def as_recorded(arguments: Mapping[str, Any], variables: Mapping[str, str]) -> dict[str, Any]:
    """What numdrift set, under the keys of an engine spec."""
    return {**arguments, **{f"env.{name}": value for name, value in variables.items()}}


def serve_flags(options: Mapping[str, Any]) -> list[str]:
    """Arguments of vLLM's `LLM` as flags of its server."""
    flags = []
    for name, value in options.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        elif value is not None:
            flags += [f"--{name}", value if isinstance(value, str) else json.dumps(value)]
    return flags


def engine_cards(found: list[Card], options: Mapping[str, Any]) -> list[Card]:
    """The cards that an engine with these options will take."""
    device = str(options.get("device") or "cuda")
    if not device.startswith("cuda"):
        return []
    number = device.partition(":")[2]
    return found[int(number) if number.isdecimal() else 0 :][: vllm_ranks(options)]


def vllm_gives_memory_back(device: str) -> bool:
    """Whether its worker can load another model. vLLM does not reliably free a GPU, so there it gets a new process."""
    return device == "cpu"


def vllm_arithmetic(device: str) -> dict[str, Any]:
    """The settings that tell whether it computes in TF32, as a vLLM in this process has them."""
    if device != "cuda":
        return {}
    lowered = os.environ.get("VLLM_FLOAT32_MATMUL_PRECISION", "highest").lower() != "highest"
    return {
        "tf32": lowered or os.environ.get("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE") == "1",
        "triton_float32": os.environ.get("TRITON_F32_DEFAULT", "tf32"),
    }


def times_few_texts(device: str) -> bool:
    """Whether the bundled texts are cut down for timing. Half precision can be very slow on a CPU."""
    return device == "cpu"


def batch_limits_to_try(device: str) -> tuple[int, ...]:
    """Values of vLLM's `max_num_seqs`."""
    return (1,) if device == "cpu" else (1, 32)


def why_switch_is_skipped(switch: str, device: str) -> str:
    """Why a switch is turned on only where the user names it; empty if it is tried by default."""
    on_a_cpu = {"compile": "compiling takes minutes on a CPU", "batch_invariant": "its kernels are for GPUs"}
    on_a_cpu["attention_backend"] = "vLLM has only one on a CPU"
    return on_a_cpu.get(switch, "") if device == "cpu" else ""


def is_cpu_build(versions: Mapping[str, str]) -> bool:
    """Whether the vLLM among these distributions computes on the CPU, even beside a GPU."""
    return "vllm-cpu" in versions or "cpu" in versions.get("vllm", "")


def interprets_triton(device: str) -> bool:
    """Triton compiles for GPUs only. It reads the choice once, so a process cannot change it."""
    return device == "cpu"


def why_no_flashinfer(device: str) -> str:
    return "" if device.startswith("cuda") else "FlashInfer needs an NVIDIA GPU."


def needed_tools(device: str) -> dict[str, str]:
    """The build tools that engines call at run time, each with what needs it."""
    if device == "cpu":
        return {}
    return {"cc": "Triton", "Python.h": "Triton", "nvcc": "FlashInfer's sampler", "ninja": "FlashInfer's sampler"}
