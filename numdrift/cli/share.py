"""Zip a report for an issue thread.

By default the zip holds findings, issue.md and figures, without keys, host names, user names, home paths or your texts.
"""

from __future__ import annotations

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a report's folder")
    parser.add_argument("--include-texts", action="store_true", help="add texts, captures, notebooks and repro.py")
    parser.add_argument("-o", "--out", metavar="FILE.zip", help="default: DIR/share.zip, or DIR/share-with-texts.zip")


def main(arguments: argparse.Namespace) -> int:
    from numdrift.records.files import user_path
    from numdrift.report.sharing import share

    folder = user_path(arguments.folder)
    target = user_path(arguments.out) if arguments.out else None
    print(share(folder, target, arguments.include_texts))
    return 0
