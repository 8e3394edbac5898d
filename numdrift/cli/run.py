"""Run notebooks and write a report.

`python3 run_all.py` takes the same arguments, and also --test, --setup and --lab.
"""

from __future__ import annotations

import argparse
import sys
from typing import Any

FLAGS = ("model", "texts", "column", "header", "encoding", "engines", "against", "out")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "notebooks",
        nargs="*",
        metavar="NOTEBOOK",
        help="a name without its number (default: all), or a shared zip to analyse again",
    )
    add("--model", help="Hugging Face name or local folder (default: each notebook's own small one)")
    add("--texts", metavar="FILE", help="JSON Lines, JSON, CSV, TSV, Parquet, .xlsx or plain lines")
    add("--column", metavar="NAME", help="which column of --texts holds the texts")
    add("--header", metavar="LINE", help="the line of --texts that names the columns, or `none` (default: detected)")
    add("--encoding", metavar="NAME", help="the encoding of --texts, such as windows-1251 (default: detected)")
    add("--engine", dest="engines", action="append", metavar="SPEC", help="KIND[:key=value,...]; may be repeated")
    add("--against", metavar="SPEC", help="compare each engine with this one, such as the last good release")
    add("--out", metavar="DIR", help="the report's folder (default: reports/<date-time>)")
    add("-p", dest="values", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"), help="set a parameter")
    add("-f", dest="files", action="append", default=[], metavar="FILE.yaml", help="set parameters from a file")
    add("--figures", default="", metavar="DIR", help="also copy the figures here")
    add("--check", action="store_true", help="fail unless all that you gave is rounding or identical")


def _parameters(arguments: argparse.Namespace) -> dict[str, Any]:
    from numdrift.inputs.parameters import read_parameter_file

    parameters: dict[str, Any] = {}
    for path in arguments.files:
        parameters |= read_parameter_file(path)
    flags = {name: getattr(arguments, name) for name in FLAGS}
    return parameters | dict(arguments.values) | {name: value for name, value in flags.items() if value is not None}


def main(arguments: argparse.Namespace) -> int:
    from numdrift.batch.run import TOUR_NOTE, run_notebooks
    from numdrift.batch.terminal import closing_text
    from numdrift.cli.piped import with_pipes_copied

    run = run_notebooks(arguments.notebooks, with_pipes_copied(_parameters(arguments)), arguments.figures)
    if run.results:
        print(closing_text(run.results, run.problems))
        if run.is_tour:
            print(TOUR_NOTE)
        print(f"Report: {run.out / 'index.html'}")
    for problem in run.problems:
        print(f"numdrift: {problem}", file=sys.stderr)
    if run.is_interrupted:
        raise KeyboardInterrupt
    return run.exit_status(arguments.check)
