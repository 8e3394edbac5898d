"""The sampling defaults that a model ships. An engine may apply them to a request, or not."""

from __future__ import annotations

from collections import Counter

import numpy as np

from numdrift.inputs.declared import read_json
from numdrift.inputs.model import Model, locate
from numdrift.protocol.generation import UNKNOWN_TO_TRANSFORMERS, active

FILE = "generation_config.json"


def added_to_a_request(defaults: dict[str, float]) -> dict[str, float]:
    """Those that change what is sampled. numdrift's requests always state the temperature."""
    return {name: value for name, value in active(defaults).items() if name != "temperature"}


def shipped_defaults(model: Model) -> dict[str, float]:
    """Older models have them in config.json."""
    folder, _ = locate(model.source, [FILE])
    return added_to_a_request(read_json(folder / FILE) or model.config)


def readings_of(shipped: dict[str, float]) -> list[dict[str, float]]:
    """What healthy engines make of a model's defaults: all of them, those that transformers knows, or none."""
    known = {name: value for name, value in shipped.items() if name not in UNKNOWN_TO_TRANSFORMERS}
    readings = [shipped, known, {}]
    return [reading for number, reading in enumerate(readings) if reading not in readings[:number]]


def in_words(defaults: dict[str, float]) -> str:
    return ", ".join(f"{name}={value:g}" for name, value in defaults.items())


def penalized(
    logits: np.ndarray, ids: np.ndarray, prompt: list[int], written: list[int], settings: dict[str, float]
) -> np.ndarray:
    """The `logits` of the tokens `ids` after the penalties. Only the repetition penalty counts the prompt too."""
    logits = logits.copy()
    if factor := settings.get("repetition_penalty"):
        is_seen = np.isin(ids, prompt + written)
        logits[is_seen] *= np.where(logits[is_seen] > 0, 1 / factor, factor)
    once, each_time = settings.get("presence_penalty", 0), settings.get("frequency_penalty", 0)
    if once or each_time:
        for token, times in Counter(written).items():
            logits[ids == token] -= once + each_time * times
    return logits
