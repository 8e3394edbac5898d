"""Other processors choose other kernels, so nothing here assumes particular classes."""

import pytest
from support import BUNDLED, MINILM, SHORT, plotted, surveyed, tick_labels

from numdrift import figures, tables

pytestmark = pytest.mark.engine


def test_boundaries_are_found_to_the_row():
    from numdrift.workers.kernels.gemm import boundaries

    runs, exact = boundaries(lambda rows: sum(rows >= edge for edge in (2, 5, 77, 300)), 512)
    assert exact and [run[:2] for run in runs] == [(1, 1), (2, 4), (5, 76), (77, 299), (300, 512)]


def test_the_map_agrees_with_torch_called_directly(out):
    import torch
    import transformers

    run = surveyed(out, MINILM, SHORT, "hf:dtype=float32,device=cpu")
    runs = run.measured[0].classes.query("stage == 'mlp.down'")
    linear, rows = transformers.AutoModel.from_pretrained(MINILM).encoder.layer[0].output.dense, torch.randn(64, 1536)
    with torch.no_grad():
        outputs = [linear(rows[:count])[0] for count in range(1, 65)]
    changes = [count + 1 for count in range(1, 64) if not torch.equal(outputs[count], outputs[count - 1])]
    assert runs["first_rows"].tolist() == [1, *changes]
    assert "mm" in runs["kernel"].iloc[0] and runs["ulps"].between(0.1, 30).all()
    metrics = run.result.findings[0].metrics
    assert (metrics["kernel_divergence"] > 0) == (metrics["kernel_classes"] > 1)
    assert metrics["kernel_divergence"] < 1e-5 < metrics["emulated_divergence"]
    factors = tables.stacked(run.measured, "factors").set_index("factor")
    assert {"row position", "fused against separate"} <= set(factors.index)
    assert (factors.query("emulated")["ulps_after"] > factors.query("emulated")["ulps_before"]).all()
    (survey,) = run.measured
    (axes,) = figures.kernel_map([survey]).axes
    line = next(line for line, label in enumerate(tick_labels(axes.yaxis)) if label.endswith("mlp.down"))
    bars = [bar for bar in axes.patches if bar.get_center()[1] == pytest.approx(line)]
    assert [bar.get_x() for bar in bars] == [1, *changes] and sum(bar.get_width() for bar in bars) == 64
    (axes,) = figures.kernel_divergence([survey]).axes
    label = next(text.get_text() for text in axes.get_legend().get_texts() if "EMULATED" in text.get_text())
    assert plotted(axes, label)[-1] == survey.curve("emulated")[-1]


def test_a_fault_elsewhere_is_not_put_down_to_the_kernel(out, models):
    (finding,) = surveyed(out, models.embedder("bert"), SHORT, "hf:dtype=bfloat16,pooling=cls").result.findings
    assert finding.verdict == "defect" and "far too small" in finding.summary and finding.causes == []


@pytest.mark.slow
def test_a_generator_on_real_vllm_maps_both_paths(out, models):
    run = surveyed(out, models.bare("llama"), SHORT, "vllm:dtype=float32")
    assert run.result.findings[0].verdict == "rounding", run.report
    assert set(run.measured[0].classes["path"]) == {"vLLM", "transformers"}
    assert tables.stacked(run.measured, "factors").query("factor == 'fused against separate'")["stage"].tolist() == [
        "attention.qkv",
        "mlp.up",
    ]


def test_the_live_running_sum_is_not_the_kernel(out, old_vllm):
    run = surveyed(out, "intfloat/e5-small-v2", BUNDLED[:40], f"vllm:dtype=bfloat16,python={old_vllm}")
    assert "far too small" in run.result.findings[0].summary
