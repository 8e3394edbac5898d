"""Zip a report for an issue thread.

The zip holds the run that index.html shows: findings, issue.md and figures. Unless you ask, it holds none of your texts
or prompts, no host names or folders, and nothing that a server or an exception said.
"""

from __future__ import annotations

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a report's folder")
    parser.add_argument("--include-texts", action="store_true", help="add texts, captures, notebooks and repro.py")
    parser.add_argument(
        "--include-errors", action="store_true", help="add error messages, which may quote texts and name hosts"
    )
    parser.add_argument("-o", "--out", metavar="FILE.zip", help="default: DIR/share.zip, or DIR/share-with-texts.zip")


def main(arguments: argparse.Namespace) -> int:
    from numdrift.records.files import user_path
    from numdrift.report.sharing import share

    folder = user_path(arguments.folder)
    target = user_path(arguments.out) if arguments.out else None
    print(share(folder, target, arguments.include_texts, arguments.include_errors))
    return 0
