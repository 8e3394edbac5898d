"""The worker behind engines `hf` and `st`. One process serves both, since importing torch is the slow part."""

from __future__ import annotations

import gc
import importlib
from typing import Any

import torch

from numdrift.protocol.channel import Message
from numdrift.protocol.inputs import Input
from numdrift.protocol.recipe import ModelSource, Recipe
from numdrift.workers.generation import Generation
from numdrift.workers.huggingface.generating import Generator
from numdrift.workers.huggingface.loading import import_model_code
from numdrift.workers.tracing.inspection import Inspection

MODULES = {"hf": "plain", "st": "sentence"}


class Worker(Inspection, Generation):
    def __init__(self) -> None:
        import_model_code()

    def load(self, source: dict[str, Any], recipe: dict[str, Any], options: dict[str, Any], job: dict) -> Message:
        self.engine: Any = None
        self.generator = None
        gc.collect()
        torch.cuda.empty_cache()
        if job.get("generator"):
            self.generator = Generator(ModelSource(**source), options)
            return Message({"device": self.generator.settings["device"], "reusable": True})
        name = "cross_encoder" if (job["kind"], recipe["output"]) == ("st", "scores") else MODULES[job["kind"]]
        module = importlib.import_module(f"numdrift.workers.huggingface.{name}")
        self.engine = module.Engine(ModelSource(**source), Recipe.from_dict(recipe), options)
        return Message({"device": self.engine.settings["device"], "reusable": True})

    def embed(self, texts: list[Input], keep_caches: bool) -> Message:
        return self.engine.embed(texts).to_message()
