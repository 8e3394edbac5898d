"""The reference: transformers in float64 for the expected outputs, and in a dtype for that dtype's rounding error."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from numdrift.engines import pool
from numdrift.inputs.model import Model, files_identity
from numdrift.measure.errors import is_broken, relative_error
from numdrift.measure.floor import exact_for, recipe_floor
from numdrift.protocol import devices
from numdrift.protocol.architecture import NEAR_EXACT, TIE_WEIGHT, TIES
from numdrift.protocol.channel import Message, unpack_rows
from numdrift.protocol.devices import memory_limit, processor, versions
from numdrift.protocol.inputs import Given, Input, as_inputs
from numdrift.protocol.recipe import Recipe
from numdrift.records.captures import load_message, save_message
from numdrift.records.errors import EngineError, InputError
from numdrift.records.files import PACKAGE, cache_folder, digest
from numdrift.records.public_names import marked_setting
from numdrift.records.sentences import Public, Sentence, UserText, said_by, say
from numdrift.records.wording import listing

SAMPLE = 1000
IN_FLOAT64 = 48  # tokens of the shortest texts, which show whether float32 is exact enough
TOKENS_AT_ONCE = {"cpu": 4096, "cuda": 32768}
DEVICE_VARIABLE = "NUMDRIFT_REFERENCE_DEVICE"
CODE_FOLDERS = ("workers/huggingface", "workers/locating", "workers/tracing", "workers", "protocol")
KERNEL_VARIABLES = ("ONEDNN_", "DNNL_", "MKL_", "OMP_", "ATEN_", "CUDA_", "CUBLAS", "NVIDIA_TF32", "TORCH_")

_others_as_read: dict[str, str] = {}  # the identity of each other folder that a worker may hold


class Reference:
    """The Hugging Face model in a worker process, which starts on first use. Its answers are cached on disk."""

    runs = True

    def __init__(self, model: Model, recipe: Recipe, logs: Path) -> None:
        self.model, self.recipe, self.logs = model, recipe, logs
        _check_room_for_weights()
        self.devices = os.environ.get(DEVICE_VARIABLE, "").replace(",", " ").split() or [""]
        (self.card, self.why_on_cpu), *_ = (_place(model.size(), name) for name in self.devices)
        self.launch = self.launch_on(self.card, "reference")
        if problem := self.lack_of_room(devices.FEWEST_AT_ONCE, "float64"):
            raise InputError(problem)
        self._replies: dict[str, Message] = {}
        self._vectors: dict[str, np.ndarray] = {}

    def __repr__(self) -> str:
        return f"<Reference of {self.model.source.name}>"

    def launch_on(self, card: devices.Card | None, name: str) -> pool.Launch:
        env = {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0", "NVIDIA_TF32_OVERRIDE": "0"}
        env["CUDA_VISIBLE_DEVICES"] = card.uuid if card else ""
        needs = _needs(self.model.size(), card)
        return pool.Launch("huggingface.reference", sys.executable, env, self.logs / f"{name}.log", needs)

    def all_cards(self) -> list[devices.Card | None]:
        """Those that may share its work: as the user named them, or all idle ones like its own. None is the CPU."""
        if self.devices != [""]:
            return [_place(self.model.size(), name)[0] for name in self.devices]
        return [self.card, *(devices.idle_cards_like(devices.cards(), self.card) if self.card else [])]

    @property
    def tokens_at_once(self) -> int:
        """For one request, so that reading the weights takes a small part of its time."""
        return TOKENS_AT_ONCE["cuda" if self.card else "cpu"]

    def lack_of_room(self, tokens: int, precision: str) -> Sentence:
        """Why no freeing of memory could make room for a text of that length, if so. It needs no weights."""
        size, host = self.model.size(), memory_limit()
        computing = size.reference_bytes(tokens, 4 if precision.endswith("16") else 8)
        on_host = 2 * devices.LIBRARIES + (3 * 8 * tokens * size.width if self.card else computing)
        if self.card and 0 < self.card.total < computing + devices.CONTEXT:
            needed, limit, where = computing + devices.CONTEXT, self.card.total, say("its GPU has")
        elif on_host > host:
            needed, limit, where = on_host, host, say("this process may use")
        else:
            return Sentence()
        is_long = tokens > devices.FEWEST_AT_ONCE
        remedy = say("Use a machine with more memory, or compare two engines with `against` and `-p reference none`.")
        return say(
            "The reference needs about {needed:.1f} GB for {name}{length}, and {where} {limit:.1f} GB. {remedy}",
            needed=needed / devices.GB,
            name=marked_setting("model", self.model.source.name),
            length=say(" and a sequence of {:,} tokens", tokens) if is_long else Sentence(),
            where=where,
            limit=limit / devices.GB,
            remedy=say("Cut the longest sequences, or use a machine with more memory.") if is_long else remedy,
        )

    def _send(self, load: dict[str, Any], op: str, arguments: dict[str, Any]) -> Message:
        return pool.call(self.launch, self.model.identity, load, op, **arguments)

    def call(self, op: str, **arguments: Any) -> Message:
        others = _other_folders(arguments)
        if any(_others_as_read.get(folder, identity) != identity for folder, identity in others.items()):
            pool.unload(self.launch)
        _others_as_read.update(others)
        self.model.refuse_if_changed()
        try:
            load = {"source": asdict(self.model.source) | {"revision": self.model.commit or None}}
            return self._send(load, op, arguments)
        except EngineError as error:
            name = marked_setting("model", self.model.source.name)
            raise InputError(say("The reference cannot run {}: {}", name, said_by(error))) from None
        finally:
            self.model.refuse_if_changed()  # weights are mapped, so a write changes them under a running request

    def cached(self, op: str, **arguments: Any) -> Message:
        """Like `call`, but kept on disk for any later run with the same weights, code and hardware."""
        if (key := digest(op, arguments, _other_folders(arguments))) not in self._replies:
            self._replies[key] = self.from_disk(op, **arguments)
        return self._replies[key]

    def from_disk(self, op: str, **arguments: Any) -> Message:
        """Like `cached`, but not kept in memory."""
        self.model.refuse_if_changed()
        card = (self.card.name, self.card.driver) if self.card else None
        files = (asdict(self.model.source), self.model.identity, _other_folders(arguments))
        key = digest(code_and_platform(), card, *files, op, arguments)
        path = cache_folder() / "reference" / f"{key}.safetensors"
        try:
            return load_message(path)
        except InputError:
            reply = self.call(op, **arguments)
        with contextlib.suppress(InputError):  # a cache that cannot be written only costs time
            save_message(path, reply)
        return reply

    @property
    def facts(self) -> dict[str, Any]:
        return self.cached("describe", recipe=vars(self.model.recipe)).body

    @property
    def quantizes_activations(self) -> bool:
        """Whether the checkpoint asks for that. Its error then counts as rounding error."""
        return bool(self.facts["quantization"].get("activations"))

    @property
    def follows_quantization(self) -> bool:
        """Whether the checkpoint is quantized, and all of its loss is in the reference or in the floor."""
        scheme = self.facts["quantization"]
        if not scheme or self.model.source.gguf:
            return bool(scheme)
        return not scheme["kv_cache"] and not (scheme["activations"] and self.facts["has_experts"])

    def narrows_weights(self, precision: str) -> bool:
        """Whether an engine loses something of the checkpoint by loading it in that precision."""
        return precision in ("float16", "bfloat16") and precision not in self.facts["weights_fit"]

    @property
    def max_length(self) -> int:
        return int(self.recipe.max_length or self.facts["max_length"])

    def _tokenized(self, texts: Sequence[Input | Given]) -> dict[str, np.ndarray]:
        return self.cached("tokenize", **as_request([(self.recipe, Input.of(text)) for text in texts])).arrays

    def token_ids(self, texts: Sequence[Input | Given]) -> list[np.ndarray]:
        return unpack_rows(self._tokenized(texts))

    def lengths(self, texts: Sequence[Input | Given]) -> np.ndarray:
        return self._tokenized(texts)["token_counts"]

    def uncut_lengths(self, texts: list[Input]) -> np.ndarray:
        return self._tokenized(texts)["full_lengths"]

    def cut(self, texts: list[Input]) -> list[Input]:
        """The part of each text that the reference reads."""
        return self.call("cut", **as_request([(self.recipe, text) for text in texts])).body["texts"]

    def device_for(self, device: str | None) -> str:
        """The candidate's kind of device where this machine has it."""
        return "cpu" if device == "cpu" else str(self.facts["device"])

    def sample(self, texts: list[Input]) -> np.ndarray:
        """The rows that get the slow precisions: all, or an even spread over the lengths."""
        if len(texts) <= SAMPLE:
            return np.arange(len(texts))
        by_length = np.argsort(self.lengths(texts), kind="stable")
        return np.sort(by_length[np.linspace(0, len(texts) - 1, SAMPLE).astype(int)])

    def vectors(self, texts: Sequence[Input | Given], precision: str, device: str | None = None) -> np.ndarray:
        return self._embedded(as_inputs(texts), precision, precision, device)

    def sample_errors(self, texts: list[Input], *precisions: str) -> list[float]:
        """Each one's relative error against float64, on the shortest texts. NaN if the model cannot run in it."""
        lengths, sample = self.lengths(texts), self.sample(texts)
        order = sample[np.argsort(lengths[sample], kind="stable")]
        rows = order[: max(1, int((lengths[order].cumsum() <= IN_FLOAT64).sum()))]
        request = as_request([(self.recipe, texts[row]) for row in rows]) | {"device": self.device_for(None)}
        exact, *others = (
            self.cached("embed", **request, precision=own).arrays["values"] for own in ("float64", *precisions)
        )
        return [
            float(relative_error(own[None], exact[None])[0]) if 0 < len(own) == len(exact) else np.nan for own in others
        ]

    def exact_for(self, texts: list[Input], precision: str) -> str:
        """The precision of the expected values for an engine in this one. Few texts are not worth the question."""
        if not precision.endswith("16") or self.lengths(texts).sum() <= 4 * IN_FLOAT64:
            return "float64"
        return exact_for(precision, functools.partial(self.sample_errors, texts))

    def truth(self, texts: Sequence[Input | Given], beside: str = "float64") -> np.ndarray:
        """The expected vectors: in float64, each text unaffected by any other.

        `beside` an engine in half precision, they are in float32 if a sample shows that to be exact enough.
        """
        inputs = as_inputs(texts)
        ways = ("float64", "float32" if len(texts) > SAMPLE else "float64")
        if digest(inputs, *ways, self.device_for(None)) not in self._vectors:
            ways = (NEAR_EXACT, NEAR_EXACT) if self.exact_for(inputs, beside) == NEAR_EXACT else ways
        return self._embedded(inputs, *ways, None)

    def _embedded(self, texts: list[Input], of_sample: str, of_rest: str, device: str | None) -> np.ndarray:
        """The sample in one precision and the rest in another, a part at a time."""
        device = self.device_for(device)
        if (key := digest(texts, of_sample, of_rest, device)) not in self._vectors:
            sample = self.sample(texts)
            rest = np.setdiff1d(np.arange(len(texts)), sample)
            first = self._part(texts, sample, precision=of_sample, device=device, keep_states=True)
            whole = np.empty((len(texts), first.shape[1]))
            whole[sample] = first
            for rows in (rest[start : start + SAMPLE] for start in range(0, len(rest), SAMPLE)):
                whole[rows] = self._part(texts, rows, precision=of_rest, device=device, keep_states=False)
            self._vectors[key] = whole
        return self._vectors[key]

    def _part(self, texts: list[Input], rows: np.ndarray, **how: Any) -> np.ndarray:
        reply = self.from_disk("embed", **as_request([(self.recipe, texts[row]) for row in rows]), **how).arrays
        if not reply["widths"].all():
            row = rows[reply["widths"].argmin()]
            raise InputError(
                say("Text {} has no tokens, or more than the model has positions for. Remove or cut it.", row)
            )
        return reply["values"].reshape(len(rows), -1)

    def floor(self, texts: list[Input], precision: str, device: str | None = None) -> np.ndarray:
        """For each text, the relative error that rounding in `precision` gives."""
        rows = self.sample(texts)
        vectors = self.vectors([texts[row] for row in rows], precision, device)
        errors = np.where(is_broken(vectors), np.nan, relative_error(vectors, self.truth(texts, precision)[rows]))
        ties = self.tie_floor(texts, precision, device)
        # Outside the sample the reference runs in float32, and so carries that rounding too.
        factor = np.sqrt(2) if precision == "float32" else 1.0
        return recipe_floor(rows, errors, self.lengths(texts), precision, ties, factor)

    def tie_floor(self, texts: list[Input], precision: str, device: str | None = None) -> np.ndarray:
        """What near ties between experts may cost each text; 0 without experts."""
        if not self.facts["has_experts"]:
            return np.zeros(len(texts))
        flipped = self.vectors(texts, precision + TIES, device)
        return TIE_WEIGHT * np.nan_to_num(relative_error(flipped, self.truth(texts, precision)))


class NoReference(Reference):
    """Stands in where two engines are compared only with each other. It knows the model's files, and never starts."""

    runs = False

    def __init__(self, model: Model, recipe: Recipe) -> None:
        self.model, self.recipe, self.why_on_cpu = model, recipe, say("")
        self._replies, self._vectors = {}, {}

    def call(self, op: str, **arguments: Any) -> Message:
        raise InputError(say("This needs the reference, and `reference` is `none`. Leave that setting out."))

    from_disk = call

    @property
    def facts(self) -> dict[str, Any]:
        return {"quantization": {}, "has_experts": False, "environment": {}, "media_token_ids": []}


def _check_room_for_weights() -> None:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+|", given := os.environ.get(devices.WEIGHTS_VARIABLE, "")):
        name = Public(devices.WEIGHTS_VARIABLE)
        raise InputError(say("{} cannot be `{}`. Give a plain number of GB, such as 8.", name, UserText(given)))


def _other_folders(arguments: dict[str, Any]) -> dict[str, str]:
    """The identity of each local checkpoint and adapter that a request names."""
    places = [arguments, arguments.get("recipe") or {}, *arguments.get("recipes", ())]
    names = {name for own in places for name in (*own.get("checkpoint", ())[:1], own.get("adapter")) if name}
    return {name: files_identity(Path(name)) for name in sorted(names) if Path(name).is_dir()}


def as_request(jobs: list[tuple[Recipe, Input]]) -> dict[str, Any]:
    """Jobs of (recipe, text) as the worker takes them, each recipe spelt out once."""
    numbers: dict[Recipe, int] = {}
    numbered = [(numbers.setdefault(recipe, len(numbers)), text) for recipe, text in jobs]
    return {"recipes": [vars(recipe) for recipe in numbers], "jobs": numbered}


@functools.cache  # later our own workers hold memory, which must not move the reference
def _place(size: devices.ModelSize, wanted: str) -> tuple[devices.Card | None, Sentence]:
    """The reference's card, or None and why a GPU machine's reference is on the CPU."""
    found = devices.cards()
    known = ["", "cpu"]
    if found:
        known += ["cuda", *(f"cuda:{number}" for number in range(len(found)))]
    if wanted not in known:
        raise InputError(
            say(
                "{} cannot be `{}` here. Unset it, or choose from: {}.",
                Public(DEVICE_VARIABLE),
                marked_setting("device", wanted),
                listing([Public(name) for name in known[1:]]),
            )
        )
    card = devices.reference_card(found, size, wanted)
    if card is None and found and not wanted:
        pool.free_cards()
        card = devices.reference_card(devices.cards(), size, wanted)
    if card or wanted or not found:
        return card, say("")
    needed = (size.reference_bytes() + devices.CONTEXT) / devices.GB
    reason = Public(devices.driver_problem(found)) or say("no GPU has the {:.0f} GB free that it needs", needed)
    return None, say("The reference ran on the CPU, so the rounding errors are the CPU's: {}.", reason)


def _needs(size: devices.ModelSize, card: devices.Card | None) -> pool.Needs:
    if card:
        return pool.Needs(devices.WORKING_ROOM, frozenset([card.uuid]), size.reference_bytes(), can_release=True)
    return pool.Needs(size.reference_bytes() + min(8 * size.weights, devices.KEPT_ON_HOST), can_release=True)


@functools.cache
def code_and_platform() -> str:
    """Everything besides the request that decides the reference's bits."""
    sources = sorted(path for folder in CODE_FOLDERS for path in (PACKAGE / folder).glob("*.py"))
    return digest(
        [path.read_text("utf-8") for path in sources],
        versions("torch", "transformers", "tokenizers", "peft", "compressed-tensors"),
        processor(),
        {name: value for name, value in os.environ.items() if name.startswith(KERNEL_VARIABLES)},
    )
