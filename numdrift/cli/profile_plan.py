"""From the flags of `numdrift profile` to a plan."""

from __future__ import annotations

import argparse
import json
import math
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from numdrift.load.plan import (
    BACKENDS,
    GENERATING,
    PATHS,
    QUEUE_TIMINGS,
    TIMINGS,
    Endpoint,
    LoadPlan,
    endpoint_at,
    key_header,
    queries_and_texts,
)
from numdrift.load.workload import logprob_fields
from numdrift.records.errors import InputError
from numdrift.records.urls import SECRET_NAME, check_url, endpoint_path

GOODPUT_NAMES = {"time_to_first_token": "ttft", "inter_token_latency": "tpot", "request_latency": "e2el"}
API_PATH = re.compile(r"/v\d|/embeddings|/completions|/rerank")
MOST_TEXTS = 10**7


def _pairs(flag: str, items: list[str]) -> dict[str, str]:
    found = [re.fullmatch(r"\s*([\w.-]+)\s*[:=]\s*([^\r\n]*)", item) for item in items]
    if not all(found):
        raise InputError(f"{flag} takes NAME:VALUE. Quote a value that holds a space.")  # not shown: may be a secret
    return {match[1]: match[2] for match in found if match}


def _extra(arguments: argparse.Namespace) -> dict[str, Any]:
    def value_of(text: str) -> Any:
        try:
            return json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            return text

    extra = {
        name: value for name in ("temperature", "top_p", "top_k") if (value := getattr(arguments, name)) is not None
    }
    for item in arguments.extra_inputs:
        if isinstance(fields := value_of(item), dict):
            extra |= fields
        else:
            extra |= {name: value_of(text) for name, text in _pairs("--extra-inputs", [item]).items()}
    body = {} if arguments.extra_body is None else value_of(arguments.extra_body)
    if not isinstance(body, dict):
        raise InputError("""--extra-body takes a JSON object, such as '{"min_p": 0.1}'.""")
    return extra | body


def _shown_timings(named: str | None) -> tuple[str, ...]:
    names = TIMINGS if named is None else tuple(name.strip() for name in named.split(","))
    if not set(names) <= {*TIMINGS, *QUEUE_TIMINGS}:
        raise InputError(f"--percentile-metrics takes {', '.join([*TIMINGS, *QUEUE_TIMINGS])}, not {named!r}.")
    return names


def _url(arguments: argparse.Namespace, endpoint: Endpoint) -> str:
    host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host  # IPv6
    base = arguments.url or f"{host}:{arguments.port}"
    base = base if "://" in base else f"http://{base}"
    check_url(base)
    parts = urlsplit(base)
    path = endpoint_path(parts, PATHS[endpoint])
    if arguments.endpoint:
        path = f"{parts.path.rstrip('/').removesuffix('/v1')}/{arguments.endpoint.lstrip('/')}"
    elif not API_PATH.search(parts.path):  # then it is a gateway's prefix, as both tools read it
        path = endpoint_path(parts._replace(path=parts.path.rstrip("/") + "/v1"), PATHS[endpoint])
    return f"{parts.scheme}://{parts.netloc}{path}"


def _endpoint(arguments: argparse.Namespace) -> Endpoint:
    # To GenAI-Perf, `--backend vllm` names the server's software and not an endpoint.
    of_backend = BACKENDS.get(arguments.backend) if arguments.backend != "vllm" else None
    if of_backend and arguments.endpoint_type not in (None, of_backend):
        raise InputError("--endpoint-type and --backend name different endpoints. Keep one.")
    path = (arguments.endpoint or arguments.url or "").rstrip("/")
    if endpoint := arguments.endpoint_type or of_backend or endpoint_at(path):
        return endpoint
    return "rankings" if path.endswith("/ranking") else "completions"


def _numbers(flag: str, texts: list[str], most: float) -> list[float]:
    try:
        if all(0 <= float(text) <= most for text in texts):
            return [float(text) for text in texts]
    except ValueError:
        pass
    raise InputError(f"{flag} takes numbers from 0 to {most:g}, not {', '.join(texts)}.")


def metadata_of(arguments: argparse.Namespace) -> dict[str, str]:
    metadata = _pairs("--metadata", arguments.metadata)
    if any(SECRET_NAME.search(name) for name in metadata):
        raise InputError("--metadata is saved with the result, so it cannot hold a secret.")
    return {"dtype": arguments.dtype, **metadata} if arguments.dtype else metadata


def _texts(arguments: argparse.Namespace, endpoint: Endpoint) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """For rankings also the queries. GenAI-Perf keeps those and the passages in two files of one folder."""
    from numdrift.inputs.texts import read_texts

    path, how = Path(arguments.input_file), {"encoding": arguments.encoding, "header": arguments.header_line}
    if endpoint == "rankings" and path.is_dir():
        return tuple(read_texts(path / "queries.jsonl")), tuple(read_texts(path / "passages.jsonl"))
    try:
        return queries_and_texts(read_texts(arguments.input_file, arguments.column or "", **how), endpoint)
    except InputError as error:  # here `--header` is one of HTTP, as in the other tools
        raise InputError(str(error).replace("`--header ", "`--header-line ")) from None


def plan_of(arguments: argparse.Namespace) -> LoadPlan:
    endpoint, like_genai_perf = _endpoint(arguments), bool(arguments.endpoint_type)
    generates = endpoint in GENERATING
    if generates and arguments.batch_size > 1:
        raise InputError("--batch-size is for embeddings and rankings. For generation, raise --concurrency.")
    if not generates and arguments.stream:
        raise InputError("Embeddings and rankings cannot be streamed. Leave --streaming out.")
    if arguments.dataset_name and (arguments.dataset_name == "custom") != bool(arguments.input_file):
        raise InputError("--dataset-name custom and --dataset-path go together.")
    queries, texts = _texts(arguments, endpoint) if arguments.input_file else ((), ())
    limits = {GOODPUT_NAMES.get(name, name): ms for name, ms in _pairs("--goodput", arguments.goodput).items()}
    stream = generates and (not like_genai_perf if arguments.stream is None else arguments.stream)
    if not limits.keys() <= ({"ttft", "tpot", "e2el"} if stream else {"e2el"}):
        raise InputError("--goodput takes e2el, and for streamed replies also ttft and tpot.")
    requests = arguments.num_prompts or (100 if like_genai_perf else 1000)
    if requests * arguments.batch_size > MOST_TEXTS:
        raise InputError(f"A run sends at most {MOST_TEXTS:,} texts. Lower the request count or the batch size.")
    headers = {name.title(): value for name, value in _pairs("--header", arguments.header).items()}
    one_at_a_time = like_genai_perf and math.isinf(arguments.request_rate)
    plan = LoadPlan(
        url=_url(arguments, endpoint),
        endpoint=endpoint,
        model=arguments.served_model_name or arguments.model,
        tokenizer=arguments.tokenizer or arguments.model,
        stream=stream,
        headers=key_header(arguments.api_key_env) | headers,
        requests=requests,
        texts=texts,
        queries=queries,
        chat_template=endpoint == "completions" and not (like_genai_perf or arguments.skip_chat_template),
        batch_size=arguments.batch_size,
        input_tokens=arguments.random_input_len or (1024 if generates else 128),
        input_stddev=arguments.synthetic_input_tokens_stddev,
        output_tokens=arguments.random_output_len or (256 if arguments.dataset_name == "custom" else 128),
        range_ratio=arguments.random_range_ratio,
        seed=arguments.seed,
        concurrency=arguments.max_concurrency or (1 if one_at_a_time else None),
        rate=arguments.request_rate,
        burstiness=arguments.burstiness,
        warmups=arguments.num_warmups,
        timeout=arguments.timeout,
        silence=arguments.silence,
        dtype=arguments.dtype or "",
        tolerance=arguments.tolerance,
        goodput=dict(zip(limits, _numbers("--goodput", list(limits.values()), math.inf))),
        percentiles=tuple(_numbers("--metric-percentiles", arguments.metric_percentiles.split(","), 100)),
        shown_timings=_shown_timings(arguments.percentile_metrics),
    )
    if generates and (arguments.ignore_eos or not (like_genai_perf or texts)):
        plan.extra["ignore_eos"] = True
    if generates and arguments.logprobs is not None:
        plan.extra.update(logprob_fields(plan, arguments.logprobs))
    plan.extra.update(_extra(arguments))
    if plan.ranks:
        plan.extra.pop("rankings", None)  # GenAI-Perf's name for TEI's shape, which every request has
    return plan
