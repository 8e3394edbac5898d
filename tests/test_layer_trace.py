import pytest
from support import BUNDLED, SHORT, plotted, slow, tick_labels, traced
from tiny_models import SMOLLM

from numdrift import Lab, experiments, figures
from numdrift.engines.local import spec_for_hooks
from numdrift.engines.spec import parse_spec
from numdrift.experiments.layer_trace import self_checks
from numdrift.protocol.capture import Capture

engine = pytest.mark.engine


@engine
@pytest.mark.parametrize(
    "family", ["bert", "llama", *map(slow, ["qwen3", "roberta", "xlm-roberta", "mistral", "qwen2", "gpt2"])]
)
def test_real_vllm_is_lined_up_in_every_family(out, models, family):
    model = models.embedder(family) if "bert" in family else models.bare(family)
    run = traced(out, model, SHORT, "vllm:dtype=float32,enable_prefix_caching=false")
    (finding,) = run.result.findings
    assert (finding.verdict, finding.where, finding.metrics["differing_weights"]) == ("rounding", None, []), finding
    assert finding.metrics["stages"] == (18 if "bert" in family else 23) and finding.metrics["weights_compared"] >= 13
    assert len(run.measured[0].checks) == 5


@engine
@pytest.mark.slow
def test_smollm2_in_chunks_on_real_vllm(out):
    run = traced(out, SMOLLM, SHORT[:3], "vllm:dtype=float32,max_num_batched_tokens=16,max_num_seqs=4")
    (finding,), (trace,) = run.result.findings, run.measured
    assert finding.verdict == "rounding" and trace.stages[-1].name == "head", finding
    assert len(trace.capture.schedule) > 3, "some text should have been cut into chunks"


@engine
def test_wrong_pooling_on_real_vllm_is_located_at_the_pooler(out, models):
    run = traced(out, models.embedder("bert"), SHORT, "vllm:dtype=float32,pooler_config.pooling_type=CLS")
    (finding,) = run.result.findings
    assert (finding.verdict, finding.where, finding.metrics["stages_out_of_bounds"]) == ("defect", "pooler", ["pooler"])
    depth, operations, tokens = (
        draw(run.measured) for draw in (figures.along_depth, figures.by_operation, figures.by_token)
    )
    assert all("pooler adds a relative error" in figure.get_label() for figure in (depth, operations, tokens))
    limit = run.measured[0].limits.defect
    *earlier, pooler = plotted(depth.axes[0], "error that the stage adds")
    assert len(earlier) == 17 and max(earlier) < limit < pooler
    for figure in (operations, tokens):
        *earlier, pooler = figure.axes[0].images[0].get_array().max(axis=1)
        assert tick_labels(figure.axes[0].yaxis)[-1] == "pooler" and max(earlier) < limit < pooler


@engine
def test_what_cannot_be_traced_is_not_run(out, models):
    run = traced(out, models.embedder("bert"), SHORT, "vllm:pipeline_parallel_size=2", "st")
    assert [finding.verdict for finding in run.result.findings] == ["not-run"] * 2
    assert "pipeline_parallel_size" in run.result.findings[0].summary and run.result.failed_engines == []


@engine
def test_a_family_with_other_names_is_traced_as_finely(out, models):
    run = traced(out, models.bare("distilbert"), SHORT, "hf:attn_implementation=eager,dtype=bfloat16")
    names = {stage.name for stage in run.measured[0].stages}
    assert {f"layers.1.{name}" for name in ("attention.qkv", "attention.core", "mlp.up", "mlp.down")} <= names
    assert run.result.findings[0].verdict == "rounding"


@engine
def test_the_control_is_located(models):
    control = experiments.trace_control(Lab(models.embedder("bert")), SHORT, 0)
    assert control.findings[0].metrics["caught"]


@engine
def test_the_live_running_sum_is_located_at_the_pooler(out, old_vllm):
    run = traced(out, "intfloat/e5-small-v2", BUNDLED[:40], f"vllm:dtype=bfloat16,python={old_vllm}")
    assert run.result.findings[0].metrics["stages_out_of_bounds"] == ["pooler"] == [run.result.findings[0].where]


@pytest.mark.parametrize(
    ("damage", "failing"),
    [
        ({}, None),
        ({"tokens": [1]}, "every token"),
        ({"token_ids": [[8, 7]]}, "token ids"),
        ({"positions": [[3, 0]]}, "positions"),
    ],
)
def test_each_self_check_can_fail(damage, failing):
    import numpy as np

    report = {"tokens": [2], "token_ids": [[7, 8]], "positions": [[0, 1]], **damage}
    checks = self_checks(Capture(np.ones((1, 2)), [np.array([7, 8])]), [0], report)
    assert [failing in name for name, held in checks.items() if not held] == ([True] if failing else [])


def test_a_compiled_gpu_engine_is_opened_and_says_how():
    settings = {"enforce_eager": False, "enable_prefix_caching": False, "device": "cuda", "can_leave_v2_runner": True}
    spec, changes = spec_for_hooks(parse_spec("vllm"), settings)
    assert spec.options == {"enforce_eager": True, "env": {"VLLM_USE_V2_MODEL_RUNNER": "0"}}
    assert "compiled" in changes[0]
