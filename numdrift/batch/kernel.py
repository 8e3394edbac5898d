"""Run notebooks through papermill, in one kernel: its imports and its workers then serve them all."""

from __future__ import annotations

import contextlib
import importlib
import logging
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from numdrift.engines import pool
from numdrift.engines.reference import Reference
from numdrift.inputs.model import read_model
from numdrift.notebook.definitions import Notebook
from numdrift.records.errors import ENGINE_FAILURES, InputError

BAR_IN_A_LOG = {"bar_format": "{l_bar}{bar:20}{r_bar}\n", "mininterval": 10}
QUIET = ["--IPKernelApp.log_level=ERROR", "--HistoryManager.enabled=False"]


@dataclass
class NotebookOutcome:
    notebook: Notebook
    bad_input: str = ""
    crash: str = ""


class _AboveTheBar:
    """Passes a notebook's progress lines to the terminal without breaking the progress bar."""

    def write(self, text: str) -> None:
        from tqdm import tqdm

        for line in text.splitlines():
            (tqdm.write if sys.stderr.isatty() else print)(f"  {line}", file=sys.stderr)

    def flush(self) -> None:
        sys.stderr.flush()


class Kernel:
    def __init__(self, first_code: str = "") -> None:
        self.first_code = first_code

    def __enter__(self) -> Self:
        self.manager: Any = None
        self._start()
        return self

    def __exit__(self, *_: Any) -> None:
        self._stop()

    def _start(self) -> None:
        from jupyter_client.kernelspec import KernelSpecManager
        from jupyter_client.manager import KernelManager

        # An installed `python3` kernelspec may point at any interpreter; without one, this one is used.
        self.manager = KernelManager(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            client_class="jupyter_client.asynchronous.AsyncKernelClient",
        )
        self.manager.start_kernel(extra_arguments=[*QUIET, f"--IPKernelApp.code_to_run={self.first_code}"])

    def _stop(self) -> None:
        with contextlib.suppress(Exception):  # it may be dead already; its workers end with it
            self.manager.shutdown_kernel(now=True)

    def execute(self, notebook: Notebook, parameters: dict[str, Any], out: Path) -> NotebookOutcome:
        if not self.manager.is_alive():
            self._stop()
            self._start()
        importlib.import_module("papermill")  # here, since two threads must not import its packages at once
        # On the main thread nbclient would take Ctrl-C for itself, and the run would go on to the next notebook.
        outcomes: list[NotebookOutcome] = []
        thread = threading.Thread(target=lambda: outcomes.append(self._execute(notebook, parameters, out)), daemon=True)
        thread.start()
        try:
            thread.join()
        except KeyboardInterrupt:
            self._stop()  # so that its result stays as the report will show it
            raise
        return outcomes[0] if outcomes else NotebookOutcome(notebook, crash="papermill could not be started")

    def _forget_variables(self) -> None:
        client = self.manager.blocking_client()
        client.start_channels()
        try:
            client.wait_for_ready(300)
            client.execute("get_ipython().reset(new_session=False)", silent=True, reply=True, timeout=300)
        finally:
            client.stop_channels()

    def _execute(self, notebook: Notebook, parameters: dict[str, Any], out: Path) -> NotebookOutcome:
        import papermill

        def literal(path: Path) -> str:
            return str(path).replace("{", "{{").replace("}", "}}")  # papermill formats its paths

        logging.getLogger("papermill").setLevel(logging.CRITICAL)
        draft = out / f".{notebook.name}.part.ipynb"  # papermill rewrites its output in place
        try:
            self._forget_variables()
            papermill.execute_notebook(
                literal(notebook.path),
                literal(draft),
                parameters,
                kernel_name="python3",
                km=self.manager,
                progress_bar={"desc": notebook.name, **({} if sys.stderr.isatty() else BAR_IN_A_LOG)},
                stdout_file=_AboveTheBar(),
                request_save_on_cell_execute=False,
                autosave_cell_every=0,
                start_timeout=300,
            )
            outcome = NotebookOutcome(notebook)
        except papermill.PapermillExecutionError as error:
            is_input = error.ename == InputError.__name__
            outcome = (
                NotebookOutcome(notebook, error.evalue)
                if is_input
                else NotebookOutcome(notebook, crash=f"{error.ename}: {error.evalue}")
            )
        except OSError as error:
            draft.unlink(missing_ok=True)
            return NotebookOutcome(
                notebook, f"Cannot write to {out}: {error.strerror}. Free some space or choose another `out`."
            )
        except Exception as error:  # a dead kernel, say: the other notebooks still run
            outcome = NotebookOutcome(notebook, crash=f"{type(error).__name__}: {error}")
        with contextlib.suppress(OSError):
            draft.replace(out / f"{notebook.name}.ipynb")
        return outcome


def code_for(first: Notebook, parameters: dict[str, Any], out: Path) -> str:
    """For the kernel to run. Empty unless a model is named, and its reference is needed at once."""
    if "model" not in parameters or parameters.get("reference") or not first.loads_model:
        return ""
    arguments = ascii((str(parameters["model"]), str(parameters.get("revision") or ""), str(out)))
    # Jupyter fills in names in braces on a kernel's command line.
    return f"from {__name__} import start_reference; start_reference" + arguments.replace("{", r"\x7b")


def start_reference(name: str, revision: str, out: str) -> None:
    with contextlib.suppress(*ENGINE_FAILURES):  # the notebook reports them
        model = read_model(name, revision)
        pool.start(Reference(model, model.recipe, Path(out) / "logs").launch)
