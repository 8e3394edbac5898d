"""The clients of a server: for embeddings, and for the scores of vLLM, TEI and SGLang."""

from __future__ import annotations

import itertools
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from numdrift.engines.connection import Connection, server_environment
from numdrift.engines.reference import Reference
from numdrift.engines.replies import MALFORMED, parse_usage, parse_vectors
from numdrift.engines.spec import EngineSpec
from numdrift.inputs.model import Model
from numdrift.inputs.scores import rerank_fields, scores_in
from numdrift.inputs.vectors import stack_rows
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Input, are_pairs
from numdrift.records.errors import EngineError
from numdrift.records.sentences import Public, said_by, say
from numdrift.records.wording import count

FOR_PAIRS = ("rerank", "v1/rerank", "score")
FOR_TEXTS = ("classify", "predict")
MOST_TOKENIZED = 2000  # texts; each takes a request of its own


class ServerEngine:
    def __init__(self, spec: EngineSpec, reference: Reference, prompt: str | None, truncate: bool) -> None:
        self.connection = Connection(spec, reference.model.source.name)
        self.options = {"prompt": prompt or "", **self.connection.options}
        self.reference, self.truncate = reference, truncate

    @cached_property
    def environment(self) -> dict[str, str]:
        return server_environment(self.connection)

    def embed(self, texts: list[Input], keep_caches: bool = False) -> Capture:
        size, rows, tokens = self.options["batch_size"], [], []
        is_long = np.full(len(texts), self.truncate)
        if self.truncate and self.reference.runs:
            is_long = self.reference.uncut_lengths(texts) > self.reference.max_length
        for start in range(0, len(texts), size):
            batch = texts[start : start + size]
            reply = self._post_truncated(batch) if is_long[start : start + size].any() else self._post(batch)
            batch_rows, batch_tokens = self._parsed(reply, len(batch))
            rows += batch_rows
            tokens.append(batch_tokens)
        try:
            vectors = stack_rows(rows).astype(np.float64)
        except ValueError as error:
            raise EngineError(
                say("the server's replies cannot be used: {}. See the server's log.", said_by(error))
            ) from None
        settings = {name: self.options.get(name) for name in ("dtype", "served_model", "prompt", "batch_size")}
        settings["prompt_tokens"] = sum(filter(None, tokens)) if all(tokens) else None
        return Capture(vectors, settings={**settings, "stored_as": "text"}, environment=self.environment, inputs=texts)

    def _post(self, texts: list[Input], **extra: Any) -> Any:
        request = {"input": [self.options["prompt"] + text.text for text in texts], **extra}
        return self.connection.post("embeddings", {**request, "encoding_format": self.options["encoding_format"]})

    def _post_truncated(self, texts: list[Input]) -> Any:
        """vLLM truncates on request. A server that refuses is sent texts that are already truncated."""
        is_known = self.reference.runs
        try:
            return self._post(texts, truncate_prompt_tokens=self.reference.max_length if is_known else -1)
        except EngineError:
            return self._post(self.reference.cut(texts) if is_known else texts)

    def add_token_ids(self, capture: Capture) -> None:
        """Ask `/tokenize`, if the server has it, and truncate as the reference does."""
        if len(capture.inputs) > MOST_TOKENIZED or not self.reference.runs:
            return
        try:
            servers, rows = zip(*(self._tokenized(self.options["prompt"] + text.text) for text in capture.inputs))
        except (EngineError, *MALFORMED):
            return
        limit, special = self.reference.max_length, self.reference.facts["special_tokens"]
        kept = limit - len(special["trail"])
        capture.token_ids = [np.delete(ids, slice(kept, kept + max(0, len(ids) - limit))) for ids in rows]
        capture.settings["server"] = servers[0]

    def _tokenized(self, text: str) -> tuple[str | None, np.ndarray]:
        """Which server it is, and the ids. vLLM, llama.cpp and TEI each read their own fields and ignore the rest."""
        request = {"prompt": text, "content": text, "inputs": text, "add_special_tokens": True, "add_special": True}
        reply = self.connection.post("/tokenize", request)
        if isinstance(reply, list):
            return "tei", np.array([token["id"] for token in reply[0]], np.int32)
        ids = np.array([int(token) for token in reply["tokens"]], np.int32)
        if "token_strs" in reply:
            return "vllm", ids
        return ("llama.cpp" if set(reply) == {"tokens"} else None), ids

    def _parsed(self, reply: Any, texts: int) -> tuple[list[np.ndarray | None], int | None]:
        """The vectors, and how many tokens the server counted."""
        try:
            rows = parse_vectors(reply, texts)
        except MALFORMED as error:
            raise self.connection.unusable(error, "embeddings") from None
        try:
            return rows, parse_usage(reply.get("usage")).prompt
        except MALFORMED:  # the vectors are good without it
            return rows, None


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
        inputs = [text.with_prefix(self.options["prompt"]).parts for text in texts]
        usable = FOR_PAIRS if are_pairs(texts) else FOR_TEXTS
        if self.endpoint not in ("", "predict", *usable):
            named, right = Public(self.endpoint), Public(usable[0])
            raise EngineError(say("`/{}` does not take these inputs. End `url` in /{}.", named, right))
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
            raise self.connection.unusable(error, "scores") from None
        return scores
