"""How far apart are healthy engines, as a multiple of the scale that is used without a reference?"""

from __future__ import annotations

import argparse
import contextlib
import io

import numdrift as nd
from numdrift import experiments
from numdrift.engines.keys import DTYPES
from numdrift.inputs.parameters import EMBEDDER, GENERATOR
from numdrift.records.files import bundled

BASELINE, ENGINES = "hf:attn_implementation=sdpa", ("hf:attn_implementation=eager", "vllm:enforce_eager=true")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[EMBEDDER, GENERATOR])
    parser.add_argument("--reference", action="store_true", help="judge by measured floors, for comparison")
    given = parser.parse_args()
    for model in given.models:
        lab = nd.Lab(model, reference=given.reference, truncate=True)
        texts = nd.read_texts(bundled("data") / ("prompts.jsonl" if lab.output == "logprobs" else "texts.jsonl"))[:40]
        for dtype in DTYPES:
            baseline, engines = f"{BASELINE},dtype={dtype}", [f"{engine},dtype={dtype}" for engine in ENGINES]
            with contextlib.redirect_stdout(io.StringIO()):
                outputs = [lab.compare(lab.capture(engine, texts), baseline) for engine in engines]
                traces = [experiments.trace_layers(lab, engine, texts[:8], against=baseline) for engine in engines]
            for engine, pair, trace in zip(engines, outputs, traces):
                figures = f"outputs {pair.ratio:.2f} ({pair.verdict}), stages {trace.ratio:.2f} ({trace.verdict})"
                print(f"{model} {engine}: {figures}, traced outputs {trace.comparison.ratio:.2f}", flush=True)


if __name__ == "__main__":
    main()
