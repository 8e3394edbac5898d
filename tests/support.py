import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from numdrift import read_texts
from numdrift.studies.triage import Triage, TriageParameters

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


def triaged(out, model, texts, *engines):
    study = Triage(TriageParameters.checked({"model": model, "texts": texts, "engines": engines, "out": out}))
    if engines:
        study.investigate()
    return study


def script_of(study):
    finding = next(finding for finding in study.result.findings if finding.verdict == "defect")
    return Path(study.out, finding.metrics["repro"])


def script_fails(study, *arguments):
    """In this process, which spares a start of torch. test_repro.py runs the scripts as users do."""
    with mock.patch("sys.argv", ["repro.py", *arguments]):
        try:
            runpy.run_path(str(script_of(study)), run_name="__main__")
        except AssertionError:
            return True
    return False


def causes_of(finding):
    return {cause.id: cause.evidence for cause in finding.causes}


def slow(*values):
    """A test case that only `-m slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)
