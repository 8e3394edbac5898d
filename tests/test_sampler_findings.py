"""What sampler findings say, from a recorded capture and from outcomes written by hand."""

import numpy as np
from support import ROOT

from numdrift.engines.kinds.file import read_recorded
from numdrift.engines.spec import parse_spec
from numdrift.protocol.sampling import FilterCase, FilterOutcome
from numdrift.records.sampler_captures import (
    FilterTrial,
    PathRecord,
    SamplerCapture,
    load_sampler_capture,
    save_sampler_capture,
)
from numdrift.samplers.findings import concluded


def test_a_finding_starts_with_the_smallest_case_and_names_the_function():
    cold = FilterCase(np.float32([[58, 69, 98]]), p=[0.9], temperature=0.1)
    warm = FilterCase(np.float32([[1, 2, 9]]), p=[0.9])
    unfiltered, right = FilterOutcome(np.ones((1, 3), bool)), FilterOutcome(np.array([[False, False, True]]))
    trials = [
        FilterTrial("grid", cold, unfiltered),
        FilterTrial("grid", warm, right),
        FilterTrial("smallest", cold, unfiltered),
    ]
    trials.append(FilterTrial("grid", warm, FilterOutcome(error="RuntimeError: a private message")))
    record = PathRecord("triton", "interpreted on a CPU", trials)
    production = {"on a GPU": [(1, "triton small-batch"), (65, "triton")]}
    finding = concluded(parse_spec("vllm"), SamplerCapture([record], production, {}, {"kind": "vllm"}), record).finding
    shown = finding.summary.public()
    assert shown.startswith(
        "For the logits [58, 69, 98], with top-p 0.9, vLLM's `apply_top_k_top_p_triton` keeps 3 tokens instead of 1."
        " In 1 of 2 tested rows, it keeps tokens that it should drop."
    )
    assert "under 65 rows" in shown and "interpreted on a CPU" in shown
    assert finding.summary.endswith("a private message") and "private" not in shown
    assert (
        finding.causes[0]
        .detail.public()
        .startswith("At temperature 0.1, top-p keeps tokens that it should drop (1 row). Memory layout plays no part.")
    )


def test_the_recorded_layout_fault_gives_its_strides():
    spec = parse_spec({"kind": "file", "path": ROOT / "data/cases/strided_logits/kernel-vllm-0.20.1.safetensors"})
    capture = read_recorded(spec, load_sampler_capture)
    finding = concluded(spec, capture, capture.paths[0]).finding
    first_sentence = finding.summary.partition(". ")[0]
    assert (
        "strides (6, 2)" in first_sentence and "`apply_top_k_top_p_triton` keeps 1 token instead of 2" in first_sentence
    )
    assert "recorded on" in finding.summary and finding.summary.public() == finding.summary


def test_the_error_of_a_path_that_cannot_run_is_not_public(tmp_path):
    record = PathRecord("triton", "It cannot be loaded:", error="ImportError: /srv/secret/triton.py")
    save_sampler_capture(tmp_path / "capture", SamplerCapture([record], {}, {}, {"kind": "vllm"}))
    capture = load_sampler_capture(tmp_path / "capture")
    summary = concluded(parse_spec("vllm"), capture, capture.paths[0]).finding.summary
    assert summary == "It cannot be loaded: ImportError: /srv/secret/triton.py"
    assert summary.public() == "It cannot be loaded: <left out>"
