"""The worker behind engines `hf` and `st`. One process serves both, since importing torch is the slow part."""

from __future__ import annotations

import gc
from typing import Any

import torch

from numdrift.protocol.channel import Message
from numdrift.protocol.inputs import Input
from numdrift.protocol.recipe import ModelSource, Recipe
from numdrift.workers.huggingface.generating import TransformersGenerator
from numdrift.workers.huggingface.loading import import_model_code
from numdrift.workers.huggingface.plain import TransformersEngine
from numdrift.workers.shared_requests import GenerationRequests, InspectionRequests


def _engine_class(kind: str, output: str) -> type:
    """sentence-transformers is slow to import, and only `st` needs it."""
    if kind == "hf":
        return TransformersEngine
    if output == "scores":
        from numdrift.workers.huggingface.cross_encoder import CrossEncoderEngine

        return CrossEncoderEngine
    from numdrift.workers.huggingface.sentence import SentenceTransformerEngine

    return SentenceTransformerEngine


class HuggingFaceWorker(InspectionRequests, GenerationRequests):
    def __init__(self) -> None:
        import_model_code()

    def load(self, source: dict[str, Any], recipe: dict[str, Any], options: dict[str, Any], job: dict) -> Message:
        self.engine: Any = None
        self.generator = None
        gc.collect()
        torch.cuda.empty_cache()
        if job.get("generator"):
            self.generator = TransformersGenerator(ModelSource(**source), options)
            return Message({"device": self.generator.settings["device"], "reusable": True})
        engine_class = _engine_class(job["kind"], recipe["output"])
        self.engine = engine_class(ModelSource(**source), Recipe.from_dict(recipe), options)
        return Message({"device": self.engine.settings["device"], "reusable": True})

    def embed(self, texts: list[Input], keep_caches: bool) -> Message:
        return self.engine.embed(texts).to_message()


Worker = HuggingFaceWorker
