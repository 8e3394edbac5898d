"""Slips that are drawn at run time from the ports in ports/: is the line listed, and is a cause confirmed?

    python benchmarks/port_scorecard.py --seed 1 --slips 25 [--dtype bfloat16] [--ports llama,gpt2]

Each port gives that many mutants that run and are above the floor. A confirmed cause counts as wrong unless the
reference with it reproduces the mutant on new texts, and the mutated function has a part in its stage. A fit must also
have a stage, and be the only cause. Where the outputs are NaN, a trace of a new text must give the same formula.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import mutations
import tiny_checkpoints
import torch
from known_bugs import SENTENCES

import numdrift as nd
from numdrift import experiments
from numdrift.method.fit import fit

TEXTS = [sentence[: 20 + number] for number, sentence in enumerate(SENTENCES)]  # a token for each byte
NEW_TEXTS = [sentence[-len(text) :] for sentence, text in zip(SENTENCES, TEXTS)]  # a cause may depend on the lengths
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 48}
# The parts of a port, and the ends of the stages in which a slip in each can first show.
STAGES = {
    "embeddings": ("embeddings", "attention.norm", "residual"),
    "norm": ("norm", "attention.core"),
    "rotary": ("attention.core",),
    "attention": ("attention.qkv", "attention.core", "attention.out", "residual"),
    "mlp": ("mlp.up", "mlp.activation", "mlp.down", "output"),
    "experts": ("mlp.router", "mlp.experts", "output"),
    "residual": ("residual", "output"),
    "head": ("head", "final_norm", "output"),
}


def judged(lab: nd.Lab, slip: mutations.Slip, module: Any, dtype: str, minutes: float) -> dict[str, Any] | None:
    comparison = lab.compare(lab.capture(module, TEXTS, dtype=dtype))
    if comparison.verdict != "defect":
        return None
    diagnosis = lab.diagnose(comparison, search_minutes=minutes)
    finding, lines = diagnosis.finding, diagnosis.finding.metrics.get("source", [])
    confirmed = [cause for cause in finding.causes if cause.evidence == "confirmed"]
    is_wrong = False
    if confirmed and diagnosis.search:
        again = lab.compare(lab.capture(module, NEW_TEXTS, dtype=dtype))
        is_in_place = str(finding.where).endswith(tuple(end for part in slip.parts for end in STAGES[part]))
        is_fitted = any(own.is_fitted for own in diagnosis.search.hypothesis)
        is_in_place |= finding.where is None and not is_fitted
        if comparison.not_finite:
            placements = (
                experiments.trace_layers(lab, module, NEW_TEXTS[:1]).placement,
                diagnosis.search.look.placement,
            )
            holds = len({tuple(first["rewired"][0] for first in own.rewirings[:1]) for own in placements}) == 1
        else:
            holds = fit(again.output, diagnosis.search.hypothesis).is_solved
        is_wrong = not (is_in_place and holds) or (is_fitted and len(confirmed) > 1)
    return {
        "finding": finding,
        "lines": len(lines),
        "placed": f"{slip.port}.py:{slip.line}" in lines,
        "confirmed": bool(confirmed) and not is_wrong,
        "wrong": is_wrong,
        "broken": bool(comparison.not_finite),
    }


def scored(port: str, given: argparse.Namespace, folder: Path) -> list[dict[str, Any]]:
    changes = {} if port == "gpt2" else HEADS
    checkpoint = tiny_checkpoints.save(mutations.PORTS[port], folder / port, **changes)[1]
    lab, results = nd.Lab(checkpoint, folder=given.logs), []
    for slip in mutations.slips(port, given.seed):
        module, start = mutations.built(slip, checkpoint, getattr(torch, given.dtype), folder), time.monotonic()
        if not all(mutations.runs(module, torch.arange(40, 40 + tokens)[None]) for tokens in range(19, 27)):
            continue
        if result := judged(lab, slip, module, given.dtype, given.minutes):
            marks = [name for name in ("placed", "confirmed", "wrong", "broken") if result[name]]
            print(
                f"\n{port}.py:{slip.line} {marks} in {time.monotonic() - start:.0f} s\n- {slip.before}\n+ {slip.after}"
            )
            print(result["finding"], flush=True)
            results.append(result)
        if len(results) == given.slips:
            break
    return results


def summary(results: list[dict[str, Any]]) -> str:
    counts = ", ".join(
        f"{sum(own[name] for own in results)} {name}" for name in ("placed", "confirmed", "wrong", "broken")
    )
    return f"{len(results)} slips: {counts}; median list {statistics.median(own['lines'] for own in results)} lines"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--slips", type=int, default=25, help="for each port")
    parser.add_argument("--ports", default=",".join(mutations.PORTS))
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--minutes", type=float, default=2, help="for each search")
    parser.add_argument("--logs", help="a folder for the reference's log")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        by_port = {port: scored(port, given, Path(folder)) for port in given.ports.split(",")}
    print()
    for port, results in (*by_port.items(), ("all", [own for some in by_port.values() for own in some])):
        print(f"{port}: {summary(results)}")


if __name__ == "__main__":
    main()
