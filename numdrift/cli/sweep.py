"""Make a report for every model, engine and file of texts in a YAML file.

    notebooks: [embedding_parity]
    models: [intfloat/e5-small-v2, sentence-transformers/all-MiniLM-L6-v2]
    engines: ["vllm:dtype=bfloat16", [hf, st]]   # a list inside is one report with several engines
    texts: [queries.csv]                         # relative to this file
    parameters: {truncate: true}

An interrupted sweep resumes when it is started again, and failed jobs are tried again. So are those whose engine may
have changed: a server, an engine on a Ray node, or one whose installed code has been written since.
"""

from __future__ import annotations

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE.yaml")
    parser.add_argument("--out", metavar="DIR", help="default: the file's `out`, or reports/sweep-<its name>")
    parser.add_argument("--ray", metavar="ADDRESS", help="run the jobs on this Ray cluster")
    parser.add_argument("--check", action="store_true", help="fail unless all that you gave is rounding or identical")


def main(arguments: argparse.Namespace) -> int:
    from numdrift.batch.sweep import run_sweep
    from numdrift.batch.sweep_file import read_sweep

    return run_sweep(read_sweep(arguments.file, arguments.out), arguments.ray, arguments.check)
