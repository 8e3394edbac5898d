"""Real bugs of vLLM, each run on its last bad and its first good release.

python benchmarks/upstream_bugs.py [NAME ...]

The releases are downloaded on first use, several GB each; `numdrift releases` lists and removes them. The exit status
is 1 unless every bad release has its cause confirmed and every good release is free of it.
"""

from __future__ import annotations

import argparse
import functools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import tiny_checkpoints

import numdrift as nd
from numdrift import experiments
from numdrift.notebook.choosing import few_of
from numdrift.protocol.inputs import as_inputs
from numdrift.records.errors import ENGINE_FAILURES
from numdrift.records.results import Finding
from numdrift.records.sentences import Public, said_by, say

DATA = Path(__file__).parents[1] / "data"
VLLM = "https://github.com/vllm-project/vllm"
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}


class Bug(NamedTuple):
    report: str
    last_bad: str
    first_good: str
    cause: str
    run: Callable[[str, Path], Finding]  # takes a release and a scratch folder
    field: str = ""  # of the config, which the cause must name


def running_sum(release: str, _: Path) -> Finding:
    """On the few texts of the short tour, which thereby shows that they are enough."""
    lab = nd.Lab("intfloat/e5-small-v2")
    capture = lab.capture(
        f"vllm:version={release},dtype=bfloat16", few_of(as_inputs(nd.read_texts(DATA / "texts.jsonl")))
    )
    return experiments.explain(lab.compare(capture)).finding


def strided_logits(release: str, _: Path) -> Finding:
    """The official wheel's kernel. Without a GPU it runs under Triton's interpreter."""
    cases = experiments.sampler_cases(None, ["reported"])
    return experiments.run_sampler(f"vllm-kernel:version={release}", cases, ["triton"]).findings[0]


def yarn(stated: dict[str, float], release: str, folder: Path) -> Finding:
    lab = nd.Lab(tiny_checkpoints.save("Llama", folder, rope_parameters=YARN | stated)[1])
    prompts = nd.read_texts(DATA / "prompts.jsonl")
    capture = lab.capture(f"vllm:version={release},dtype=float32", prompts, generation={"samples": 16})
    return lab.diagnose(lab.compare(capture)).findings[0]


BUGS = {
    "running-sum": Bug(f"{VLLM}/issues/15393", "0.9.0.1", "0.9.1", "running-sum", running_sum),
    "strided-logits": Bug(f"{VLLM}/issues/42684", "0.21.0", "0.22.0", "layout", strided_logits),
    "yarn-attention-factor": Bug(
        f"{VLLM}/pull/46280",
        "0.29.0",
        "0.30.0",
        "config",
        functools.partial(yarn, {"attention_factor": 1.0}),
        "attention_factor",
    ),
    "yarn-mscale": Bug(
        f"{VLLM}/issues/48621",
        "0.29.0",
        "0.30.0",
        "config",
        functools.partial(yarn, {"mscale": 1.0, "mscale_all_dim": 1.0}),
        "mscale",
    ),
}


def is_as_reported(bug: Bug, release: str, finding: Finding) -> bool:
    if release == bug.first_good:
        return finding.verdict in ("rounding", "identical")
    confirmed = [cause for cause in finding.causes if cause.evidence == "confirmed"]
    return finding.verdict == "defect" and [(c.id, bug.field in c.detail) for c in confirmed] == [(bug.cause, True)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BUGS)} (default: all)")
    names, rows = parser.parse_args().names or list(BUGS), []
    if unknown := set(names) - BUGS.keys():
        parser.error(f"there is no bug {unknown.pop()}. Choose from: {', '.join(BUGS)}.")
    for name in names:
        bug = BUGS[name]
        for release in (bug.last_bad, bug.first_good):
            with tempfile.TemporaryDirectory() as scratch:
                try:
                    finding = bug.run(release, Path(scratch))
                except ENGINE_FAILURES as error:
                    finding = Finding(say("vLLM {}", Public(release)), "not-run", said_by(error))
            print(f"{name} ({bug.report})\n{finding}\n", flush=True)
            causes = ", ".join(f"{cause.id} ({cause.evidence})" for cause in finding.causes)
            row = {"bug": name, "release": release, "verdict": finding.verdict, "causes": causes}
            rows.append(row | {"as reported": is_as_reported(bug, release, finding)})
    print(pd.DataFrame(rows).to_markdown(index=False, disable_numparse=True))
    return int(not all(row["as reported"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
