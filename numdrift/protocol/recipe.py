"""How a text becomes a vector, as plain data. The reference follows the recipe that a model declares."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

POOLING_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


@dataclass(frozen=True)
class ModelSource:
    name: str  # hub name or local folder
    revision: str | None = None
    trust_remote_code: bool = False
    subfolder: str = ""  # where the transformer lies in an old sentence-transformers layout


@dataclass(frozen=True)
class Recipe:
    # Tokenizing
    prompt: str = ""
    lower_case: bool = False
    max_length: int = 0  # 0: the tokenizer's and the model's own limit
    # Pooling
    pooling: tuple[str, ...] = ("mean",)  # several modes are concatenated
    include_prompt: bool = True
    # Finishing
    modules: tuple[str, ...] = ()  # after the pooler: "Dense:2_Dense", "LayerNorm:3_LayerNorm", "Normalize:"
    normalize: bool = False  # a Normalize module at the very end
    dimensions: int = 0  # 0: all

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Recipe:
        values: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
        return cls(**values)
