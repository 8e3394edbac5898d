"""Long work shows progress and an estimate, and short work stays quiet."""

from types import SimpleNamespace

import pytest

import numdrift as nd
from numdrift.records import progress

# Each look at the worker's clock finds it later than the pause between reports.
EAGER_WORKER = "import itertools, time; ticks = itertools.count(step=5); time.monotonic = lambda: next(ticks)"


@pytest.mark.parametrize(
    ("seconds_each", "lines"),
    [
        (1, []),
        (
            20,
            [
                "2 of 10 changes tried; about 3 minutes to go",
                "4 of 10 changes tried; about 2 minutes to go",
                "8 of 10 changes tried; about 40 s to go",
            ],
        ),
    ],
)
def test_lines_come_at_growing_intervals(monkeypatch, capsys, seconds_each, lines):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    for _ in progress.paced(range(10), "changes tried"):
        clock.now += seconds_each
    assert [line.strip() for line in capsys.readouterr().out.splitlines()] == lines


@pytest.mark.engine
def test_a_worker_reports_how_far_it_is_and_still_replies(models, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(EAGER_WORKER)
    seen = []
    monkeypatch.setattr(progress.Pace, "advance", lambda _, *state: seen.append(state))
    engine = {"kind": "hf", "batch_size": 2, "env": {"PYTHONPATH": str(tmp_path)}}
    capture = nd.Lab(models.generator(), "embeddings", reference=False).capture(engine, list("abcde"))
    assert seen == [(0, 5, "texts"), (2, 5, "texts"), (4, 5, "texts")] and len(capture.vectors) == 5
