"""The example of docs/extending.md, applied to a copy of the package: three files are enough to add a cause."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, SHORT

pytestmark = pytest.mark.engine
DIAGNOSE = """
import json, sys
from numdrift.report.public import Include, PublicView
from numdrift.studies.triage import Triage, TriageParameters

study = Triage(TriageParameters.checked(json.loads(sys.argv[1])))
study.investigate()
(finding,) = PublicView(study.result, Include()).result.findings
print(json.dumps([vars(cause) for cause in finding.causes]))
"""


def apply_the_example(folder):
    """Returns the files that it changed."""
    page = (ROOT / "docs" / "extending.md").read_text("utf-8")
    diffs = re.findall(r"```diff\n--- (\S+)\n(.*?)```", page, re.DOTALL)
    for name, diff in diffs:
        text = (folder / name).read_text("utf-8")
        for hunk in diff.split("@@\n"):
            lines = hunk.splitlines(keepends=True)
            old = "".join(line[1:] for line in lines if not line.startswith("+"))
            new = "".join(line[1:] for line in lines if not line.startswith("-"))
            assert text.count(old) == 1, f"docs/extending.md no longer fits {name}"
            text = text.replace(old, new)
        (folder / name).write_text(text, "utf-8")
    return {name for name, _ in diffs}


def test_three_files_add_a_cause_that_is_found_confirmed_and_shared(models, tmp_path):
    import planted

    shutil.copytree(ROOT / "numdrift", tmp_path / "numdrift")
    assert len(apply_the_example(tmp_path)) <= 3

    def scaled(name, tensor):
        return tensor * tensor.shape[-1] ** 0.5 if "word_embeddings" in name else tensor

    model = models.embedder("bert")
    np.save(tmp_path / "vectors.npy", planted.embed(model, SHORT, "float32", {"change_weights": scaled}))
    parameters = {"model": model, "texts": SHORT, "engines": ["file:path=vectors.npy,dtype=float32"], "out": "report"}
    done = subprocess.run(
        [sys.executable, "-c", DIAGNOSE, json.dumps(parameters)],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    (cause,) = json.loads(done.stdout.splitlines()[-1])
    assert (cause["id"], cause["evidence"]) == ("embedding-scale", "confirmed")
    assert cause["detail"].startswith("The engine multiplies its token embeddings by the square root")
    assert cause["remedy"].startswith("Scale the token embeddings only")
    after, before = re.search(r"error (\S+), down from (\S+)\)", cause["detail"]).groups()
    assert float(after) < 1e-5 and 0.01 < float(before) < 2  # absolute errors, not multiples of the floor
