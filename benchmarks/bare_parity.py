"""The vectors of the default `embedding_parity`, floors and truth included, in one plain process."""

import json
import sys
import time
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoModel, AutoTokenizer
from vllm import LLM

model, file = sys.argv[1:]
texts = [json.loads(line)["text"] for line in Path(file).read_text("utf-8").splitlines()]
tokenizer = AutoTokenizer.from_pretrained(model)


@torch.no_grad()
def with_transformers(dtype: str, batch_size: int) -> None:
    network = AutoModel.from_pretrained(model, dtype=dtype)
    for start in range(0, len(texts), batch_size):
        batch = tokenizer(texts[start : start + batch_size], padding=True, truncation=True, return_tensors="pt")
        mask = batch["attention_mask"][..., None]
        torch.nn.functional.normalize((network(**batch)[0] * mask).sum(1) / mask.sum(1))


with_transformers("float64", 1)
floors = 0.0
for dtype in ("float32", "float16", "bfloat16"):
    LLM(model, runner="pooling", dtype=dtype, enforce_eager=True, kv_cache_memory_bytes=2**28).embed(texts)
    with_transformers(dtype, 8)
    SentenceTransformer(model, model_kwargs={"dtype": dtype}).encode(texts)
    begun = time.monotonic()
    with_transformers(dtype, 1)
    floors += time.monotonic() - begun
print(f"floors: {floors}", flush=True)
