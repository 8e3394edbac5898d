from pathlib import Path

import pytest
from support import ROOT, by_subject, causes_of, sampled

from numdrift import experiments, figures, tables

pytestmark = pytest.mark.engine
CRAFTED = ["bell", "ties", "flat", "one peak", "masked", "reported"]
FILTERS = ROOT / "tests" / "user_filters.py"


def function(name):
    return {"kind": "function", "path": FILTERS, "name": name}


@pytest.mark.parametrize(
    ("name", "verdict", "causes"),
    [
        ("right", "rounding", {"ties"}),
        ("renormalizes", "rounding", {"ties"}),
        ("masks_with_a_number", "rounding", {"ties"}),
        ("wants_contiguous", "rounding", {"ties"}),
        ("reads_as_contiguous", "defect", {"layout"}),
        ("ignores_the_offset", "defect", {"layout"}),
        ("ignores_the_offset_in_place", "defect", {"layout"}),
        ("writes_past_the_end", "defect", {"layout"}),
        ("p_first", "defect", {"filter-order"}),
        ("k_plus_one", "defect", {"filter-mass"}),
        ("skips_p", "defect", {"filter-mass"}),
        ("implicit_k", "defect", {"defaults"}),
        ("both", "defect", {"layout", "filter-order"}),
        ("dies", "not-run", set()),
    ],
)
def test_a_users_filter(out, name, verdict, causes):
    (finding,) = sampled(out, CRAFTED, function(name)).result.findings
    assert (finding.verdict, causes_of(finding)) == (verdict, dict.fromkeys(causes, "confirmed"))
    if verdict == "defect":
        assert min(rows * width for rows, width in (case["shape"] for case in finding.metrics["smallest_cases"])) < 300
    if "layout" in causes:  # `.contiguous()` is advised only where it cures
        assert ("`logits.contiguous()`" in finding.causes[0].remedy) == ("offset" not in name)


@pytest.mark.slow
def test_the_real_kernel_of_0_20_1_on_the_reported_input(out):
    run = sampled(out, ["reported"], "vllm-kernel:version=0.20.1")
    (finding,) = run.result.findings
    assert finding.metrics["reported_input_kept"][:4] == [154, 1024, 1024, 1024]
    assert causes_of(finding) == {"layout": "confirmed"} and "interpreted" in finding.summary
    assert "`pytorch` for batches of up to 7 rows and `triton` from 8 rows on" in run.result.notes[0]
    assert tables.layout_chain(run.measured).loc["wrong rows", "on a contiguous copy"] == 0
    assert "7 of 8 rows read memory that is not theirs" in figures.memory_used(run.measured).get_label()
    kept = Path(out, run.result.environment["engines"][run.inputs.engines[0].subject]["capture"])
    again = sampled(out, CRAFTED, {"kind": "file", "path": kept})
    assert again.result.findings[0].metrics | {"repro": ""} == finding.metrics | {"repro": ""}
    assert "recorded" in again.result.findings[0].summary


@pytest.mark.slow
def test_installed_vllm_and_transformers(out):
    findings = by_subject(
        sampled(out, CRAFTED, "vllm", "hf", paths=["pytorch", "cpu", "sampled tokens", "warpers"]).result.findings
    )
    assert len(findings) == 4 and {finding.verdict for finding in findings.values()} == {"rounding"}
    assert findings["vllm / sampled tokens"].metrics["draws"] > 10_000


@pytest.mark.slow
def test_installed_triton_has_no_layout_fault(out):
    findings = by_subject(sampled(out, ["reported"], "vllm").result.findings)
    assert findings["vllm / triton"].metrics["reported_input_kept"] == [154] * 16
    assert findings["vllm / triton small-batch"].verdict == "identical"
    assert findings["vllm / gumbel"].verdict == "rounding" and findings["vllm / gumbel"].metrics["draws"] >= 16
    assert findings["vllm / flashinfer"].verdict in ("not-run", "rounding")


def test_every_planted_control_is_caught(out):
    control = experiments.sampler_control(0, Path(out))
    assert [finding.metrics["caught"] for finding in control.findings] == [True] * 5
    assert tables.layout_chain(control.values).loc["wrong rows", "as given"] > 0


def test_a_patched_module_is_never_measured_in_its_old_form(out, tmp_path):
    (tmp_path / "mine.py").write_text("from helper import run\n")
    verdicts = []
    for name in ("skips_p", "right"):
        (tmp_path / "helper.py").write_text(f"{FILTERS.read_text()}\nrun = {name}\n")
        engine = {"kind": "function", "path": tmp_path / "mine.py", "name": "run"}
        verdicts.append(sampled(out, ["reported"], engine).result.findings[0].verdict)
    assert verdicts == ["defect", "identical"]
