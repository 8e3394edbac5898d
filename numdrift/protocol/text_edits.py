"""The ways in which an engine may clean and split a text differently. Each name completes "The engine ..."."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

HANGUL = r"\uac00-\ud7a3"
KANA = r"\u3040-\u30ff"
HAN = r"\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
ASCII_PUNCTUATION = r"!-/:-@\[-`{-~"  # BERT counts the symbols too


def _without_marks(form: Literal["NFD", "NFKD"], text: str) -> str:
    return "".join(char for char in unicodedata.normalize(form, text) if not unicodedata.combining(char))


def _with_controls_as(substitute: str, text: str) -> str:
    return "".join(substitute if unicodedata.category(c) in ("Cc", "Cf") and c not in "\t\n\r" else c for c in text)


def _bases(text: str) -> str:
    return "".join(unicodedata.normalize("NFD", char)[0] for char in text)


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
    "drops control and format characters": lambda text: _with_controls_as("", text),
    "turns control and format characters into spaces": lambda text: _with_controls_as(" ", text),
    "splits Hangul into syllables": lambda text: re.sub(f"([{HANGUL}])", r" \1 ", text),
    "splits kana into characters": lambda text: re.sub(f"([{KANA}])", r" \1 ", text),
    "splits CJK characters": lambda text: re.sub(f"([{HAN}])", r" \1 ", text),
    "drops characters beyond U+FFFF": lambda text: re.sub("[\\U00010000-\\U0010ffff]", "", text),
}
# Edits with the same slot are alternatives, so a hypothesis holds only one of them.
TEXT_EDIT_SLOTS = {
    **dict.fromkeys(("strips outer whitespace", "collapses whitespace", "collapses inner whitespace"), "whitespace"),
    **dict.fromkeys(("strips accents", "strips combining marks", "decomposes and strips combining marks"), "accents"),
}


@dataclass(frozen=True)
class TokenizerEdit:
    """A change inside the tokenizer. Patterns are in Oniguruma's syntax."""

    slot: str  # edits with the same slot exclude each other
    before: Callable[[str], str] = str
    bert: dict[str, bool] = field(default_factory=dict)  # settings of a BERT normalizer
    skips_normalizer: bool = False
    recomposes: bool = False  # NFC after the normalizer
    replaces: tuple[str, str] | None = None  # a pattern and its replacement, applied after the normalizer
    splits_at: str = ""  # a pattern that a WordPiece tokenizer splits off as a word, besides splitting at spaces
    unknown: Literal["", "dropped", "merged", "by character", "skipped"] = ""
    longest_word: int = 0
    spells_out_specials: bool = False


TOKENIZER_FILE = "follows tokenizer.json as written"
TOKENIZER_EDITS = {
    "keeps case and accents": TokenizerEdit("case", bert={"lowercase": False, "strip_accents": False}),
    "keeps case": TokenizerEdit("case", bert={"lowercase": False, "strip_accents": True}),
    "keeps accents": TokenizerEdit("marks", bert={"strip_accents": False}),
    "reduces each character to the first of its decomposition, Hangul syllables too": TokenizerEdit(
        "marks", before=_bases, bert={"strip_accents": False}
    ),
    "does not decompose Hangul syllables": TokenizerEdit("marks", recomposes=True),
    "does not split CJK characters": TokenizerEdit("CJK", bert={"handle_chinese_chars": False}),
    "keeps control and format characters": TokenizerEdit("controls", bert={"clean_text": False}),
    "skips the tokenizer's normalizer": TokenizerEdit("normalizer", skips_normalizer=True),
    "does not split words at punctuation": TokenizerEdit("splitting", splits_at=r"\s"),
    "does not split words at symbols such as $ and +": TokenizerEdit("splitting", splits_at=r"\p{P}"),
    "splits words only at ASCII punctuation": TokenizerEdit("splitting", splits_at=f"[{ASCII_PUNCTUATION}]"),
    "splits words at every symbol, emoji included": TokenizerEdit("splitting", splits_at=r"[\p{P}\p{S}]"),
    "keeps a run of punctuation together": TokenizerEdit("splitting", splits_at=r"[^\w\s]+"),
    "does not split words at apostrophes": TokenizerEdit("splitting", splits_at=rf"(?!')[\p{{P}}{ASCII_PUNCTUATION}]"),
    "cuts non-ASCII punctuation after its first byte, which leaves unknown tokens": TokenizerEdit(
        "bytes", replaces=(r"(?![\x00-\x7f])\p{P}", " \ufffd \ufffd")
    ),
    "drops unknown words": TokenizerEdit("unknown", unknown="dropped"),
    "merges unknown tokens that follow each other": TokenizerEdit("unknown", unknown="merged"),
    "marks only the unknown characters of a word as unknown": TokenizerEdit("unknown", unknown="by character"),
    "skips the unknown characters of a word": TokenizerEdit("unknown", unknown="skipped"),
    "splits very long words instead of marking them unknown": TokenizerEdit("long words", longest_word=1000),
    "reads a special token's name in a text as plain text": TokenizerEdit("specials", spells_out_specials=True),
    TOKENIZER_FILE: TokenizerEdit("file"),
}
