"""List, add or remove cached vLLM releases.

`vllm:version=X` and `vllm-kernel:version=X` fill this cache automatically. `add` without a version fetches the tested
release, which is then used wherever no vLLM is installed.
"""

from __future__ import annotations

import argparse

from numdrift.records.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "add", "remove"), default="list")
    parser.add_argument("versions", nargs="*", metavar="VERSION")


def main(arguments: argparse.Namespace) -> int:
    from numdrift.engines import releases
    from numdrift.engines.keys import parse_version

    versions = [parse_version(version) for version in arguments.versions]
    if arguments.action == "add":
        for version in versions or [releases.TESTED]:
            print(f"vLLM {version}: {releases.interpreter(version)}")
    elif arguments.action == "remove":
        if not versions:
            raise InputError("Name the versions to remove. `numdrift releases` lists them.")
        for version in versions:
            releases.remove(version)
            print(f"Removed vLLM {version}.")
    else:
        lines = [f"{folder.name:16} {size / 1e6:8,.0f} MB  {folder}" for folder, size in releases.cached()]
        print("\n".join(lines) or "No vLLM release is cached.")
    return 0
