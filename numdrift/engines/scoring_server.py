"""Engine `openai` for rerankers and classifiers: the endpoints of vLLM, TEI and SGLang."""

from __future__ import annotations

import itertools
from functools import cached_property
from urllib.parse import urlsplit

import numpy as np

from numdrift.engines.connection import Connection
from numdrift.engines.replies import MALFORMED
from numdrift.engines.server_software import server_environment
from numdrift.inputs.model import Model
from numdrift.inputs.scores import rerank_fields, scores_in
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Input, are_pairs
from numdrift.records.errors import EngineError
from numdrift.records.spec import EngineSpec
from numdrift.records.wording import count

FOR_PAIRS, FOR_TEXTS = ("rerank", "v1/rerank", "score"), ("classify", "predict")


class ScoringServer:
    def __init__(self, spec: EngineSpec, model: Model, prompt: str | None, truncate: bool) -> None:
        self.connection, self.labels = Connection(spec, model.source.name), model.labels
        self.options = {"prompt": prompt or "", **self.connection.options}
        self.fields = {"truncate_prompt_tokens": -1, "truncate": True} if truncate else {}
        if not model.recipe.score_activations:
            self.fields["raw_scores"] = True  # or TEI applies a sigmoid or softmax of its own; other servers ignore it
        named = urlsplit(spec.get("url")).path.rstrip("/").rpartition("/")[2]
        self.endpoint = named if named in FOR_PAIRS + FOR_TEXTS else ""
        self.is_named = bool(self.endpoint)

    @cached_property
    def environment(self) -> dict[str, str]:
        return server_environment(self.connection)

    def embed(self, texts: list[Input], keep_caches: bool = False) -> Capture:
        inputs = [text.with_prefix(self.options["prompt"]).strings for text in texts]
        usable = FOR_PAIRS if are_pairs(texts) else FOR_TEXTS
        if self.endpoint not in ("", "predict", *usable):
            raise EngineError(f"`/{self.endpoint}` does not take these inputs. End `url` in /{usable[0]}.")
        scores = self._from_first_served([self.endpoint] if self.endpoint else list(usable), inputs)
        settings = {name: self.options.get(name) for name in ("dtype", "served_model", "prompt", "batch_size")}
        settings |= {"endpoint": self.endpoint, "request_fields": self.fields, "stored_as": "text"}
        settings["route"] = urlsplit(self.connection.path_of(self._where(self.endpoint))).path
        return Capture(scores, settings=settings, environment=self.environment, inputs=texts)

    def _from_first_served(self, endpoints: list[str], inputs: list[tuple[str, ...]]) -> np.ndarray:
        for endpoint in endpoints[:-1]:
            try:
                return self._scores(endpoint, inputs)
            except EngineError as error:
                if error.status != 404:
                    raise
        return self._scores(endpoints[-1], inputs)

    def _scores(self, endpoint: str, inputs: list[tuple[str, ...]]) -> np.ndarray:
        """A request to rerank has one query."""
        size, parts = self.options["batch_size"], []
        for _, run in itertools.groupby(inputs, lambda sides: sides[0] if endpoint.endswith("rerank") else ""):
            group = list(run)
            parts += [self._ask(endpoint, group[start : start + size]) for start in range(0, len(group), size)]
        self.endpoint = endpoint
        return np.concatenate(parts)

    def _where(self, endpoint: str) -> str:
        return "" if self.is_named else f"/{endpoint}"

    def _ask(self, endpoint: str, batch: list[tuple[str, ...]]) -> np.ndarray:
        firsts, lasts = [sides[0] for sides in batch], [sides[-1] for sides in batch]
        requests = {
            "rerank": rerank_fields(firsts[0], lasts),
            "score": {"text_1": firsts, "text_2": lasts},
            "classify": {"input": firsts},
            "predict": {"inputs": batch},
        }
        request = requests[endpoint.removeprefix("v1/")] | self.fields
        reply = self.connection.post(self._where(endpoint), request)
        try:
            if len(scores := scores_in(reply, self.labels)) != len(batch):
                raise ValueError(f"{count(len(scores), 'row')} for {count(len(batch), 'input')}")
        except MALFORMED as error:
            problem = self.connection.scrubbed(str(error))
            raise EngineError(
                f"the server's reply cannot be used: {problem}. Check that `url` serves scores."
            ) from None
        return scores
