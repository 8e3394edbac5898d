"""Check this machine, and print a block to paste into a bug report.

Looks at the driver, memory, build tools and versions. Then runs a tiny random model through each engine that it
finds, with and without a planted fault. Needs no network. The exit status is 1 if a check fails.
"""

from __future__ import annotations

import argparse
import contextlib
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--engine", action="append", default=[], metavar="SPEC", help="check only these; repeatable")


def main(arguments: argparse.Namespace) -> int:
    from numdrift.experiments import doctor
    from numdrift.records.files import cache_folder

    folder = cache_folder() / "doctor"
    with contextlib.redirect_stdout(sys.stderr):  # progress stays out of the block
        checks = doctor.examine(arguments.engine, folder)
    width = max(len(check.subject) for check in checks)
    lines = [f"{check.state:8} {check.subject:{width}}  {check.detail}" for check in checks]
    print("```", "\n".join(lines).replace(str(Path.home()), "~"), "```", sep="\n")
    failed = any(check.state == "FAILED" for check in checks)
    if failed:
        print(f"numdrift: a check failed. The engines' logs are in {folder / 'logs'}.", file=sys.stderr)
    return int(failed)
