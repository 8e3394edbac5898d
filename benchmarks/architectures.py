"""Which architectures get a truth, and what is the verdict on healthy engines? Prints the table of docs/benchmarks.md.

python benchmarks/architectures.py [--engine vllm] [NAME ...]
"""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path

import tiny_checkpoints
from tabulate import tabulate

from numdrift import Lab, Report, read_texts
from numdrift.records.files import bundled, slug
from numdrift.records.results import HEALTHY, Finding
from numdrift.records.wording import times

DTYPES = ("float32", "bfloat16")
TEXTS = [text for text in read_texts(bundled("data") / "texts.jsonl") if len(text.encode()) < 70][:12]
WITHOUT_KERNELS = 'compilation_config={"custom_ops": ["none"]}'
WORST_FIRST = ("defect", "inconclusive", "not-run", *HEALTHY)


def findings_of(name: str, model: str, engine: str, out: Path) -> list[Finding]:
    """Generators are judged by their logprobs and text, and encoders by their vectors."""
    report = Report(out)
    with report.trying(engine):
        if name in tiny_checkpoints.ENCODERS:
            lab = Lab(model, "embeddings", folder=out)
            report.add(lab.compare(lab.capture(engine, TEXTS)))
        else:
            lab = Lab(model, "logprobs", folder=out)
            capture = lab.capture(engine, TEXTS, generation={"new_tokens": 8, "samples": 64})
            report.add(lab.diagnose(lab.compare(capture)))
    return report.result.findings


def cell(findings: list[Finding]) -> str:
    """The worst verdict, and the noise ratio of the vectors or logprobs."""
    judged = [finding for finding in findings if finding.verdict != "not-run"] or findings
    worst = min(judged, key=lambda finding: WORST_FIRST.index(finding.verdict))
    ratio = findings[0].metrics.get("noise_ratio")
    return f"`{worst.verdict}`" + (f", {times(ratio)}" if ratio else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="the start of an architecture's name (default: all)")
    parser.add_argument("--engine", default="vllm", metavar="SPEC", help="a vllm or hf engine, without a dtype")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="keep the reports and logs here")
    arguments = parser.parse_args()
    rows, remarks = [], []
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        for name in [name for name in tiny_checkpoints.ALL if name.startswith(tuple(arguments.names or [""]))]:
            folder = (arguments.out or Path(scratch)) / slug(name)
            model, row = tiny_checkpoints.save(name, folder, arguments.seed)[0], [name]
            for dtype in DTYPES:
                engine = f"{arguments.engine}{',' if ':' in arguments.engine else ':'}dtype={dtype}"
                is_vllm = engine.startswith("vllm")
                if is_vllm and "vision" in name:  # these checkpoints have no image processor
                    engine += ",language_model_only=true"
                findings = findings_of(name, model, engine, folder / f"report-{dtype}")
                row.append(cell(findings))
                if is_vllm and "defect" in row[-1]:  # if plain torch operations cure it, the truth is not at fault
                    plain = findings_of(name, model, f"{engine},{WITHOUT_KERNELS}", folder / f"plain-{dtype}")
                    row[-1] += f"; without vLLM's own kernels {cell(plain)}"
                notable = [f for f in findings if f.verdict in WORST_FIRST[:2] or len(findings) == 1]
                remarks += [f"- {name}, {f.subject}: {f.summary}" for f in notable if f.verdict not in HEALTHY]
            rows.append(row)
            print(json.dumps(row, ensure_ascii=False), flush=True)
    print(tabulate(rows, ["Architecture", *DTYPES], "github"), *remarks, sep="\n")


if __name__ == "__main__":
    main()
