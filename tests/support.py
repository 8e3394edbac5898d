import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from numdrift import experiments, notebook, read_texts

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests" / "fixtures" / "format1"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BUNDLED = read_texts(ROOT / "data" / "texts.jsonl")
SHORT = [text for text in BUNDLED if len(text) < 90][:12]


def numdrift_run(*arguments, **options):
    command = [sys.executable, "-m", "numdrift", "run", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **{"cwd": ROOT, "timeout": 1200, **options})


def by_subject(findings):
    return {finding.subject: finding for finding in findings}


class NotebookRun:
    """Starts as the notebook `name` does, but in this process, which spares a kernel and shares warm workers."""

    def __init__(self, name, **parameters):
        self.lab, self.report, self.inputs = notebook.start(name, parameters)
        self.parameters, self.result = self.inputs.parameters, self.report.result
        self.measured = []

    def add(self, *measured):
        self.report.add(*measured)
        self.measured.extend(measured)

    def for_each_engine(self, measure):
        for engine in self.inputs.engines:
            with self.report.trying(engine):
                self.add(measure(engine))
        return self


def parity(out, model, texts, *engines, **parameters):
    """The steps of the notebook embedding_parity."""
    run = NotebookRun("embedding_parity", out=out, model=model, texts=texts, engines=engines, **parameters)

    def measure(engine):
        comparison = run.lab.compare(run.lab.capture(engine, run.inputs.texts))
        return experiments.search_cost(run.lab, comparison, run.inputs.pairs, run.parameters.seed)

    return run.for_each_engine(measure)


def triaged(out, model, texts, *engines):
    """The steps of the notebook triage."""
    run = NotebookRun("triage", out=out, model=model, texts=texts, engines=engines)
    lab = run.lab
    run.for_each_engine(lambda engine: lab.diagnose(lab.compare(lab.capture(engine, run.inputs.texts, probes=True))))
    run.report.warn(experiments.wrong_side(run.measured), topic="wrong side")
    return run


def traced(out, model, texts, *engines):
    """The steps of the notebook layer_trace."""
    run = NotebookRun("layer_trace", out=out, model=model, texts=texts, engines=engines)
    return run.for_each_engine(lambda engine: experiments.trace_layers(run.lab, engine, run.inputs.texts))


def surveyed(out, model, texts, *engines, most_rows=64):
    """The steps of the notebook gemm_kernels."""
    run = NotebookRun("gemm_kernels", out=out, model=model, texts=texts, engines=engines)
    return run.for_each_engine(lambda engine: experiments.survey_kernels(run.lab, engine, run.inputs.texts, most_rows))


def logprob_parity(out, model, *engines, **parameters):
    """The steps of the notebook logprob_parity."""
    run = NotebookRun("logprob_parity", out=out, model=model, engines=engines, **parameters)

    def measure(engine):
        capture = run.lab.capture(engine, run.inputs.texts, generation=run.parameters.generation)
        return run.lab.diagnose(run.lab.compare(capture))

    return run.for_each_engine(measure)


def sampled(out, logits, *engines, paths=()):
    """The steps of the notebook sampler_paths, on crafted logits."""
    run = NotebookRun("sampler_paths", out=out, engines=engines, logits=logits)
    cases = experiments.sampler_cases(None, **run.parameters.grid)
    return run.for_each_engine(lambda engine: experiments.run_sampler(engine, cases, paths, 0, run.report.out))


def script_of(report):
    finding = next(finding for finding in report.result.findings if finding.verdict == "defect")
    return Path(report.out, finding.metrics["repro"])


def script_fails(report, *arguments):
    """In this process, which spares a start of torch. test_repro.py runs the scripts as users do."""
    with mock.patch("sys.argv", ["repro.py", *arguments]):
        try:
            runpy.run_path(str(script_of(report)), run_name="__main__")
        except AssertionError:
            return True
    return False


def plotted(axes, label):
    """The heights of the line or the points that have this label in the legend."""
    lines = [line.get_ydata() for line in axes.lines if line.get_label() == label]
    points = [points.get_offsets()[:, 1] for points in axes.collections if points.get_label() == label]
    (heights,) = lines + points
    return np.asarray(heights)


def tick_labels(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def causes_of(finding):
    return {cause.id: cause.evidence for cause in finding.causes}


def failing(comparison):
    """By question, the causes of each of a generator's findings that is no pass."""
    return {f.metrics["question"]: causes_of(f) for f in comparison.findings if f.verdict in ("defect", "inconclusive")}


def slow(*values):
    """A test case that only `-m slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)
