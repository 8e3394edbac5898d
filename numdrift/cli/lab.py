"""Open JupyterLab on the notebooks.

The kernel is this installation's own. Outside a checkout, the notebooks are first copied to ./numdrift-notebooks.
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=8888)
    parser.add_argument("--no-browser", action="store_true")
    parser.add_argument("further", nargs="*", metavar="-- OPTION", help="further options for JupyterLab")


def main(arguments: argparse.Namespace) -> int:
    from numdrift.records.files import (
        PACKAGE,
        bundled,
        cache_folder,
        digest,
        output_folder,
        write_atomically,
        write_json,
    )

    folder = bundled("notebooks")
    if folder.is_relative_to(PACKAGE):
        source, folder = folder, output_folder("numdrift-notebooks")
        for notebook in source.rglob("*.ipynb"):
            if not (copy := folder / notebook.relative_to(source)).exists():  # the user's edits stay
                write_atomically(copy, notebook.read_bytes())
    # An installed `python3` kernelspec may point at any interpreter. One on JUPYTER_PATH comes first.
    data = cache_folder() / "jupyter" / digest(sys.executable)[:8]
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    write_json(
        data / "kernels/python3/kernel.json", {"argv": command, "display_name": "numdrift", "language": "python"}
    )
    env = {**os.environ, "JUPYTER_PATH": os.pathsep.join(filter(None, [str(data), os.environ.get("JUPYTER_PATH")]))}
    options = [
        f"--ServerApp.root_dir={Path(folder)}",
        "--ip=127.0.0.1",
        f"--port={arguments.port}",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
        *["--no-browser"] * arguments.no_browser,
        *["--allow-root"] * (os.geteuid() == 0),  # as in most GPU containers
    ]
    sys.stdout.flush()
    os.execve(sys.executable, [sys.executable, "-m", "jupyterlab", *options, *arguments.further], env)
