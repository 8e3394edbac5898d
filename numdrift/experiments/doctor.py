"""`numdrift doctor`: does this machine have what the engines need, and does each give the verdicts that it must?"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import psutil
import tokenizers
from safetensors.numpy import save_file

import numdrift
from numdrift.compare.vectors.diagnosis import explain
from numdrift.engines import pool
from numdrift.engines.kinds import kinds_that
from numdrift.engines.local import interpreter_of, start_early
from numdrift.engines.spec import EngineSpec, parse_spec
from numdrift.lab import Lab
from numdrift.measure.verdict import largest
from numdrift.protocol import devices
from numdrift.protocol.devices import memory_limit, processor
from numdrift.protocol.inputs import Input, as_inputs
from numdrift.records.errors import ENGINE_FAILURES, EngineError, InputError
from numdrift.records.progress import progress
from numdrift.records.results import HEALTHY
from numdrift.records.wording import count, listing, size

WORDS = [f"w{number}" for number in range(250)]
TEXTS = 16
PREFIX = "query: "  # the planted fault
LEAST_MEMORY = 4 * devices.GB  # for the reference and vLLM on a small model
FIND_HEADERS = "import sysconfig; print(sysconfig.get_path('include'))"
# The tiny model.
WIDTH = 128
HEADS = 2
LAYERS = 2
POSITIONS = 128
SPECIAL = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
MATRICES = (*(f"self_attn.{part}_proj" for part in "qkvo"), *(f"mlp.{part}_proj" for part in ("gate", "up", "down")))
MODULES = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}


class DoctorCheck(NamedTuple):
    state: Literal["ok", "warning", "FAILED", "not-run"]
    subject: str
    detail: str


def examine(engines: list[str], folder: Path) -> list[DoctorCheck]:
    local_kinds = kinds_that(lambda engine: engine.is_local)
    specs = [parse_spec(engine) for engine in engines or local_kinds]
    if not all(spec.is_local for spec in specs):
        raise InputError(f"`doctor` starts each engine on its own model, so it takes only {listing(local_kinds)}.")
    found, missing = [], []
    for spec in specs:
        try:
            interpreter_of(spec)
            found.append(spec)
        except EngineError as error:
            missing.append(DoctorCheck("FAILED" if engines else "not-run", spec.subject, str(error)))
    python = next((interpreter_of(spec) for spec in found if spec.engine.has_releases), sys.executable)
    checks = [*machine_checks(), tools_check(python)]
    shutil.rmtree(folder / "logs", ignore_errors=True)
    with tempfile.TemporaryDirectory() as model:  # a new one, so that nothing comes from the reference's cache
        write_tiny_model(Path(model), [*WORDS, "query", ":"])
        try:
            checks += _engine_checks(model, found, folder)
        finally:
            pool.close()
    return checks + missing


def machine_checks() -> Iterator[DoctorCheck]:
    cpu, cards = processor(), devices.cards()
    yield DoctorCheck("ok", "numdrift", f"{numdrift.__version__} on {cpu['system']}")
    yield DoctorCheck("ok", "processor", f"{cpu['cpu']}, {count(cpu['cores'], 'core')}; {' '.join(cpu['cpu_flags'])}")
    free = min(psutil.virtual_memory().available, memory_limit())
    yield DoctorCheck("ok" if free >= LEAST_MEMORY else "warning", "memory", _room(free, memory_limit()))
    if not cards:
        if shutil.which("nvidia-smi") and not devices.installed_cards():
            yield DoctorCheck("warning", "GPU", "nvidia-smi lists no card; see whether its driver is loaded")
        else:
            yield DoctorCheck("not-run", "GPU", "no NVIDIA GPU is visible")
        return
    problem = devices.driver_problem(cards)
    yield DoctorCheck("FAILED" if problem else "ok", "driver", problem or cards[0].driver)
    for card in cards:
        room = _room(card.free, card.total) if card.total else "its memory is not reported"
        is_roomy = devices.has_room([card], devices.CONTEXT + devices.WORKING_ROOM)
        yield DoctorCheck("ok" if is_roomy else "warning", f"GPU {card.index[:3]}", f"{card.name}, {room}")


def _room(free: int, total: int) -> str:
    return f"{free / devices.GB:.1f} of {total / devices.GB:.1f} GB free"


def tools_check(python: str) -> DoctorCheck:
    """As a worker in this interpreter would find them."""
    cuda = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    path = os.pathsep.join([str(Path(python).parent), *os.get_exec_path(), str(cuda)])
    headers = subprocess.run([python, "-c", FIND_HEADERS], capture_output=True, text=True).stdout.strip()
    present = {name: bool(shutil.which(name, path=path)) for name in ("cc", "ninja", "nvcc")}
    present["Python.h"] = bool(headers) and Path(headers, "Python.h").exists()
    needed = devices.needed_tools("cuda" if devices.cards() else "cpu")
    lacking = [f"{name} (for {use})" for name, use in needed.items() if not present[name]]
    detail = ", ".join(name if is_there else f"no {name}" for name, is_there in present.items())
    if lacking:
        return DoctorCheck("warning", "build tools", f"{detail}. Install {listing(lacking)}.")
    return DoctorCheck("ok", "build tools", detail + ("" if needed else "; none is needed on a CPU"))


def _engine_checks(model: str, specs: list[EngineSpec], folder: Path) -> Iterator[DoctorCheck]:
    random = np.random.default_rng(0)
    texts = as_inputs(" ".join(random.choice(WORDS, 4 + 2 * number)) for number in range(TEXTS))
    start_early(specs, folder / "logs")
    try:
        lab = Lab(model, truncate=True, folder=folder)
        environment = lab.reference.facts["environment"]
    except InputError as error:
        yield DoctorCheck("FAILED", "reference", str(error))
        return
    if why := lab.reference.why_on_cpu:
        yield DoctorCheck("warning", "reference", f"{_versions(environment)}. {why}")
    else:
        yield DoctorCheck("ok", "reference", f"{_versions(environment)}. On {lab.reference.facts['device']}.")
    for spec in specs:
        try:
            yield from _cases(lab, spec, texts)
        except ENGINE_FAILURES as error:
            yield DoctorCheck("FAILED", spec.subject, f"could not run: {error}")


def _versions(environment: dict) -> str:
    found = environment["versions"] | ({"CUDA": environment["cuda"]} if "cuda" in environment else {})
    return ", ".join(f"{name} {version}" for name, version in found.items())


def _cases(lab: Lab, spec: EngineSpec, texts: list[Input]) -> Iterator[DoctorCheck]:
    """The fault is planted in the request, which spares a second start of the engine."""
    progress(f"{spec.subject}: a healthy and a planted case")
    lab.bench.prepare(spec, texts)
    engine = lab.bench.engine(spec)
    healthy = engine.embed(texts)
    planted = engine.embed([text.with_prefix(PREFIX) for text in texts])
    settings, origin = healthy.settings, {"kind": spec.kind}
    yield DoctorCheck("ok", spec.subject, f"{_versions(healthy.environment)}. On {settings['device']}.")
    comparison = lab.compare(replace(healthy, origin=origin, spec=spec))
    measured = f"{comparison.verdict}, relative error {size(largest(comparison.errors))} in {comparison.precision}"
    yield DoctorCheck("ok" if comparison.verdict in HEALTHY else "FAILED", f"{spec.subject}, healthy", measured)
    finding = explain(lab.compare(replace(planted, inputs=texts, origin=origin, spec=spec))).finding
    causes = [f"{cause.id} {cause.evidence}" for cause in finding.causes]
    is_caught = (finding.verdict, causes) == ("defect", ["prompt confirmed"])
    outcome = f"{finding.verdict}, {listing(causes) or 'no cause'}"
    yield DoctorCheck("ok" if is_caught else "FAILED", f"{spec.subject}, planted prefix", outcome)


def write_tiny_model(folder: Path, words: list[str]) -> None:
    """A random Llama embedder, made without torch or a network. In float16, which every GPU computes in."""
    vocabulary = {word: number for number, word in enumerate([*SPECIAL.values(), *words])}
    random = np.random.default_rng(0)
    tensors = {"embed_tokens": random.normal(0, 1, (len(vocabulary), WIDTH)), "norm": np.ones(WIDTH)}
    for layer in (f"layers.{number}" for number in range(LAYERS)):
        tensors |= {f"{layer}.{name}": random.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)) for name in MATRICES}
        tensors |= {f"{layer}.{name}_layernorm": np.ones(WIDTH) for name in ("input", "post_attention")}
    (folder / "1_Pooling").mkdir(parents=True)
    weights = {f"{name}.weight": values.astype(np.float16) for name, values in tensors.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, SPECIAL["unk_token"]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "config.json": {
            "architectures": ["LlamaModel"],
            "model_type": "llama",
            "dtype": "float16",
            "torch_dtype": "float16",
            "hidden_size": WIDTH,
            "intermediate_size": WIDTH,
            "num_attention_heads": HEADS,
            "num_hidden_layers": LAYERS,
            "max_position_embeddings": POSITIONS,
            "vocab_size": len(vocabulary),
        },
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "</s>", **SPECIAL},
        "modules.json": [
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for number, (path, kind) in enumerate(MODULES.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": WIDTH, "pooling_mode_lasttoken": True},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
