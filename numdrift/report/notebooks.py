"""Find the notebooks, and run one through papermill."""

from __future__ import annotations

import json
import logging
import re
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numdrift.records.errors import InputError, suggestion
from numdrift.records.files import bundled

BAR_IN_A_LOG = {"bar_format": "{l_bar}{bar:20}{r_bar}\n", "mininterval": 10}


@dataclass(frozen=True)
class Notebook:
    path: Path

    @property
    def name(self) -> str:
        return re.sub(r"^\d+_", "", self.path.stem)

    @property
    def parameter_names(self) -> list[str]:
        cells = json.loads(self.path.read_bytes())["cells"]
        source = next("".join(cell["source"]) for cell in cells if "parameters" in cell["metadata"].get("tags", []))
        return re.findall(r"^(\w+)\s*[:=]", source, re.MULTILINE)


@dataclass
class Outcome:
    notebook: Notebook
    bad_input: str = ""
    crash: str = ""


def find_notebooks(names: list[str]) -> list[Notebook]:
    known = {notebook.name: notebook for notebook in map(Notebook, sorted(bundled("notebooks").glob("*.ipynb")))}
    wanted = [Notebook(Path(name)).name.replace("-", "_") for name in names]
    for name in wanted:
        if name not in known:
            raise InputError(f"There is no notebook `{name}`. {suggestion(name, known)}")
    return [known[name] for name in dict.fromkeys(wanted or known)]


class _AboveTheBar:
    """Passes a notebook's progress lines to the terminal without breaking the progress bar."""

    def write(self, text: str) -> None:
        from tqdm import tqdm

        for line in text.splitlines():
            (tqdm.write if sys.stderr.isatty() else print)(f"  {line}", file=sys.stderr)

    def flush(self) -> None:
        sys.stderr.flush()


def execute(notebook: Notebook, parameters: dict[str, Any], out: Path) -> Outcome:
    # On the main thread nbclient would take Ctrl-C for itself, and the run would go on to the next notebook.
    outcomes: list[Outcome] = []
    thread = threading.Thread(target=lambda: outcomes.append(_execute(notebook, parameters, out)), daemon=True)
    thread.start()
    thread.join()
    return outcomes[0] if outcomes else Outcome(notebook, crash="papermill could not be started")


def _execute(notebook: Notebook, parameters: dict[str, Any], out: Path) -> Outcome:
    import papermill
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_client.manager import AsyncKernelManager

    class OwnInterpreter(AsyncKernelManager):
        """An installed `python3` kernelspec may point at any interpreter; without one, this one is used."""

        def __init__(self, **options: Any) -> None:
            super().__init__(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), **options)

    def literal(path: Path) -> str:
        return str(path).replace("{", "{{").replace("}", "}}")  # papermill formats its paths

    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    try:
        papermill.execute_notebook(
            literal(notebook.path),
            literal(out / f"{notebook.name}.ipynb"),
            parameters,
            kernel_name="python3",
            kernel_manager_class=OwnInterpreter,
            extra_arguments=["--IPKernelApp.log_level=ERROR", "--HistoryManager.enabled=False"],
            progress_bar={"desc": notebook.name, **({} if sys.stderr.isatty() else BAR_IN_A_LOG)},
            stdout_file=_AboveTheBar(),
            start_timeout=300,
        )
    except papermill.PapermillExecutionError as error:
        if error.ename == InputError.__name__:
            return Outcome(notebook, bad_input=error.evalue)
        return Outcome(notebook, crash=f"{error.ename}: {error.evalue}")
    except Exception as error:  # a dead kernel, say: the other notebooks still run
        return Outcome(notebook, crash=f"{type(error).__name__}: {error}")
    return Outcome(notebook)
