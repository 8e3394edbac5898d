"""llama.cpp's server. Its own endpoints tell what OpenAI's do not: the ids of a prompt, and of every token written."""

from __future__ import annotations

from typing import Any

from numdrift.engines.completions import CERTAIN, Generated, ServerGenerator, chat_fields
from numdrift.engines.replies import TokenLogprobs, parse_logprobs
from numdrift.protocol.capture import TOP, Continuation, active
from numdrift.protocol.inputs import Input
from numdrift.records.errors import EngineError
from numdrift.records.sentences import say

HALF_BITS = 15  # for a weight; a file with fewer is quantized
USUAL_ORDER = ["penalties", "temperature", "top_k", "top_p", "min_p"]  # as in transformers
TOP_LISTS = (TOP, 256, 2**20)  # in which a token is looked for, in turn
TIMINGS = {"cached": "cache_n", "drafted": "draft_n", "accepted": "draft_n_accepted"}


class LlamaServerGenerator(ServerGenerator):
    def told_settings(self) -> dict[str, Any]:
        meta = self.connection.get("models")["data"][0]["meta"]
        generation = self.connection.get("/props")["default_generation_settings"]
        own = generation["params"]
        defaults = active({**own, "repetition_penalty": own["repeat_penalty"]})
        order = [name for name in own["samplers"] if name in USUAL_ORDER[1:]]
        return {
            "server": "llama.cpp",
            "quantization": "gguf" if 8 * meta["size"] < HALF_BITS * meta["n_params"] else None,
            "weight_bytes": meta["size"],
            "max_length": generation["n_ctx"],
            "defaults": {name: round(value, 6) for name, value in defaults.items()},
            "temperature_last": order[-1:] == ["temperature"],
            "speculative": any(slot.get("speculative") for slot in self._slots()),
        }

    def _slots(self) -> list[dict[str, Any]]:
        return self.connection.get("/slots") or []

    def running(self) -> int | None:
        slots = self._slots()
        return sum(slot["is_processing"] for slot in slots) if slots else None

    def caching(self, keep_caches: bool) -> dict[str, Any]:
        return {"cache_prompt": keep_caches}

    def sampling(self, settings: dict[str, float]) -> dict[str, Any]:
        """A request that states the filters also states their order."""
        if "top_p" not in settings:
            return settings
        return {**settings, "repeat_penalty": settings["repetition_penalty"], "samplers": USUAL_ORDER}

    def tokenized(self, prompt: Input) -> list[int]:
        post = self.connection.post
        text = post("/apply-template", chat_fields(prompt))["prompt"] if prompt.is_conversation else prompt.text
        return post("/tokenize", {"content": text, "add_special": True})["tokens"]

    def score(self, sequences: list[list[int]]) -> list[list[float]]:
        raise EngineError(say("llama.cpp returns none."))

    def written_in(self, reply: Any) -> Continuation | None:
        """Up to the first drafted token, whose logprob is a stand-in."""
        if row := super().written_in(reply):
            known = next((at for at, top in enumerate(row.top) if not top), len(row.top))
            return Continuation(row.tokens[:known], row.logprobs[:known], row.top[:known])
        return None

    def completion(self, prompt: list[int], tokens: int, fields: dict[str, Any]) -> Generated:
        """It gives no logprob for a token that ends inside a character, or that it had drafted."""

        def read(reply: Any) -> Generated:
            written, entries = reply["tokens"], _entries(reply)
            generated = []
            for at, token in enumerate(written):
                entry = entries.pop(0) if entries and entries[0].token == token else None
                generated.append(
                    entry if entry and entry.top else self._asked_anew(prompt + written[:at], token, fields)
                )
            seen = {name: reply["timings"][own] for name, own in TIMINGS.items() if own in reply["timings"]}
            return generated, True, seen | {"stopped": int(reply["stop_type"] in ("eos", "word"))}

        request = {"prompt": prompt, "n_predict": tokens, "n_probs": TOP, "return_tokens": True, **fields}
        return self._ask("/completion", request, read)

    def _asked_anew(self, context: list[int], token: int, fields: dict[str, Any]) -> TokenLogprobs:
        """Its logprobs are raw, so a forced letter brings the list in which the token stands."""
        forced = {"prompt": context, "n_predict": 1, "temperature": 0, "logit_bias": [["a", CERTAIN]]}
        for size in TOP_LISTS:
            request = {**forced, "n_probs": size, "cache_prompt": fields["cache_prompt"]}
            top = self._ask("/completion", request, lambda reply: _entries(reply)[0].top)
            if token in top:
                return TokenLogprobs(token, top[token], top)
        raise EngineError(say("llama.cpp tells no logprob for a token that it wrote. Try another release."))


def _entries(reply: Any) -> list[TokenLogprobs]:
    return parse_logprobs({"logprobs": {"content": reply.get("completion_probabilities")}}, by_id=True)
