"""Whether the inputs are what the model takes: pairs for a reranker, and single texts for an embedder or generator."""

from __future__ import annotations

import re
from pathlib import PurePath
from typing import TYPE_CHECKING, TypeVar

from numdrift.protocol.inputs import Input
from numdrift.records.errors import InputError

if TYPE_CHECKING:
    from numdrift.inputs.model import Model

CROSS_ENCODER_FIELDS = ("sentence_transformers", "sbert_ce_default_activation_function")
GIVE_PAIRS = "name the file's columns `query` and `document`, or in Python give (query, document) tuples"


Item = TypeVar("Item")


class FileTexts(list[Item]):
    """Texts that know what else their table held."""

    def __init__(self, texts: list[Item], unread: str, custom_ids: list[str]) -> None:
        super().__init__(texts)
        self.unread = unread  # the other columns of prose, unless the user chose this one
        self.custom_ids = custom_ids  # by text, the request of a batch that sent it


def like(original: object, converted: list[Item]) -> list[Item]:
    """The same texts in another form, which still know what `original` knew of its table."""
    return FileTexts(converted, original.unread, original.custom_ids) if isinstance(original, FileTexts) else converted


def is_reranker(model: Model) -> bool:
    """One that says so. The files of many, such as BGE's, are just those of a classifier with one label."""
    if not (model.is_scorer and model.config and len(model.labels) == 1):
        return False
    is_cross_encoder = model.declares_pooling or any(field in model.config for field in CROSS_ENCODER_FIELDS)
    is_called_so = re.search("rerank|cross.?encoder", PurePath(model.source.name).name, re.IGNORECASE)
    return is_cross_encoder or not model.source.classifies or bool(is_called_so)


def check_sides(model: Model, texts: list[Input], source: str = "texts") -> None:
    if pairs := sum(text.is_pair for text in texts):
        if pairs < len(texts) or not model.is_scorer:
            raise InputError(
                f"Some of the {source} are a query with a document, which only a reranker takes, and then for all. To"
                " use one side, pick its column with `--column NAME`."
            )
    elif is_reranker(model):
        raise InputError(
            f"{model.source.name} is a reranker, which scores a query with a document, and the {source} are not pairs."
            f" To give pairs, {GIVE_PAIRS}."
        )
    elif isinstance(texts, FileTexts) and texts.unread and model.is_scorer and len(model.labels) == 1:
        raise InputError(
            f"{model.source.name} gives one score, as a reranker does, and the {source} came with other words that"
            f" would not be judged, in column {texts.unread}. If it scores pairs, {GIVE_PAIRS}. If it scores single"
            " texts, pick their column with `--column NAME`."
        )
