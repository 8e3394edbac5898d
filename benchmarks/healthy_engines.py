"""How high do noise ratios get on healthy transformers? python benchmarks/healthy_engines.py MODEL ... [--keep FOLDER]

It runs on a GPU if there is one, in each dtype with fused and with eager attention, through `Lab` alone.
"""

import argparse
import contextlib
import io
import itertools
from pathlib import Path

import numdrift as nd
from numdrift import experiments

DATA = Path(__file__).parents[1] / "data"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--dtypes", nargs="*", default=["float32", "float16", "bfloat16"])
    parser.add_argument("--keep", help="a folder for the captures")
    arguments = parser.parse_args()
    for model in arguments.models:
        lab = nd.Lab(model, truncate=True, folder=arguments.keep)
        texts = nd.read_texts(DATA / ("prompts.jsonl" if lab.output == "logprobs" else "texts.jsonl"))
        for dtype, attention in itertools.product(arguments.dtypes, ("sdpa", "eager")):
            spec = f"hf:dtype={dtype},attn_implementation={attention}"
            with contextlib.redirect_stdout(io.StringIO()):
                findings = lab.compare(lab.capture(spec, texts)).findings
                trace = experiments.trace_layers(lab, spec, texts[:8])
            verdicts = ", ".join(sorted({finding.verdict for finding in findings}))
            outputs = f"{findings[0].metrics['noise_ratio']:.2f} ({verdicts})"
            stages = f"{trace.worst.own_ratio:.2f} ({trace.verdict})"
            print(f"{Path(model).name}, {dtype}, {attention}: outputs {outputs}, stages {stages}", flush=True)


if __name__ == "__main__":
    main()
