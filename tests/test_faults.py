"""What goes wrong around a run: signals, dead workers, full disks, damaged files, neighbours."""

import errno
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from servers import free_port
from support import MINILM, SHORT, NotebookRun, numdrift_run, parity, slow

from numdrift import InputError, Lab, figures, load_result, read_texts
from numdrift.cli import main
from numdrift.engines import pool, reference
from numdrift.engines.process import WorkerProcess
from numdrift.inputs.pairs import read_pairs
from numdrift.inputs.vectors import read_vectors
from numdrift.records.files import cache_folder, output_folder, write_atomically
from numdrift.report.folder import Journal, claim_files


def survivors(processes):
    return [p for p in psutil.wait_procs(processes, timeout=30)[1] if p.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.engine
@pytest.mark.parametrize(
    "number", [signal.SIGINT, slow(signal.SIGTERM), slow(signal.SIGKILL)], ids=lambda number: number.name
)
def test_a_signal_ends_every_process_and_a_rerun_measures_again(tmp_path, number):
    (tmp_path / "texts.json").write_text(json.dumps(SHORT[:4]))
    for name in ("repro.py", "index.html"):
        (tmp_path / name).write_text("mine")
    options = ["embedding_parity", "batch_effects", "--model", MINILM, "--texts", tmp_path / "texts.json"]
    options += ["--engine", "hf", "--out", tmp_path, "-p", "factors", "slot,tokens_in_front"]
    with subprocess.Popen(
        [sys.executable, "-m", "numdrift", "run", *options], stderr=subprocess.PIPE, text=True
    ) as run:
        next(line for line in run.stderr if line.startswith("batch_effects"))
        children = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(number)
        assert run.wait(120) == (-number if number == signal.SIGKILL else 128 + number)
    assert len(children) >= 2 and not survivors(children)
    assert load_result(tmp_path / "embedding_parity.json").findings[0].verdict == "rounding"
    assert (tmp_path / "index.yours.html").read_text() == "mine"
    if number == signal.SIGKILL:
        again = numdrift_run(*options, "--check")
        assert again.returncode == 0 and "was not run again" not in again.stderr
        assert "No defect in 3 checks" in again.stdout and (tmp_path / "repro.py").read_text() == "mine"
        assert not (tmp_path / ".numdrift-unfinished.json").exists()


@pytest.mark.engine
@pytest.mark.parametrize(
    ("fault", "message"), [("killed", "lack of memory"), ("hung", "no answer"), ("out of memory", "memory")]
)
def test_a_lost_worker_costs_only_its_own_finding(out, monkeypatch, fault, message):
    engine, texts = "hf:dtype=float32,batch_size=999", [SHORT[0] * 40] * 300
    run = NotebookRun("embedding_parity", out=out, model=MINILM, texts=texts, engines=engine)
    run.lab.capture(engine, SHORT[:1])
    worker = psutil.Process(pool._warm[0].process.child.pid)
    monkeypatch.setattr(pool, "close_outdated", lambda: None)  # the fault is to strike in a request
    if fault == "out of memory":
        worker.rlimit(resource.RLIMIT_AS, (worker.memory_info().vms + 2**26,) * 2)
    else:
        worker.suspend()
        monkeypatch.setenv("NUMDRIFT_TIMEOUT", "2" if fault == "hung" else "60")
        if fault == "killed":
            threading.Timer(0.5, worker.kill).start()
    run.for_each_engine(lambda engine: run.lab.compare(run.lab.capture(engine, texts)))
    (finding,) = run.result.findings
    assert finding.verdict == "not-run" and message in finding.summary and not survivors([worker])


@pytest.mark.engine
def test_damaged_cache_entries_are_computed_again(tmp_path, monkeypatch):
    # An earlier test's entry may have other last bits, which depend on the texts that shared a product.
    monkeypatch.setenv("NUMDRIFT_CACHE", str(tmp_path))
    before = Lab(MINILM).reference.truth(SHORT)
    for damage in range(3):
        for path in list((cache_folder() / "reference").iterdir()):
            content = path.read_bytes()
            path.write_bytes([content[: len(content) // 2], b"", content[:-16] + b"\x55" * 16][damage])
        assert np.array_equal(Lab(MINILM).reference.truth(SHORT), before)


@pytest.mark.engine
def test_many_texts_get_a_stated_sample_and_a_fault_outside_it_is_seen(out, tmp_path, monkeypatch):
    exact = Lab(MINILM).reference.truth(SHORT)
    for module in ("reference", "bench"):
        monkeypatch.setattr(f"numdrift.engines.{module}.SAMPLE", 5)
    sampled = Lab(MINILM).reference
    outside = np.setdiff1d(range(len(SHORT)), sampled.sample(SHORT))
    assert 0 < np.abs(sampled.truth(SHORT) - exact)[outside].max() < 1e-6 and reference.SAMPLE == 5
    for scale, verdict in ((1, "rounding"), (1.001, "defect")):
        vectors = sampled.truth(SHORT).astype(np.float32)
        vectors[outside[0]] *= scale
        np.save(tmp_path / "v.npy", vectors)
        run = parity(out, MINILM, SHORT, f"file:path={tmp_path / 'v.npy'},dtype=float32")
        assert run.result.findings[0].verdict == verdict and "5 of the 12 texts" in run.result.notes[0]
    figure = figures.error_by_dtype([run.measured[0].comparison])
    assert "in float64, or float32 where that is exact enough" in " ".join(figure.texts[1].get_text().split())
    assert run.result.findings[0].metrics["median_error"] > 0  # most rows have the float32 reference's bits


@pytest.mark.engine
@pytest.mark.slow
def test_no_network_with_the_model_cached(tmp_path):
    Lab(MINILM).reference.truth(SHORT[:1])
    (tmp_path / "texts.json").write_text(json.dumps(SHORT[:3]))
    env = {**os.environ, "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "NUMDRIFT_CACHE": str(tmp_path / "cache")}
    options = ["--model", MINILM, "--texts", tmp_path / "texts.json", "--engine", "vllm:dtype=float32", "--check"]
    done = numdrift_run("embedding_parity", *options, "--out", tmp_path, env=env, timeout=150)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_full_disk_leaves_the_old_file_and_no_debris(tmp_path, monkeypatch):
    def half_then_full(path, content):
        with path.open("wb") as file:
            file.write(content[:2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_atomically(tmp_path / "result.json", "old")
    monkeypatch.setattr(Path, "write_bytes", half_then_full)
    with pytest.raises(InputError, match=r"No space left.*Free some space"):
        write_atomically(tmp_path / "result.json", "new content")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("result.json", "old")]


@pytest.mark.engine
@pytest.mark.slow
def test_a_run_that_cannot_write_says_so(tmp_path):
    def small_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    done = numdrift_run("strided_logits", "--out", tmp_path, preexec_fn=small_files)
    assert done.returncode == 2 and "Free some space" in done.stderr and "Traceback" not in done.stderr
    assert not list(tmp_path.rglob("*.part*"))


def test_a_worker_finds_the_tools_beside_its_interpreter(tmp_path):
    for name, line in {"python": "ninja", "ninja": 'echo "$0"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    worker = WorkerProcess("vllm.engine", str(tmp_path / "python"), {}, tmp_path / "log")
    worker.child.wait()
    worker.close()
    assert (tmp_path / "log").read_text() == f"{tmp_path / 'ninja'}\n"


def test_two_runs_at_once(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert len({output_folder("") for _ in range(3)}) == 3
    with Journal(tmp_path, "another"):
        assert main(["run", "strided_logits", "--out", str(tmp_path)]) == 2
    assert "Another run" in capsys.readouterr().err


def test_the_users_own_files_of_a_reports_names_are_kept(tmp_path):
    for name in ("index.html", "index.yours.html", "triage.json"):
        (tmp_path / name).write_text(name)
    for _ in range(2):
        claim_files(tmp_path, ["index.html", "triage.json"])
        (tmp_path / "index.html").write_text("a report")
    assert {path.name: path.read_text() for path in tmp_path.glob("[!.]*")} == {
        "index.html": "a report",
        "index.yours.html": "index.yours.html",
        "index.yours1.html": "index.html",
        "triage.yours.json": "triage.json",
    }


@pytest.mark.parametrize(
    ("name", "read", "gigabytes"), [("t.txt", read_texts, 1), ("p.csv", read_pairs, 1), ("v.npy", read_vectors, 16)]
)
def test_absurd_sizes_are_refused_before_reading(tmp_path, name, read, gigabytes):
    with (tmp_path / name).open("wb") as file:
        file.truncate(gigabytes * 2**30 + 1)
    with pytest.raises(InputError, match=f"larger than {gigabytes} GB"):
        read(tmp_path / name)


def test_small_files_that_state_absurd_sizes_are_refused(tmp_path):
    with (tmp_path / "v.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (2**40, 2**10)})
    with pytest.raises(InputError, match="fit in memory"):
        read_vectors(tmp_path / "v.npy")
    pd.DataFrame({"text": ["a"] * 1_000_001}).to_parquet(tmp_path / "t.parquet")
    with pytest.raises(InputError, match="1,000,001 rows"):
        read_texts(tmp_path / "t.parquet")
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w") as archive:
        archive.writestr("sheet.xml", "")
        archive.filelist[0].file_size = 2**31 - 2
    with pytest.raises(InputError, match="larger than 1 GB"):
        read_texts(tmp_path / "t.xlsx")


def test_a_name_that_starts_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("~draft of mine.txt").write_text("one")
    assert read_texts("~draft of mine.txt") == ["one"] and output_folder("~out of mine") == tmp_path / "~out of mine"


@pytest.mark.parametrize(
    "arguments", [["--help"], ["run", "--help"], ["run", "-p", "sed", "1"], ["run", "-p", "top_k", "x"]]
)
def test_help_and_refusals_import_no_engine(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "numdrift", *arguments], capture_output=True, text=True
    )
    assert done.returncode == (0 if "--help" in arguments else 2)
    assert not {"torch", "transformers", "vllm", "papermill", "matplotlib"} & set(done.stderr.split())
