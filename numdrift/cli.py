"""The `numdrift` command: arguments in, exit status out."""

from __future__ import annotations

import argparse
import io
import signal
import sys
import traceback
from typing import Any

import numdrift
from numdrift.records.errors import InputError

EXIT_STATUS = """exit status, first match wins:
  3  numdrift itself crashed
  1  under --check, a finding is a defect
  2  bad input; a named engine could not run; under --check, a finding is inconclusive or nothing was judged
  0  otherwise"""


def build_parser() -> tuple[argparse.ArgumentParser, argparse.ArgumentParser]:
    parser = argparse.ArgumentParser(prog="numdrift", description="Rounding or defect? Compare inference engines.")
    parser.add_argument("--version", action="version", version=f"numdrift {numdrift.__version__}")
    run = parser.add_subparsers(dest="command", required=True).add_parser(
        "run",
        help="run notebooks and write a report",
        description=(
            "Run notebooks and write a report.\n`python3 run_all.py` takes the same arguments, and also --test and"
            " --setup."
        ),
        epilog=EXIT_STATUS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = run.add_argument
    add("notebooks", nargs="*", metavar="NOTEBOOK", help="a name without its number (default: all)")
    add("--model", help="Hugging Face name or local folder (default: intfloat/e5-small-v2)")
    add("--texts", metavar="FILE", help="JSON Lines, JSON, CSV, TSV, Parquet, .xlsx or plain lines")
    add("--column", metavar="NAME", help="which column of --texts holds the texts")
    add("--engine", dest="engines", action="append", metavar="SPEC", help="KIND[:key=value,...]; repeats")
    add("--out", metavar="DIR", help="the report's folder (default: reports/<date-time>)")
    add("-p", dest="values", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"), help="set a parameter")
    add("-f", dest="files", action="append", default=[], metavar="FILE.yaml", help="set parameters from a file")
    add("--figures", default="", metavar="DIR", help="also copy the figures here")
    add("--check", action="store_true", help="fail unless everything judged is rounding or identical")
    return parser, run


def _parameters(arguments: argparse.Namespace) -> dict[str, Any]:
    from numdrift.inputs.parameters import read_parameter_file

    parameters: dict[str, Any] = {}
    for path in arguments.files:
        parameters |= read_parameter_file(path)
    flags = {name: getattr(arguments, name) for name in ("model", "texts", "column", "engines", "out")}
    return parameters | dict(arguments.values) | {name: value for name, value in flags.items() if value is not None}


def _run(arguments: argparse.Namespace) -> int:
    from numdrift.report.run import run_notebooks
    from numdrift.report.terminal import verdict_table

    run = run_notebooks(arguments.notebooks, _parameters(arguments), arguments.figures)
    if run.results:
        print(verdict_table(run.results))
        print(f"Report: {run.out / 'index.html'}")
    for problem in run.problems:
        print(f"numdrift: {problem}", file=sys.stderr)
    return run.exit_status(arguments.check)


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal that is not UTF-8 still gets its verdicts
    parser, run_parser = build_parser()
    arguments = run_parser.parse_intermixed_args(argv[1:]) if argv[:1] == ["run"] else parser.parse_args(argv)
    try:
        return _run(arguments)
    except InputError as error:
        print(f"numdrift: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("numdrift: interrupted; finished results stay in the report's folder.", file=sys.stderr)
        return 128 + signal.SIGINT
    except Exception:
        traceback.print_exc()
        print("numdrift: this is a fault in numdrift itself. Please report it with the traceback.", file=sys.stderr)
        return 3
