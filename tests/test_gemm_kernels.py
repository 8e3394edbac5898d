"""Other processors choose other kernels, so nothing here assumes particular classes."""

import pytest
from support import BUNDLED, MINILM, SHORT

from numdrift.plots import gemm_kernels as plots
from numdrift.plots.style import Picture
from numdrift.studies.gemm_kernels import GemmKernels, GemmKernelsParameters

pytestmark = pytest.mark.engine


def surveyed(out, model, engine, texts=SHORT):
    values = {"model": model, "texts": texts, "engines": engine, "out": out, "most_rows": 64}
    study = GemmKernels(GemmKernelsParameters.checked(values))
    study.survey()
    return study


def test_boundaries_are_found_to_the_row():
    from numdrift.workers.kernels.gemm import boundaries

    runs, exact = boundaries(lambda rows: sum(rows >= edge for edge in (2, 5, 77, 300)), 512)
    assert exact and [run[:2] for run in runs] == [(1, 1), (2, 4), (5, 76), (77, 299), (300, 512)]


def test_the_map_agrees_with_torch_called_directly(out):
    import torch
    import transformers

    study = surveyed(out, MINILM, "hf:dtype=float32,device=cpu")
    runs = study.surveys[0].classes.query("stage == 'mlp.down'")
    linear, rows = transformers.AutoModel.from_pretrained(MINILM).encoder.layer[0].output.dense, torch.randn(64, 1536)
    with torch.no_grad():
        outputs = [linear(rows[:count])[0] for count in range(1, 65)]
    changes = [count + 1 for count in range(1, 64) if not torch.equal(outputs[count], outputs[count - 1])]
    assert runs["first_rows"].tolist() == [1, *changes]
    assert "mm" in runs["kernel"].iloc[0] and runs["ulps"].between(0.1, 30).all()
    metrics = study.result.findings[0].metrics
    assert (metrics["kernel_divergence"] > 0) == (metrics["kernel_classes"] > 1)
    assert metrics["kernel_divergence"] < 1e-5 < metrics["emulated_divergence"]
    factors = study.factors().set_index("factor")
    assert {"row position", "fused against separate"} <= set(factors.index)
    assert (factors.query("emulated")["ulps_after"] > factors.query("emulated")["ulps_before"]).all()
    assert Picture(plots.kernel_map(study)).png
    assert any("EMULATED" in text.get_text() for text in plots.divergence(study).axes[0].get_legend().get_texts())


def test_a_fault_elsewhere_is_not_put_down_to_the_kernel(out, models):
    (finding,) = surveyed(out, models.embedder("bert"), "hf:dtype=bfloat16,pooling=cls").result.findings
    assert finding.verdict == "defect" and "far too small" in finding.summary and finding.causes == []


@pytest.mark.slow
def test_a_generator_on_real_vllm_maps_both_paths(out, models):
    study = surveyed(out, models.bare("llama"), "vllm:dtype=float32")
    assert study.result.findings[0].verdict == "rounding", study.verdicts()
    assert set(study.surveys[0].classes["path"]) == {"vLLM", "transformers"}
    assert study.factors().query("factor == 'fused against separate'")["stage"].tolist() == ["attention.qkv", "mlp.up"]


def test_the_live_running_sum_is_not_the_kernel(out, old_vllm):
    study = surveyed(out, "intfloat/e5-small-v2", f"vllm:dtype=bfloat16,python={old_vllm}", BUNDLED[:40])
    assert "far too small" in study.result.findings[0].summary
