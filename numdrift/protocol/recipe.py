"""How a text becomes a vector, as plain data. The reference follows the recipe that a model declares."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

POOLING_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


def _without_marks(form: Literal["NFD", "NFKD"], text: str) -> str:
    return "".join(char for char in unicodedata.normalize(form, text) if not unicodedata.combining(char))


TEXT_EDITS: dict[str, Callable[[str], str]] = {
    "lower-cases the text": str.lower,
    "upper-cases the text": str.upper,
    "strips accents": lambda text: "".join(
        char for char in unicodedata.normalize("NFD", text) if unicodedata.category(char) != "Mn"
    ),
    "strips combining marks": lambda text: _without_marks("NFD", text),
    "decomposes and strips combining marks": lambda text: _without_marks("NFKD", text),
    "strips outer whitespace": str.strip,
    "collapses whitespace": lambda text: " ".join(text.split()),
    "collapses inner whitespace": lambda text: re.sub(r"\s+", " ", text),
    "turns line breaks into spaces": lambda text: text.replace("\n", " "),
    "deletes line breaks": lambda text: re.sub(r"[\r\n]", "", text),
    "puts a space in front": lambda text: " " + text,
    "adds a trailing space": lambda text: text + " ",
    "adds a trailing line break": lambda text: text + "\n",
    "drops non-ASCII characters": lambda text: text.encode("ascii", "ignore").decode(),
    "drops punctuation": lambda text: re.sub(r"[^\w\s]", "", text),
    "reads UTF-8 as Latin-1": lambda text: text.encode().decode("latin-1"),
    "applies Unicode NFKC": lambda text: unicodedata.normalize("NFKC", text),
    "applies Unicode NFKD": lambda text: unicodedata.normalize("NFKD", text),
    "applies Unicode NFC": lambda text: unicodedata.normalize("NFC", text),
    "applies Unicode NFD": lambda text: unicodedata.normalize("NFD", text),
}
TOKENIZER_FILE = "follows tokenizer.json as written"
# Settings of a BERT normalizer; None removes any normalizer.
TOKENIZER_EDITS: dict[str, dict[str, bool] | None] = {
    "keeps case and accents": {"lowercase": False, "strip_accents": False},
    "keeps case": {"lowercase": False, "strip_accents": True},
    "keeps accents": {"strip_accents": False},
    "does not split CJK characters": {"handle_chinese_chars": False},
    "skips the tokenizer's normalizer": None,
    TOKENIZER_FILE: {},
}


@dataclass(frozen=True)
class ModelSource:
    name: str  # hub name or local folder
    revision: str | None = None
    trust_remote_code: bool = False
    subfolder: str = ""  # where the transformer lies in an old sentence-transformers layout
    tokenizer_options: str = "{}"  # JSON: arguments that the model's sentence-transformers files ask for
    config_options: str = "{}"


@dataclass(frozen=True)
class Recipe:
    """A model declares a few of these fields. The others exist so that a hypothesis can edit them."""

    # Tokenizing
    prompt: str = ""
    chat: str = ""  # the text is a turn in the chat template, its content "flat", "structured" or "auto"; "": it is not
    chat_options: str = "{}"  # JSON: arguments of the template
    lower_case: bool = False
    text_edits: tuple[str, ...] = ()  # from TEXT_EDITS and TOKENIZER_EDITS
    lead: tuple[int, ...] | None = None  # special tokens in front; None: the tokenizer's own
    trail: tuple[int, ...] | None = None
    specials_after_cut: bool = False  # `lead` and `trail` replace the tokenizer's after truncation
    max_length: int = 0  # 0: the tokenizer's and the model's own limit
    truncation_side: str = ""  # "": the tokenizer's own
    cut_specials: bool = False  # truncate by slicing the finished ids
    max_characters: int = 0
    token_ids: tuple[int, ...] | None = None  # these, whatever the text
    # Wiring
    position_shift: int = 0
    position_step: int = 1
    attention: str = ""  # "causal" or "bidirectional"; "": the model's own
    window: int | None = None  # how far from itself a token may look
    pad_to: int = 0
    pad_side: str = "right"
    pads_attended: bool = False
    pads_pooled: bool = False
    activation: str = ""
    weights: str = ""  # a rounding scheme: "bfloat16", "int8/channel", "fp8/tensor/all"
    checkpoint: tuple[str, ...] = ()  # name and revision of another checkpoint, whose tensors replace ours
    unloaded: str = ""  # a tensor that keeps its initial zeros or ones
    # Pooling
    layer: int = -1
    before_norm: bool = False
    pooling: tuple[str, ...] = ("mean",)  # several modes are concatenated
    include_prompt: bool = True
    unpooled: tuple[int, int] = (0, 0)  # further tokens left out, in front and behind
    # Finishing
    modules: tuple[str, ...] = ()  # after the pooler: "Dense:2_Dense", "LayerNorm:3_LayerNorm", "Normalize:"
    normalize: bool = False  # a Normalize module at the very end
    dimensions: int = 0  # 0: all
    cut_before_normalizing: bool = False

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Recipe:
        values: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
        return cls(**values)
