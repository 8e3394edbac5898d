"""Benchmark an OpenAI-compatible server, and check its answers under load.

It takes the flags of GenAI-Perf and of `vllm bench serve`. With --endpoint-type it sends 100 requests, one at a time
and not streamed; without, 1,000 requests, all at once and streamed. State the lengths and the count when you compare
with another tool, since the defaults differ.
"""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

MOST_REQUESTS = 10**7
MOST_TOKENS = 10**7


def _number(kind: type, least: float, most: float = math.inf, *, above: bool = False) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        try:
            if least <= (value := kind(text)) <= most and not (above and value == least):
                return value
        except ValueError:
            pass
        wanted = "whole number" if kind is int else "number"
        bounds = f"above {least:,}" if above else f"from {least:,}"
        if most < math.inf:
            bounds += f" to {most:,}"
        raise argparse.ArgumentTypeError(f"must be a {wanted} {bounds}, not {text!r}")

    return read


def add_arguments(parser: argparse.ArgumentParser) -> None:
    positive = _number(float, 0, above=True)
    requests = _number(int, 1, MOST_REQUESTS)
    tokens = _number(int, 1, MOST_TOKENS)
    add = parser.add_argument_group("server").add_argument
    add("-m", "--model", required=True, help="the model's name, on the server and on Hugging Face")
    add("--served-model-name", help="its name on the server, if that differs")
    add("--tokenizer", help="Hugging Face name or folder, for synthetic text (default: the model)")
    add("-u", "--url", "--base-url", help="default: from --host and --port")
    add("--host", default="127.0.0.1")
    add("--port", type=_number(int, 1, 65535), default=8000)
    add("--endpoint", help="the path, if it is not the usual one")
    add("--endpoint-type", choices=("embeddings", "completions", "chat", "rankings"))
    add("--backend", choices=("vllm", "openai", "openai-chat", "openai-embeddings", "vllm-rerank"))
    add("--service-kind", choices=("openai",))
    add("-H", "--header", nargs="+", action="extend", default=[], metavar="NAME:VALUE", help="never saved")
    add("--api-key-env", metavar="NAME", help="the variable that holds the key (default: no key is sent)")
    add = parser.add_argument_group("workload").add_argument
    add("--num-prompts", "--request-count", type=requests, help="default 1000, or 100 with --endpoint-type")
    add("--dataset-name", choices=("random", "custom"))
    add("--input-file", "--dataset-path", metavar="FILE", help="texts, in any format that --texts takes")
    add("--column", help="which column of that file")
    add("--header-line", default="", metavar="LINE", help="the line of that file that names the columns, or `none`")
    add("--encoding", default="", metavar="NAME", help="the file's encoding, such as windows-1251 (default: detected)")
    add("--skip-chat-template", action="store_true", help="send a custom dataset's prompts as they are")
    add("-b", "--batch-size", "--batch-size-text", "--random-batch-size", type=_number(int, 1, 10**5), default=1)
    add(
        "--random-input-len",
        "--input-len",
        "--synthetic-input-tokens-mean",
        "--isl",
        type=tokens,
        help="default 1024; 128 for embeddings",
    )
    add("--synthetic-input-tokens-stddev", type=_number(float, 0, MOST_TOKENS), default=0)
    add(
        "--random-output-len",
        "--custom-output-len",
        "--output-len",
        "--output-tokens-mean",
        "--osl",
        type=tokens,
        help="default 128; 256 for a custom dataset",
    )
    add("--random-range-ratio", type=_number(float, 0, 0.999), default=0)
    add("--seed", "--random-seed", type=_number(int, 0), default=0)
    add("--streaming", dest="stream", action="store_true", default=None)
    add(
        "--no-stream",
        dest="stream",
        action="store_false",
        default=None,
        help="ask for whole replies; in `vllm bench serve` this flag only changes how the dataset is loaded",
    )
    add("--ignore-eos", action="store_true", help="on by default for vLLM's random dataset")
    add("--temperature", type=_number(float, 0))
    add("--top-p", type=_number(float, 0, 1, above=True))
    add("--top-k", type=_number(int, -1))
    add("--logprobs", type=_number(int, 0))
    add("--extra-inputs", nargs="+", action="extend", default=[], metavar="KEY:VALUE", help="further fields, or JSON")
    add("--extra-body", metavar="JSON", help="further fields, as one JSON object")
    add = parser.add_argument_group("traffic").add_argument
    add("--max-concurrency", "--concurrency", type=requests)
    add("--request-rate", type=positive, default=math.inf, help="requests per second (default inf)")
    add("--burstiness", type=positive, default=1.0)
    add(
        "--num-warmups",
        "--warmup-request-count",
        type=_number(int, 0, MOST_REQUESTS),
        default=0,
        help="at least one is always sent",
    )
    add("--timeout", type=positive, default=6 * 3600.0, help="seconds for one request (default 6 hours)")
    add(
        "--silence",
        type=positive,
        default=120.0,
        help="end the run if the server sends nothing for this many seconds (default 120)",
    )
    add = parser.add_argument_group("results").add_argument
    add(
        "--dtype",
        choices=("float32", "float16", "bfloat16"),
        help="the server's dtype, which says how much is rounding",
    )
    add("--tolerance", type=positive, help="largest accepted error: relative L2 for vectors, else absolute")
    add("--goodput", nargs="+", action="extend", default=[], metavar="KEY:MS", help="limits on ttft, tpot and e2el")
    add("--metric-percentiles", default="99", help="such as 50,90,99")
    add("--percentile-metrics", metavar="NAMES", help="the timings to print (default ttft,tpot,itl,e2el)")
    add("--label")
    add(
        "--metadata",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="saved with the result, such as hardware=H100",
    )
    add("--save-result", action="store_true")
    add("--result-dir", default=".")
    add("--result-filename")
    add("--artifact-dir", help="save the result here")
    add("--check", action="store_true", help="fail unless every request succeeded and the values are right")


def main(arguments: argparse.Namespace) -> int:
    from numdrift.cli.profile_plan import metadata_of, plan_of
    from numdrift.load import summary
    from numdrift.load.driver import INTERRUPTED, run_load
    from numdrift.records.files import output_folder, write_json
    from numdrift.records.results import exit_status
    from numdrift.records.sentences import Public

    plan, metadata = plan_of(arguments), metadata_of(arguments)
    saves = arguments.save_result or arguments.artifact_dir or arguments.result_filename
    folder = output_folder(arguments.artifact_dir or arguments.result_dir) if saves else None
    found = run_load(plan)
    figures = summary.summarize(found)
    finding = summary.finding_of(Public(plan.endpoint), found, figures)
    if found.completed or found.failures:
        print(summary.tables(plan, figures), end="\n\n")
    print(f"{finding.verdict}: {finding.summary}", file=sys.stdout if found.duration else sys.stderr)
    for remark in [*summary.client_warnings(figures), *summary.remarks(found)]:
        print(f"Note: {remark}")
    if folder and found.duration:
        figures |= {"backend": arguments.backend or figures["backend"], "label": arguments.label}
        figures |= {"model_id": arguments.model, "verdict": finding.verdict, "summary": finding.summary}
        parts = (arguments.label or figures["backend"], f"{plan.rate}qps", Path(arguments.model).name, figures["date"])
        path = folder / (arguments.result_filename or "-".join(parts).replace("/", "-") + ".json")
        write_json(path, {**metadata, **figures})
        print(f"Result: {path}")
    if found.ending == INTERRUPTED:
        raise KeyboardInterrupt
    could_not_run = bool(found.ending) or finding.verdict == "not-run"
    return exit_status([finding], arguments.check, could_not_run)
