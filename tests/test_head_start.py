"""The reference's worker starts with the kernel."""

import time

import pytest
from support import MINILM

from numdrift import Lab
from numdrift.batch.kernel import Kernel, code_for
from numdrift.engines import pool


@pytest.mark.engine
def test_the_kernel_starts_it_whatever_the_folder_is_called(tmp_path):
    out = tmp_path / "it's {prefix} \\ é"
    log, deadline = out / "logs" / "reference.log", time.monotonic() + 120
    with Kernel(code_for("triage", {"model": MINILM}, out)):
        while not log.exists() and time.monotonic() < deadline:
            time.sleep(0.2)
    assert log.exists()


@pytest.mark.engine
def test_it_is_the_worker_that_a_lab_asks_for(tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(pool, "start", started.append)
    for model in (MINILM, tmp_path / "missing"):
        exec(code_for("triage", {"model": model}, tmp_path))
    assert started == [Lab(MINILM).reference.launch]


@pytest.mark.parametrize(
    ("notebook", "parameters"),
    [("triage", {}), ("triage", {"model": MINILM, "reference": "none"}), ("endpoint_profile", {"model": MINILM})],
)
def test_none_starts_where_it_may_not_be_needed(tmp_path, notebook, parameters):
    assert code_for(notebook, parameters, tmp_path) == ""
