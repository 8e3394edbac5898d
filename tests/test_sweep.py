import json
import os
import subprocess
import sys

import numpy as np
import pytest
import yaml
from support import MINILM, SHORT

from numdrift import InputError, load_result
from numdrift.batch import sweep
from numdrift.batch.sweep_file import read_sweep
from numdrift.cli import main

LOCAL_RAY = """
import sys, ray
from numdrift.cli import main
ray.init(num_cpus=1, num_gpus=1, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=10**8)
address = ray.get_runtime_context().gcs_address
import subprocess
sys.exit(subprocess.run([sys.executable, "-m", "numdrift", *sys.argv[1:], "--ray", address]).returncode)
"""


@pytest.fixture
def write(tmp_path):
    (tmp_path / "texts.json").write_text(json.dumps(SHORT[:3]))

    def written(**values):
        (tmp_path / "s.yaml").write_text(
            yaml.safe_dump({"texts": "texts.json", "out": str(tmp_path / "out"), **values})
        )
        return str(tmp_path / "s.yaml")

    return written


def test_the_matrix_and_files_beside_it(write, tmp_path):
    jobs = read_sweep(write(models=["a", "b"], engines=["vllm:tensor_parallel_size=2", ["hf", "st"]]), None).jobs
    assert [(job.title[:2], job.gpus) for job in jobs[:2]] == [
        (("a", "vllm:tensor_parallel_size=2"), 2),
        (("a", "hf, st"), 1),
    ]
    assert len({job.name for job in jobs}) == 4 and jobs[0].parameters["texts"] == str(tmp_path / "texts.json")


def test_a_job_reserves_a_gpu_for_every_worker_of_its_largest_engine(write):
    sizes = "tensor_parallel_size=2,pipeline_parallel_size=3,prefill_context_parallel_size=5,data_parallel_size=7"
    jobs = read_sweep(write(engines=[["hf", f"vllm:{sizes}"], "vllm:data_parallel_size=4"]), None).jobs
    assert [job.gpus for job in jobs] == [210, 4]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": "a"}, "`models`"),
        ({"gpus": 0.5}, "whole"),
        ({"engines": "vllm:pipeline_parallel_size=two"}, "whole"),
        ({"engines": "hf:x"}, "key=value"),
        ({"parameters": {"sed": 1}}, "`seed`"),
    ],
)
def test_bad_files(write, values, message):
    with pytest.raises(InputError, match=message):
        read_sweep(write(**values), None)


def test_it_resumes_and_retries_but_never_reuses_a_finished_sweep(write, tmp_path, monkeypatch):
    started, script = [], iter([0, KeyboardInterrupt, 2, 0, 0, 0, 0, 0])

    def run_job(notebooks, parameters, folder):
        started.append(parameters["model"])
        if (status := next(script)) is KeyboardInterrupt:
            raise status
        folder.mkdir(exist_ok=True)
        (folder / "index.html").touch()
        return status

    monkeypatch.setattr(sweep, "run_job", run_job)
    path = write(models=["a", "<b>", "c"])
    assert [main(["sweep", path]) for _ in range(4)] == [130, 2, 0, 0]
    assert started == ["a", "<b>", "<b>", "c", "<b>", "a", "<b>", "c"]
    assert "&lt;b&gt;" in (tmp_path / "out" / "index.html").read_text()


@pytest.mark.engine
@pytest.mark.parametrize(
    "launcher", [["-m", "numdrift"], pytest.param(["-c", LOCAL_RAY], marks=pytest.mark.slow)], ids=["local", "ray"]
)
def test_real_jobs_and_one_failure(write, tmp_path, launcher):
    np.save(tmp_path / "v.npy", np.ones((3, 384)))
    path = write(models=[MINILM], engines=["file:path=gone.npy", "file:path=v.npy,dtype=float32"])
    env = {**os.environ, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    done = subprocess.run(
        [sys.executable, *launcher, "sweep", path, "--check"], env=env, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 1, done.stdout + done.stderr
    (result,) = map(load_result, (tmp_path / "out").glob("*/embedding_parity.json"))
    assert (result.parameters["texts"] == str(tmp_path / "texts.json")) == (launcher[0] == "-m")  # Ray got a copy
    page = (tmp_path / "out" / "index.html").read_text()
    assert "1 defect" in page and "does not exist" in page
