"""Engine `openai`: any server with OpenAI's endpoints, and advice for the programs that such a server may be."""

from __future__ import annotations

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import Field

from numdrift.engines.bench import Bench
from numdrift.engines.completions import ServerGenerator
from numdrift.engines.connection import Connection, server_environment
from numdrift.engines.engine import Embedder, Engine, Facts, Software, Switch, TextGenerator, as_set
from numdrift.engines.keys import COMMON_KEYS, COUNT, POSITIVE, TEXT, TextKey, TypedKey, one_of
from numdrift.engines.kinds import script_beside
from numdrift.engines.llama_server import LlamaServerGenerator
from numdrift.engines.server import ScoringServer, ServerEngine
from numdrift.engines.spec import EngineSpec
from numdrift.inputs.model import Model
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Input
from numdrift.records.captures import LogprobCapture
from numdrift.records.errors import InputError
from numdrift.records.public_names import API_PATH
from numdrift.records.sentences import say
from numdrift.records.urls import check_url, endpoint_path


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name):
        raise InputError("`api_key_env` takes the name of an environment variable, not the key itself.")
    return name


class OpenAiServer(Engine):
    kind = "openai"
    name = say("the server")
    described = say("a server")
    rank = 4
    colour = "#56B4E9"

    keys = COMMON_KEYS | {
        "url": TextKey(check_url),
        "served_model": TEXT,
        "api_key_env": TextKey(_variable_name),
        "prompt": TEXT,
        "batch_size": COUNT,
        "timeout": TypedKey(POSITIVE, "a number of seconds"),
        "retries": TypedKey(Annotated[int, Field(ge=0, le=10)], "a whole number from 0 to 10"),
        "encoding_format": one_of(("float", "base64")),
    }
    required_key = "url"

    outputs = ("embeddings", "scores", "logprobs")
    is_server = True
    serves_requests = True
    cuts_long_texts = False
    switches = (Switch("max_num_seqs", "batch_size", as_set(1, 64)),)

    script = script_beside(__file__)
    no_top_k = -1  # older releases of vLLM's server refuse 0

    def embedder(self, bench: Bench, spec: EngineSpec) -> Embedder:
        if bench.model.is_scorer:
            return ScoringServer(spec, bench.model, bench.prompt, bench.truncate)
        return ServerEngine(spec, bench.reference, bench.prompt, bench.truncate)

    def generator(self, bench: Bench, spec: EngineSpec, seed: int, processed: bool, plant: bool) -> TextGenerator:
        environment = server_environment(connection := Connection(spec, bench.model.source.name))
        is_llama_cpp = environment.get("server_software", "").startswith(LlamaCpp.kind)
        return (LlamaServerGenerator if is_llama_cpp else ServerGenerator)(connection, bench.reference, environment)

    def is_asked_to_chat(self, spec: EngineSpec) -> bool:
        return urlsplit(spec.get("url")).path.rstrip("/").endswith("/chat/completions")

    def capture(self, embedder: Embedder, texts: list[Input], with_token_ids: bool) -> Capture:
        capture = embedder.embed(texts)
        if with_token_ids and isinstance(embedder, ServerEngine):
            embedder.add_token_ids(capture)
        return capture

    def script_facts(self, spec: EngineSpec, model: Model, capture: Capture | LogprobCapture) -> Facts:
        settings = capture.settings
        facts = server_facts(spec.get("url"), settings["served_model"], spec)
        if not model.is_scorer:
            return facts | {"server": settings.get("server", "")}
        # Where the reranker or classifier has answered, and what else it was sent.
        url, route = urlsplit(spec.get("url")), settings["route"]
        prefix = API_PATH.sub("", route)
        return facts | {
            "url": f"{url.scheme}://{url.netloc}{prefix}",
            "route": route.removeprefix(prefix).rstrip("/"),
            "request": settings["request_fields"],
        }


def server_facts(url: str, served_model: str, spec: EngineSpec) -> Facts:
    """For any script that talks to a server."""
    parts = urlsplit(url)
    base = f"{parts.scheme}://{parts.netloc}{endpoint_path(parts._replace(query=''), '')}"
    return {
        "kind": OpenAiServer.kind,
        "url": base.rstrip("/"),
        "served_model": served_model,
        "key_variable": spec.get("api_key_env", ""),
    }


class LlamaCpp(Software):
    kind = "llama.cpp"
    name = say("llama.cpp")
    advice = {
        "pooling": say("set `--pooling`"),
        "special-tokens": say(
            "check the GGUF file's `tokenizer.ggml.add_bos_token` and `tokenizer.ggml.add_eos_token`"
        ),
        "attention-mask": say("set `--attention`"),
        "chat-template": say(
            "check `--chat-template-file`, `--jinja`, `--chat-template-kwargs`, `--reasoning-budget`, and the GGUF"
            " file's `tokenizer.chat_template`"
        ),
        "text-normalization": say("check the GGUF file's `tokenizer.ggml.pre` and any `--override-kv`"),
        "defaults": say("you can also start with `--top-k 0 --top-p 1 --min-p 0`"),
        "kv-cache": say("check `--cache-type-k`, `--cache-type-v` and `--cache-reuse`"),
        "state": say("try `--no-cache-prompt` or `--parallel 1`"),
    }


class TextEmbeddingsInference(Software):
    kind = "tei"
    name = say("TEI")
    advice = {"pooling": say("set `--pooling`"), "prompt": say("check `--default-prompt`")}


OPENAI = OpenAiServer()
LLAMA_CPP = LlamaCpp()
TEI = TextEmbeddingsInference()
