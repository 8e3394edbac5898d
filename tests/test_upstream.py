"""Each report in docs/upstream.md must hold for the installed vLLM: its script fails as stated, and its fix works."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

REPORTS = (ROOT / "docs/upstream.md").read_text("utf-8").split("\n## ")[1:]
# The script runs as printed, but on the CPU, and its import gets the kernel's file under Triton's interpreter.
RUNNER = """
import sys
from pathlib import Path
from numdrift.workers.sampling.triton_kernel import load
sys.modules["vllm.v1.sample.ops.topk_topp_triton"] = load(Path(sys.argv[1]), "cpu")
exec(sys.argv[2].replace('"cuda"', '"cpu"'))
"""


def block(report, language):
    return re.findall(rf"```{language}\n(.*?)```", report, re.DOTALL)[0]


def run(script, kernel):
    command = [sys.executable, "-c", RUNNER, kernel, script]
    env = {**os.environ, "TRITON_INTERPRET": "1"}
    return subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=600)


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.parametrize("report", REPORTS, ids=["underflow", "least likely token"])
def test_the_script_fails_as_stated_and_the_fix_works(report, tmp_path):
    kernel = Path(importlib.util.find_spec("vllm").origin).parent / "v1/sample/ops/topk_topp_triton.py"
    actual = run(block(report, "python"), kernel).stderr.splitlines()[-1]
    assert f"**Actual:** `{actual}`" in report
    diff = block(report, "diff").splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in diff if line[0] == sign) for sign in "-+")
    (tmp_path / "fixed.py").write_text(kernel.read_text().replace(old, new))
    fixed = run(block(report, "python"), tmp_path / "fixed.py")
    assert fixed.returncode == 0, fixed.stderr[-2000:]
