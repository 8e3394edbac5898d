"""The reference's worker starts with the kernel."""

import pytest
from support import MINILM

from numdrift import Lab
from numdrift.batch.kernel import Kernel, code_for
from numdrift.engines import pool
from numdrift.notebook.definitions import find_notebooks

TRIAGE, ENDPOINT_PROFILE = find_notebooks(["triage", "endpoint_profile"])
# Asks only a worker that runs already, so that a missing or dead one is not started anew.
ASK_THE_WORKER = """
from numdrift.engines import pool
(worker,) = pool._warm
assert worker.process.call("is_outdated").body == {"outdated": False}
print(worker.launch.log, end="")
"""


@pytest.mark.engine
def test_the_kernel_starts_a_worker_that_answers_whatever_the_folder_is_called(tmp_path):
    out, messages = tmp_path / "it's {prefix} \\ é", []
    with Kernel(code_for(TRIAGE, {"model": MINILM}, out)) as kernel:
        client = kernel.manager.blocking_client()
        client.start_channels()
        try:
            client.wait_for_ready(300)
            reply = client.execute_interactive(ASK_THE_WORKER, output_hook=messages.append, timeout=300)
        finally:
            client.stop_channels()
    assert reply["content"]["status"] == "ok", reply["content"].get("evalue")
    assert "".join(message["content"].get("text", "") for message in messages) == str(out / "logs" / "reference.log")


@pytest.mark.engine
def test_it_is_the_worker_that_a_lab_asks_for(tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(pool, "start", started.append)
    for model in (MINILM, tmp_path / "missing"):
        exec(code_for(TRIAGE, {"model": model}, tmp_path))
    assert started == [Lab(MINILM).reference.launch]


@pytest.mark.parametrize(
    ("notebook", "parameters"),
    [(TRIAGE, {}), (TRIAGE, {"model": MINILM, "reference": "none"}), (ENDPOINT_PROFILE, {"model": MINILM})],
)
def test_none_starts_where_it_may_not_be_needed(tmp_path, notebook, parameters):
    assert code_for(notebook, parameters, tmp_path) == ""
