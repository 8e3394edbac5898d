"""Open JupyterLab on your own copies of the notebooks.

The copies are in ./numdrift-notebooks. They are never overwritten, and `numdrift run` does not use them. Delete one to
get a fresh copy. The kernel is this installation's own.
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

START_PAGE = "00_start_here.ipynb"
INTRODUCTION = """# numdrift: start here

Open the notebook that asks your question. Set `model` and `engines` in its first code cell, or leave them for an
example, and choose *Run*, then *Run All Cells*. If you are not sure, start with `triage`.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=8888)
    parser.add_argument("--no-browser", action="store_true")
    parser.add_argument("further", nargs="*", metavar="-- OPTION", help="further options for JupyterLab")


def copy_notebooks() -> Path:
    """Batch runs execute the originals, so a saved parameter or an added cell must never reach those."""
    from numdrift.notebook.definitions import find_notebooks
    from numdrift.records.files import bundled, output_folder, write_atomically

    folder = output_folder("numdrift-notebooks")
    for notebook in find_notebooks([], with_cases=True):
        copy = folder / notebook.path.relative_to(bundled("notebooks"))
        if not copy.exists():
            write_atomically(copy, notebook.path.read_bytes())
    return folder


def write_start_page(folder: Path) -> None:
    """A notebook, since JupyterLab shows a Markdown file as its source."""
    import nbformat

    from numdrift.notebook.definitions import find_notebooks
    from numdrift.records.files import bundled, write_atomically

    lines = [INTRODUCTION]
    for notebook in find_notebooks([], with_cases=True):
        question = nbformat.read(notebook.path, as_version=4).cells[0].source.partition("\n")[0].removeprefix("# ")
        lines.append(f"- [{question}]({notebook.path.relative_to(bundled('notebooks'))}) `{notebook.name}`")
    kernel = {"name": "python3", "display_name": "numdrift", "language": "python"}
    page = nbformat.v4.new_notebook(cells=[nbformat.v4.new_markdown_cell("\n".join(lines))])
    page.metadata["kernelspec"] = kernel
    if not (folder / START_PAGE).exists():
        write_atomically(folder / START_PAGE, nbformat.writes(page))


def main(arguments: argparse.Namespace) -> int:
    from numdrift.records.files import cache_folder, digest, write_json

    folder = copy_notebooks()
    write_start_page(folder)
    print(f"Your copies of the notebooks are in {folder}. Delete one to get a fresh copy at the next start.")
    # An installed `python3` kernelspec may point at any interpreter. One on JUPYTER_PATH comes first.
    data = cache_folder() / "jupyter" / digest(sys.executable)[:8]
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    write_json(
        data / "kernels/python3/kernel.json", {"argv": command, "display_name": "numdrift", "language": "python"}
    )
    env = {**os.environ, "JUPYTER_PATH": os.pathsep.join(filter(None, [str(data), os.environ.get("JUPYTER_PATH")]))}
    options = [
        f"--ServerApp.root_dir={folder}",
        f"--LabApp.default_url=/lab/tree/{START_PAGE}",
        "--ip=127.0.0.1",
        f"--port={arguments.port}",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    if arguments.no_browser:
        options.append("--no-browser")
    if os.geteuid() == 0:  # as in most GPU containers
        options.append("--allow-root")
    sys.stdout.flush()
    os.execve(sys.executable, [sys.executable, "-m", "jupyterlab", *options, *arguments.further], env)
