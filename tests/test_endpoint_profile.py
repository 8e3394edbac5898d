import json
import subprocess
import sys

import psutil
import pytest
from measuring import VLLM_BENCH
from support import NotebookRun

from numdrift import InputError, tables
from numdrift.cli import main
from numdrift.engines import pool
from numdrift.engines.local import served
from numdrift.engines.spec import parse_spec
from numdrift.inputs.model import read_model


def saved(folder, name, tokens, **further):
    figures = {"model_id": "m", "backend": "vllm", "completed": 10, "request_throughput": 5.0, "request_rate": "inf"}
    totals = {"total_input_tokens": 10 * tokens, "total_output_tokens": 10 * tokens}
    (folder / name).write_text(json.dumps({**figures, **totals, **further}))


@pytest.mark.parametrize(("tokens", "warned"), [(201, False), (512, True)])
def test_saved_results_are_tabulated_and_unlike_workloads_named(tmp_path, tokens, warned):
    saved(tmp_path, "h100-fp8.json", 200)
    saved(tmp_path, "b.json", tokens, hardware="H200", precision="bf16", backend="openai", wrong_values=0)
    run = NotebookRun("endpoint_profile", results=str(tmp_path), out=tmp_path / "out")
    assert not run.inputs.servers
    run.report.warn(tables.workload_warning(run.inputs.saved))
    table = tables.saved_benchmarks(run.inputs.saved)
    assert list(table.index) == [("H200", "m", "bf16"), ("h100 (from the name)", "m", "fp8 (from the name)")]
    assert table["wrong_values"].tolist() == [0, "not checked"]
    assert any("input tokens (512 and 200)" in note for note in run.result.notes) == warned == bool(run.result.notes)


def test_a_file_that_is_no_result(tmp_path):
    (tmp_path / "x.json").write_text("[1]")
    with pytest.raises(InputError, match="--save-result"):
        NotebookRun("endpoint_profile", results=str(tmp_path / "x.json"), out=tmp_path / "out")


@pytest.mark.engine
@pytest.mark.slow
def test_token_counts_equal_those_of_vllms_own_benchmark_and_the_server_ends(models, tmp_path):
    model = models.generator()
    with served(parse_spec("vllm:dtype=float32"), read_model(model), tmp_path) as server:
        worker = psutil.Process(pool._warm[0].process.child.pid)
        tree = [worker, *worker.children(recursive=True)]
        flags = [
            "--model",
            model,
            "--base-url",
            server["url"].removesuffix("/v1"),
            "--num-prompts",
            "12",
            "--seed",
            "3",
        ]
        flags += ["--dataset-name", "random", "--random-input-len", "40", "--random-output-len", "9"]
        flags += ["--random-range-ratio", "0.5", "--save-result", "--result-dir", str(tmp_path), "--result-filename"]
        subprocess.run([sys.executable, "-c", VLLM_BENCH, *flags, "theirs.json"], check=True, timeout=600)
        assert main(["profile", *flags, "ours.json", "--check"]) == 0
        assert main(["profile", *flags, "chat.json", "--check", "--backend", "openai-chat"]) == 0
    ours, theirs = (json.loads((tmp_path / name).read_text()) for name in ("ours.json", "theirs.json"))
    keys = ("completed", "failed", "total_input_tokens", "total_output_tokens")
    assert [ours[key] for key in keys] == [theirs[key] for key in keys]
    assert {key for key in theirs if key.endswith(("ttft_ms", "tpot_ms", "itl_ms", "throughput"))} <= ours.keys()
    alive = psutil.wait_procs(tree, timeout=20)[1]
    assert len(tree) > 2 and not [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
