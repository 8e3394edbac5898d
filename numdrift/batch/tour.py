"""The default run without a GPU: every notebook with its real engine and its control, on less input."""

from __future__ import annotations

from typing import Any

FEW_TEXTS = {"few_texts": True}
PARAMETERS: dict[str, dict[str, Any]] = {
    "embedding_parity": FEW_TEXTS,
    "triage": FEW_TEXTS,
    "batch_effects": {"dtypes": ["float32"]},
    "layer_trace": FEW_TEXTS,
    "gemm_kernels": {**FEW_TEXTS, "most_rows": 128},
    "sampler_paths": {
        "logits": ["bell", "ties", "flat", "one peak", "masked", "reported"],
        "vocabularies": [1024, 1031],
    },
    "logprob_parity": {"dtypes": ["bfloat16"], "new_tokens": 12, "samples": 192},
    "endpoint_profile": {"endpoint": "embeddings"},
    "remedies": {"repeats": 2},
}
NOTE = "This was a short tour, on fewer texts, dtypes and cases. A notebook that you name runs in full."
