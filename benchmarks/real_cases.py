"""Vectors from real engines for the scorecard: healthy, and misconfigured on purpose."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from numdrift import Lab
from numdrift.records.spec import DTYPES

ENCODER_FAULTS = {
    "vllm:dtype=bfloat16,pooler_config.pooling_type=CLS": ["pooling"],
    "vllm:dtype=float32,pooler_config.use_activation=false": ["normalization"],
    'vllm:dtype=float32,hf_overrides={"hidden_act": "gelu_new"}': ["activation"],
    "vllm:dtype=bfloat16,max_model_len=40": ["truncation"],
    "st:dtype=float32,padding_side=left,batch_size=6": ["position-ids"],
}
DECODER_FAULTS = {
    "vllm:dtype=float32,pooler_config.pooling_type=MEAN,enable_prefix_caching=false,enable_chunked_prefill=false": [
        "pooling"
    ],
    'vllm:dtype=float32,hf_overrides={"is_causal": false}': ["attention-mask"],
}


class RealCase(NamedTuple):
    engine: str
    causes: list[str]
    model: str
    dtype: str
    texts: list[str]
    vectors: np.ndarray


def cases(models: list[str], texts: dict[str, list[str]], folder: Path) -> Iterator[RealCase]:
    """`models` ends with the decoder."""
    wanted = [(model, f"{kind}:dtype={dtype}", []) for kind in ("vllm", "st") for model in models for dtype in DTYPES]
    wanted += [(models[0], *fault) for fault in ENCODER_FAULTS.items()]
    wanted += [(models[-1], *fault) for fault in DECODER_FAULTS.items()]
    captured = []
    for model, engine, causes in sorted(wanted, key=lambda case: case[1][:2]):  # one worker for each kind
        capture = Lab(model, "embeddings", truncate=True, folder=folder).capture(engine, texts[model])
        captured.append(RealCase(engine, causes, model, capture.settings["dtype"], capture.texts, capture.vectors))
    yield from sorted(captured, key=lambda case: case.model)
