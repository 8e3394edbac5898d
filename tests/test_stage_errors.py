"""A fault in any one stage must be located there by own error alone. Workers run in this process, to plant faults."""

import contextlib
import functools
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
from safetensors.torch import load_file, save_file
from support import slow

from numdrift.engines.recorded import rows_recorded
from numdrift.measure.stages import differing_weights, first_out_of_bounds, stage_limits
from numdrift.outputs.placement import Inspection, stages_in
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import as_inputs
from numdrift.protocol.recipe import ModelSource, Recipe

pytestmark = pytest.mark.engine
FAMILIES = ["bert", "roberta", "xlm-roberta", "llama", "mistral", "qwen2", "qwen3", "gpt2"]
BENCHES = [(family, "float32") for family in FAMILIES] + [("bert", "bfloat16"), ("llama", "bfloat16")]
BENCHES += [slow((family, "bfloat16")) for family in FAMILIES if family not in ("bert", "llama")]
TEXTS = ["A short one.", "The heron stood in the shallows, waiting for the tide to turn and the fish to come back."]
INPUTS = as_inputs(TEXTS)
# Each stage's module in transformers, written out here so that the product's own naming is put to the test.
BERT = {
    "attention.qkv": "attention.self.value",
    "attention.out": "attention.output.dense",
    "attention.norm": "attention.output.LayerNorm",
    "mlp.up": "intermediate.dense",
    "mlp.down": "output.dense",
    "mlp.norm": "output.LayerNorm",
}
LLAMA = {
    "attention.norm": "input_layernorm",
    "attention.qkv": "self_attn.k_proj",
    "attention.out": "self_attn.o_proj",
    "mlp.norm": "post_attention_layernorm",
    "mlp.up": "mlp.up_proj",
    "mlp.down": "mlp.down_proj",
}
GPT2 = dict(zip(LLAMA, ["ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"]))


class Bench:
    def __init__(self, folder, family, dtype, scratch):
        from numdrift.workers.huggingface import engine, reference

        self.family, self.dtype, self.scratch = family, dtype, scratch
        self.is_encoder = "bert" in family
        self.recipe = vars(Recipe() if self.is_encoder else Recipe(pooling=("lasttoken",), output="logits"))
        self.worker, self.reference = engine.Worker(), reference.Worker()
        self.worker.load(vars(ModelSource(folder)), self.recipe, {"dtype": dtype, "device": "cpu"}, {"kind": "hf"})
        self.reference.load(vars(ModelSource(folder)))
        self.model = self.worker.engine.model

    def block(self, path=""):
        blocks = "encoder.layer" if self.is_encoder else "h" if self.family == "gpt2" else "layers"
        return self.model.get_submodule(f"{blocks}.1.{path}".rstrip("."))

    def stages(self, cuts=False):
        capture = Capture.from_message(self.worker.trace(INPUTS, [1], str(self.scratch.mktemp("trace"))), INPUTS)
        reference = SimpleNamespace(recipe=Recipe(**self.recipe), call=lambda op, **a: getattr(self.reference, op)(**a))
        return stages_in(Inspection(reference, self.dtype, "cpu", cuts).measured(rows_recorded(capture, [1]), [1]))

    def out_of_bounds(self):
        return [stage.name for stage in self.stages() if stage.own_ratio > stage_limits(self.dtype).defect]

    def other_weights(self):
        ours, theirs = self.reference.fingerprints(self.dtype, "cpu"), self.worker.fingerprints()
        return {name.partition("/")[0] for name in differing_weights(ours.arrays, theirs.arrays, self.dtype)}


@pytest.fixture(scope="module", params=BENCHES, ids="-".join)
def bench(request, models, tmp_path_factory):
    """Norms keep their weights of 1, which makes them hard to tell apart. Nothing would tell the last one's."""
    folder = shutil.copytree(models.bare(request.param[0]), tmp_path_factory.mktemp("bench") / "model")
    tensors = load_file(file := folder / "model.safetensors")
    if "model.norm.weight" in tensors:
        tensors["model.norm.weight"][::2] *= 2
    save_file(tensors, file, {"format": "pt"})
    return Bench(str(folder), *request.param, tmp_path_factory)


@contextlib.contextmanager
def changed(weight, values):
    saved, weight.data = weight.data, values
    try:
        yield
    finally:
        weight.data = saved


def test_a_healthy_model_has_no_stage_out_of_bounds(bench):
    stages = bench.stages()
    assert first_out_of_bounds(stages) is None and bench.other_weights() == set()
    assert len(stages) == (18 if bench.is_encoder else 23) and stages[-1].name == (
        "pooler" if bench.is_encoder else "head"
    )


def test_changed_weights_are_located_and_fingerprinted(bench):
    modules = BERT if bench.is_encoder else GPT2 if bench.family == "gpt2" else LLAMA
    weights = {f"layers.1.{stage}": bench.block(path).weight for stage, path in modules.items()}
    weights["embeddings"] = bench.model.get_input_embeddings().weight
    if not bench.is_encoder:
        weights["final_norm"] = (bench.model.ln_f if bench.family == "gpt2" else bench.model.norm).weight
    for stage, weight in weights.items():
        tied = ["head"] if (stage, bench.family) == ("embeddings", "gpt2") else []
        with changed(weight, weight.data * 1.2):
            assert (bench.out_of_bounds(), bench.other_weights()) == ([stage, *tied], {stage})


def test_rows_in_another_order_are_no_layout(bench):
    modules = BERT if bench.is_encoder else GPT2 if bench.family == "gpt2" else LLAMA
    weight = bench.block(modules["mlp.up"]).weight
    with changed(weight, weight.data.roll(1, int(bench.family == "gpt2"))):
        assert bench.out_of_bounds() == ["layers.1.mlp.up"]


def test_faults_that_touch_no_weight_are_located(bench):
    has_rotary = not bench.is_encoder and bench.family != "gpt2"
    for fault in ["mask", "scale", "activation", *["rotary"] * has_rotary]:
        with pytest.MonkeyPatch.context() as monkeypatch:
            assert_located(bench, fault, monkeypatch)


def assert_located(bench, fault, monkeypatch):
    import torch

    attention = bench.block("attention.self" if bench.is_encoder else "attn" if bench.family == "gpt2" else "self_attn")
    with contextlib.ExitStack() as stack:
        change = functools.partial(attention.register_forward_pre_hook, with_kwargs=True)
        if fault == "scale":
            monkeypatch.setattr(attention, "scaling", 2 * attention.scaling)
        elif fault == "mask":
            index = torch.arange(max(len(bench.worker.engine.tokenizing.ids(Recipe(), text)) for text in INPUTS))
            window = ((index[:, None] - index >= 0) & (index[:, None] - index < 4))[None, None]
            stack.enter_context(change(lambda _, args, named: (args, {**named, "attention_mask": window})))
        elif fault == "rotary":
            stack.enter_context(
                change(lambda _, a, k: (a, {**k, "position_embeddings": k["position_embeddings"][::-1]}))
            )
        else:
            name = (
                "intermediate.intermediate_act_fn"
                if bench.is_encoder
                else "mlp.act"
                if bench.family == "gpt2"
                else "mlp.act_fn"
            )
            stack.enter_context(bench.block(name).register_forward_hook(lambda _, inputs, __: inputs[0].relu()))
        stage = "mlp.activation" if fault == "activation" else "attention.core"
        assert (bench.out_of_bounds(), bench.other_weights()) == ([f"layers.1.{stage}"], set())


def test_later_stages_inherit_the_error_without_owning_it(bench):
    with bench.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: ids[0] + 1):
        later = bench.stages()[5]
    assert later.accumulated_ratios.max() > 3 > later.own_ratio


def test_an_engine_that_cuts_toward_zero_gets_that_in_its_floor(models, tmp_path_factory, monkeypatch):
    """Emulates vLLM's rotary kernel for CPUs without bfloat16 instructions."""
    import torch
    from torch.utils._python_dispatch import _disable_current_modes
    from transformers.models.llama import modeling_llama

    bench, rotate = (
        Bench(models.bare("llama"), "llama", "bfloat16", tmp_path_factory),
        modeling_llama.apply_rotary_pos_emb,
    )
    trace = bench.worker.trace

    def cut(*tensors):
        with _disable_current_modes():  # as a kernel, it shows only its result
            turned = rotate(*(tensor.float() for tensor in tensors))
        return [values.contiguous().view(torch.bfloat16)[..., 1::2] * 1 for values in turned]

    def cutting_trace(*arguments):
        with mock.patch.object(modeling_llama, "apply_rotary_pos_emb", cut):
            return trace(*arguments)

    assert first_out_of_bounds(bench.stages()) is None
    monkeypatch.setattr(bench.worker, "trace", cutting_trace)
    plain, cutting = ({stage.name: stage for stage in bench.stages(how)} for how in (False, True))
    core, other = "layers.1.attention.core", "layers.1.mlp.down"
    queries = [
        replay.floors(next(point for point in replay.errors if point.name == "query")).mean()
        for replay in list(bench.reference.traces.values())[-2:]
    ]
    assert cutting[core].own_ratio < 1.05 and queries[0] < queries[1]
    assert cutting[other].own_ratio == plain[other].own_ratio


def test_a_model_widened_a_layer_at_a_time_gives_the_same_trace(models, tmp_path_factory, monkeypatch):
    whole = Bench(models.bare("llama"), "llama", "bfloat16", tmp_path_factory).stages()
    monkeypatch.setenv("NUMDRIFT_REFERENCE_GB", "0")
    streamed = Bench(models.bare("llama"), "llama", "bfloat16", tmp_path_factory)
    assert [stage.own_ratio for stage in streamed.stages()] == pytest.approx([stage.own_ratio for stage in whole])
    assert streamed.other_weights() == set()
