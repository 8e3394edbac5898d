"""An embedding engine with faults to plant. It imports nothing of numdrift, and so shares no code with the replay.

Faults go in the way they do in real code: through arguments, configuration and padded batches.
"""

from __future__ import annotations

import copy
import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

transformers.utils.logging.disable_progress_bar()
transformers.utils.logging.set_verbosity_error()


@functools.cache
def checkpoint(name: str) -> tuple[Any, Any, dict[str, Any]]:
    def file(path: str) -> Path:
        return Path(name, path) if Path(name).is_dir() else Path(hf_hub_download(name, path))

    modules = {m["type"].split(".")[-1]: m["path"] for m in json.loads(file("modules.json").read_text())}
    pooling = json.loads(file(f"{modules['Pooling']}/config.json").read_text())
    settings = json.loads(file("sentence_bert_config.json").read_text())
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    declared = {
        "pooling": pooling.get("pooling_mode", "mean"),
        "normalize": "Normalize" in modules,
        "dense": load_file(file(f"{modules['Dense']}/model.safetensors")) if "Dense" in modules else None,
        "max_length": settings.get("max_seq_length") or tokenizer.model_max_length,
    }
    return transformers.AutoModel.from_pretrained(name, dtype=torch.float32), tokenizer, declared


def build_model(name: str, dtype: torch.dtype, fault: dict[str, Any]) -> Any:
    original = checkpoint(name)[0]
    config = copy.deepcopy(original.config)
    config.update(fault.get("config", {}))
    weights = {key: value.clone() for key, value in original.state_dict().items()}
    for key, value in weights.items():
        if "change_weights" in fault:
            weights[key] = fault["change_weights"](key, value)
    attention = fault.get("attention", "sdpa")
    return (
        type(original)
        .from_pretrained(None, config=config, state_dict=weights, dtype=dtype, attn_implementation=attention)
        .eval()
    )


def token_rows(name: str, texts: list[str], fault: dict[str, Any]) -> list[list[int]]:
    _, tokenizer, declared = checkpoint(name)
    if "tokenizer" in fault:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **fault["tokenizer"])
    tokenizer.truncation_side = fault.get("truncation_side", "right")
    prepared = [fault.get("prefix", "") + fault.get("clean", str)(text) for text in texts]
    rows = tokenizer(prepared, truncation=True, max_length=fault.get("max_length", declared["max_length"]))["input_ids"]
    return [fault.get("change_ids", list)(row) for row in rows]


def forward(model: Any, ids: torch.Tensor, mask: torch.Tensor, fault: dict[str, Any]) -> torch.Tensor:
    arguments = {"attention_mask": None if fault.get("mask_not_passed") else mask}
    steps = torch.arange(ids.shape[1])
    if "position_shift" in fault:
        arguments["position_ids"] = (steps + fault["position_shift"]).expand_as(ids)
    if "may_see" in fault:
        visible = fault["may_see"](steps[:, None], steps[None]) & mask.bool()[:, None, None]
        visible |= torch.eye(len(steps), dtype=torch.bool)
        arguments["attention_mask"] = torch.where(visible, 0, torch.finfo(model.dtype).min).to(model.dtype)
    output = model(input_ids=ids, **arguments, output_hidden_states=True)
    return output.hidden_states[fault["layer"]] if "layer" in fault else output.last_hidden_state


def pool(states: torch.Tensor, mask: torch.Tensor, mode: str) -> torch.Tensor:
    weights, every = mask[..., None].float(), torch.arange(len(mask))
    if mode == "mean":
        return (states.float() * weights).sum(1) / weights.sum(1)
    if mode == "max":
        return states.float().masked_fill(weights == 0, -1e9).max(1).values
    position = mask.argmax(1) if mode == "cls" else (mask * torch.arange(mask.shape[1])).argmax(1)
    return states[every, position].float()


def packed_means(states: list[torch.Tensor], budget: int, stepwise: bool) -> torch.Tensor:
    """Means as differences of one cumulative sum over steps of at most `budget` tokens."""
    steps: list[list[torch.Tensor]] = [[]]
    for text in states:
        if steps[-1] and sum(map(len, steps[-1])) + len(text) > budget:
            steps.append([])
        steps[-1].append(text)
    means = []
    for step in steps:
        packed = torch.cat(step)
        totals = packed.cumsum(0)
        if stepwise:
            for index in range(1, len(packed)):
                totals[index] = totals[index - 1] + packed[index]
        ends = np.cumsum([len(text) for text in step])
        means += [(totals[e - 1] - totals[e - len(t)] + packed[e - len(t)]) / len(t) for e, t in zip(ends, step)]
    return torch.stack(means).float()


@torch.no_grad()
def embed(name: str, texts: list[str], dtype: str, fault: dict[str, Any]) -> np.ndarray:
    _, tokenizer, declared = checkpoint(name)
    computing = getattr(torch, fault.get("dtype", dtype))
    model, rows = build_model(name, computing, fault), token_rows(name, texts, fault)
    if "tamper" in fault:
        fault["tamper"](model)
    size = fault.get("batch_size", 1)
    order = np.argsort([-len(text) for text in texts]) if fault.get("sort") else np.arange(len(texts))
    pooled, states_of = {}, {}
    for batch in np.split(order, range(size, len(order), size)):
        tokenizer.padding_side = fault.get("padding_side", "right")
        padded = tokenizer.pad({"input_ids": [rows[i] for i in batch]}, return_tensors="pt")
        mask = padded["attention_mask"]
        states = forward(model, padded["input_ids"], mask, fault)
        counted = torch.ones_like(mask) if fault.get("pool_pads") else mask
        pooled.update(zip(batch, pool(states, counted, fault.get("pooling", declared["pooling"]))))
        states_of.update((i, text[real.bool()]) for i, text, real in zip(batch, states, mask))
    vectors = torch.stack([pooled[i] for i in range(len(texts))])
    if "running_sum" in fault:
        vectors = packed_means([states_of[i] for i in range(len(texts))], *fault["running_sum"])
    if declared["dense"] and not fault.get("skip_dense"):
        weight, bias = (declared["dense"][f"linear.{part}"].float() for part in ("weight", "bias"))
        vectors = torch.tanh(vectors @ weight.T + bias)
    vectors = vectors[:, : fault.get("cut_before")]
    if declared["normalize"] != fault.get("toggle_normalize", False):
        vectors = vectors / vectors.norm(dim=1, keepdim=True)
    return fault.get("afterwards", np.asarray)(vectors[:, : fault.get("cut_after")].numpy())
