"""The reference reproduces plain transformers, or refuses the model. Workers run in this process, to save starts."""

import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import pytest
import safetensors.torch
import tiny_checkpoints
import torch
import transformers

from numdrift.compare.rollouts.comparison import suspects_named
from numdrift.inputs.model import read_model, with_adapter
from numdrift.protocol.architecture import setting
from numdrift.protocol.channel import Refusal
from numdrift.protocol.inputs import Input, as_inputs
from numdrift.protocol.recipe import Recipe
from numdrift.records.errors import InputError
from numdrift.workers.huggingface import buffers, matrices, network, reference
from numdrift.workers.huggingface.plain import TransformersEngine

pytestmark = pytest.mark.engine
IDS = list(range(20, 60))
SMALL = {**tiny_checkpoints.COMMON, "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 64}
FALCON_H1, FALCON = "Falcon-H1 (Mamba 2)", "Falcon (ALiBi)"


def saved(folder, family, loader=transformers.AutoModelForCausalLM, seed=0, **fields):
    torch.manual_seed(seed)
    model = loader.from_config(transformers.AutoConfig.for_model(family, **SMALL | fields))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tiny_checkpoints.tokenizer().save_pretrained(folder)
    return str(folder)


def with_tensors(folder, changes):
    """None removes a tensor."""
    path = Path(folder, "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()} | changes
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    safetensors.torch.save_file(kept, path, {"format": "pt"})
    return str(folder)


def plain(model):
    if isinstance(model, str):
        model = transformers.AutoModelForCausalLM.from_pretrained(model)
    with torch.no_grad():
        logits = model(torch.tensor([IDS])).logits[0, :-1]
    return logits.log_softmax(1)[range(len(IDS) - 1), IDS[1:]].double().numpy()


class Checked:
    def __init__(self, folder, adapter=""):
        model = read_model(str(folder))
        self.model = with_adapter(model.through_head(), adapter) if model.is_generator else model
        self.worker = reference.Worker()
        self.worker.load(vars(self.model.source))
        self.facts = self.worker.describe(vars(self.model.recipe)).body

    def logprobs(self, precision="float64", **changes):
        wanted = [[0] * (len(IDS) - 1), list(range(1, len(IDS))), IDS[1:]]
        sequences, recipe = [{"ids": IDS, "start": 1, "temperature": 1}], replace(self.model.recipe, **changes)
        return self.worker.score(
            sequences, [{"recipe": vars(recipe), "wanted": wanted, "precision": precision}], "cpu", False
        ).arrays.get("0")


def is_same(one, other):
    return np.abs(one - other).max() < 1e-4


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("cohere", {"logit_scale": 0.3}),
        ("granite", {"logits_scaling": 3.0}),
        ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 32}),  # its head calls a decoder inside the body
        ("bert", {"is_decoder": True}),  # a dense layer and a norm come before its output embeddings
        ("mamba", {}),  # its head reads the dtype of its weights
    ],
)
def test_the_head_is_the_models_own_whole_or_in_slices(tmp_path, monkeypatch, family, fields):
    folder = saved(tmp_path, family, **fields)
    whole = Checked(folder).logprobs()
    assert is_same(whole, plain(folder))
    monkeypatch.setenv("NUMDRIFT_REFERENCE_GB", "0")
    monkeypatch.setattr(matrices, "SLICE_FOR_FEW_TOKENS", 3000)
    assert np.abs(Checked(folder).logprobs() - whole).max() < 1e-12


def test_a_config_with_an_infinity_is_edited_in_the_body_and_in_the_head(tmp_path):
    folder = tiny_checkpoints.save(FALCON_H1, tmp_path)[1]
    checked = Checked(folder)
    assert "Infinity" in Path(folder, "config.json").read_text() and checked.facts["rebuilds"]
    assert is_same(checked.logprobs(), plain(folder))
    for name, value in {"mamba_norm_before_gate": True, "lm_head_multiplier": 1.0}.items():
        expected = plain(tiny_checkpoints.with_config(folder, tmp_path / name, **{name: value}))
        assert is_same(checked.logprobs(config=(setting(name, value),)), expected)
        assert not is_same(checked.logprobs(), expected)


def test_edits_of_weights_reach_the_head(tmp_path):
    folder, other = (saved(tmp_path / str(seed), "phi", seed=seed, tie_word_embeddings=True) for seed in (0, 1))
    checked, load = Checked(folder), transformers.AutoModelForCausalLM.from_pretrained
    assert checked.worker.editable().body["head_tensors"] == {"lm_head.weight": 2, "lm_head.bias": 1}
    model = load(folder)
    assert is_same(checked.logprobs(weights="bfloat16"), plain(rounded_weights(load(folder))))
    with checked.worker.network.whole_running(
        "float32", "cpu", Recipe(weights="int8/channel/bfloat16+bfloat16")
    ) as own:
        beside_int8 = own.lm_head.weight
    assert torch.equal(beside_int8, model.lm_head.weight.bfloat16().float())
    model.lm_head.bias.data.zero_()
    assert is_same(checked.logprobs(unloaded="lm_head.bias"), plain(model))
    model.lm_head = load(other).lm_head
    assert is_same(checked.logprobs(checkpoint=(other, ""), checkpoint_part="head"), plain(model))
    assert is_same(checked.logprobs(), plain(folder))


def rounded_weights(model):
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    return model


def test_a_config_edit_can_tie_the_head_and_one_that_the_head_cannot_run_is_not_run(tmp_path):
    folder = saved(tmp_path, "granite", logits_scaling=3.0, tie_word_embeddings=False)
    checked, model = Checked(folder), transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.lm_head.weight = model.model.embed_tokens.weight
    assert is_same(checked.logprobs(config=(setting("tie_word_embeddings", True),)), plain(model))
    assert checked.logprobs(config=(setting("logits_scaling", None),)) is None


def test_a_cast_to_bfloat16_is_in_neither_the_truth_nor_the_float32_floor(tmp_path):
    folder = tiny_checkpoints.save(FALCON, tmp_path)[1]
    checked, stock = Checked(folder), plain(folder)
    assert checked.facts["half_casts"] == {"build_alibi_tensor": "bfloat16"}
    assert is_same(checked.logprobs("float32"), checked.logprobs()) and not is_same(checked.logprobs(), stock)
    assert is_same(checked.logprobs(keeps_half_casts=True), stock)


@pytest.mark.parametrize("change", [{"rotary": "angles/bfloat16"}, {"rotary": "frequencies/bfloat16"}], ids=str)
def test_rounding_that_a_search_puts_in_is_not_widened(tmp_path, change):
    checked = Checked(saved(tmp_path, "llama"))
    assert checked.facts["half_casts"] == {} and not is_same(checked.logprobs(**change), checked.logprobs())
    assert not is_same(checked.logprobs(rounded_in=("linear",), rounded_to="bfloat16"), checked.logprobs())


def test_a_forward_that_does_more_before_the_body_is_refused(tmp_path, monkeypatch):
    own = transformers.LlamaForCausalLM.forward

    def forward(self, input_ids, **options):
        return own(self, inputs_embeds=1.01 * self.model.embed_tokens(input_ids), **options)

    folder = saved(tmp_path, "llama")
    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", forward)
    with pytest.raises(Refusal, match=r"differs by .* plain `forward` when it is run in parts"):
        Checked(folder)


@pytest.mark.parametrize(
    ("loader", "tensor"),
    [
        ("AutoModelForCausalLM", "lm_head.weight"),
        ("AutoModel", "norm.weight"),
        ("AutoModelForSequenceClassification", "score.weight"),
    ],
)
def test_nan_is_refused(tmp_path, loader, tensor):
    folder = saved(tmp_path, "llama", getattr(transformers, loader), pad_token_id=None)
    assert Checked(folder).facts["rebuilds"]
    values = safetensors.torch.load_file(tmp_path / "model.safetensors")[tensor].clone()
    values[0] = torch.nan
    with pytest.raises(Refusal, match="NaN"):
        Checked(with_tensors(folder, {tensor: values}))


def test_a_rebuilt_model_that_differs_is_refused_and_one_that_cannot_be_built_is_told(tmp_path, monkeypatch):
    folder, own = saved(tmp_path, "llama"), network.config_file
    monkeypatch.setattr(network, "config_file", lambda *given: own(*given) | {"rms_norm_eps": 0.1})
    with pytest.raises(Refusal, match="built anew from its unchanged"):
        Checked(folder)
    monkeypatch.setattr(network, "config_file", lambda *given: own(*given) | {"hidden_size": 32})
    assert Checked(folder).facts["rebuilds"] is False


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.1.self_attn.q_norm.weight",
        "model.layers.0.mlp.up_proj.weight_scale",
        "model.layers.2.input_layernorm.weight",
        "lm_head.bias",
        "projection.weight",
    ],
)
def test_a_tensor_that_transformers_would_drop_is_refused(tmp_path, name):
    with pytest.raises(Refusal, match=f"no place for 1 of the tensors .* {name}"):
        Checked(with_tensors(saved(tmp_path, "llama"), {name: torch.ones(64)}))


def test_tensors_of_no_use_are_let_through(tmp_path):
    names = [
        *("model.layers.0.self_attn.k_scale", "model.layers.0.self_attn.rotary_emb.inv_freq", "mtp.fc.weight"),
        *("model.layers.2.eh_proj.weight", "model.vision_tower.patches.weight", "v_head.summary.weight"),
    ]
    extra = {name: torch.ones(1) for name in names} | {"model.layers.0.self_attn.o_proj.bias": torch.zeros(64)}
    folder = with_tensors(saved(tmp_path, "llama", num_nextn_predict_layers=1), extra)
    assert is_same(Checked(folder).logprobs(), plain(folder))


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta"])
def test_an_embedder_may_hold_the_head_that_trained_it(tmp_path, family):
    folder = saved(tmp_path, family, transformers.AutoModelForMaskedLM)
    assert Checked(folder).facts["rebuilds"]
    with pytest.raises(Refusal, match="no place"):
        Checked(with_tensors(folder, {f"{family}.embeddings.gate.weight": torch.ones(64)}))


def test_a_generator_that_sees_later_tokens_is_refused(tmp_path):
    with pytest.raises(Refusal, match="depend on later tokens"):
        Checked(saved(tmp_path, "bert", is_decoder=False))


@pytest.mark.parametrize(("family", "fields"), [("mamba", {}), ("mamba2", {"num_heads": 2, "n_groups": 1})])
def test_a_state_space_model_decodes_with_its_cache(tmp_path, family, fields):
    folder = saved(tmp_path, family, **fields)
    decoded = Checked(folder).worker.stepwise([IDS], 30, "float32", "cpu").arrays["logprobs"]
    assert is_same(decoded, plain(folder)[29:])


def test_a_generator_that_reads_its_prompt_in_both_directions_is_refused(tmp_path):
    with pytest.raises(Refusal, match="prefix_lm"):
        Checked(saved(tmp_path / "prefix", "hrm_text", head_dim=32))
    causal = saved(tmp_path / "causal", "hrm_text", head_dim=32, prefix_lm=False)
    assert is_same(Checked(causal).logprobs(), plain(causal))


def test_a_generator_without_its_head_is_refused(tmp_path):
    with pytest.raises(Refusal, match=r"lacks 1 tensors, among them lm_head\.weight"):
        Checked(with_tensors(saved(tmp_path, "llama", tie_word_embeddings=False), {"lm_head.weight": None}))


def test_fp8_with_a_scale_for_each_tensor_static_inputs_and_an_excluded_module(tmp_path):
    base, excluded = saved(tmp_path / "base", "llama"), "model.layers.0.mlp.down_proj"
    model, changes = transformers.AutoModelForCausalLM.from_pretrained(base), {}
    linears = {name: part for name, part in model.named_modules() if name.endswith("_proj") and name != excluded}
    for name, part in linears.items():
        scale = part.weight.data.abs().max() / 448
        levels = (part.weight.data / scale).to(torch.float8_e4m3fn)
        part.weight.data = levels.float() * scale
        changes |= {f"{name}.weight": levels, f"{name}.weight_scale": scale, f"{name}.input_scale": torch.tensor(0.25)}
    scheme = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": [excluded, "lm_head"]}
    folder = tiny_checkpoints.with_config(base, tmp_path / "fp8", quantization_config=scheme)
    checked = Checked(with_tensors(folder, changes))
    assert is_same(checked.logprobs(), plain(model))
    for part in linears.values():
        part.register_forward_pre_hook(lambda _, given: (given[0] * 4).to(torch.float8_e4m3fn).float() / 4)
    assert is_same(checked.logprobs("float32"), plain(model))


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_4", "olora", "loftq", "corda", "a-future-one"])
def test_an_adapter_that_rewrites_the_models_weights_is_refused(tmp_path, start):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["LlamaForCausalLM"]}))
    (tmp_path / "adapter_model.safetensors").touch()
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "init_lora_weights": start}))
    with pytest.raises(InputError, match=f"`{start}`, which rewrites"):
        with_adapter(read_model(str(tmp_path)).through_head(), str(tmp_path))


def test_an_adapter_with_tensors_that_its_config_leaves_out_is_refused(tmp_path):
    folder = saved(tmp_path / "base", "llama")
    adapter = tiny_checkpoints.save_adapter(folder, tmp_path / "lora", target_modules=["q_proj", "v_proj"])
    assert not is_same(Checked(folder, adapter).logprobs(), plain(folder))
    config = Path(adapter, "adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"target_modules": ["q_proj"]}))
    with pytest.raises(Refusal, match="holds 8 tensors of its own, and its config accounts for 4"):
        Checked(folder, adapter)


def test_placeholders_and_the_dtypes_that_hold_the_weights(tmp_path):
    half, wide = (Checked(folder).facts for folder in tiny_checkpoints.save("Gemma 3 with vision", tmp_path))
    assert (half["weights_fit"], wide["weights_fit"], half["media_token_ids"]) == (["bfloat16"], [], [511])


def test_a_constant_that_is_always_in_bfloat16_keeps_its_value(tmp_path):
    folder = saved(
        tmp_path, "recurrent_gemma", hidden_size=48, lru_width=48, num_hidden_layers=3, num_key_value_heads=1
    )
    checked = Checked(folder)
    assert is_same(checked.logprobs(), plain(folder))


def test_a_float64_run_that_is_another_model_is_refused(tmp_path, monkeypatch):
    own = buffers.Buffers._recompute

    def recompute(self):
        own(self)
        self.exact = {name: 1.01 * value for name, value in self.exact.items()}

    monkeypatch.setattr(buffers.Buffers, "_recompute", recompute)
    with pytest.raises(Refusal, match="in float64 its output differs"):
        Checked(saved(tmp_path, "llama"))


def test_a_tie_that_float64_decides_the_other_way_is_no_reason_to_refuse(tmp_path, monkeypatch):
    own = transformers.LlamaModel.forward

    def forward(self, input_ids, **options):
        output = own(self, input_ids=input_ids, **options)
        if output[0].dtype == torch.float64:
            output[0][input_ids[:, 0] == 5] *= 1.1  # planted, after the token that two of the inputs share
        return output

    folder = saved(tmp_path, "llama")
    monkeypatch.setattr(transformers.LlamaModel, "forward", forward)
    assert Checked(folder).facts["rebuilds"]


@pytest.mark.parametrize("scheme", ["FP8_DYNAMIC", "W8A8", "W4A16", "fp8"])
def test_a_quantized_embedder_is_the_body_of_the_generator_that_was_saved(tmp_path, scheme):
    base = saved(tmp_path / "base", "qwen3", hidden_size=128, intermediate_size=128, head_dim=64, num_key_value_heads=2)
    folder = tiny_checkpoints.save_quantized(base, tmp_path / "quantized", scheme)
    generator = Checked(folder).worker.network.stored
    for each in (base, folder):
        tiny_checkpoints._declare_pooling(Path(each))
    embedder = Checked(folder)
    assert embedder.model.source.pools and embedder.worker.network.stored.keys() == generator.keys()
    assert all(torch.equal(tensor, generator[name]) for name, tensor in embedder.worker.network.stored.items())
    assert embedder.worker.differing_tensors([base, ""]).body["names"] == [
        name for name in generator if "_proj" in name
    ]


def test_a_quantized_embedder_runs_in_the_hf_engine_and_may_hold_only_the_body(tmp_path):
    base = saved(tmp_path / "base", "llama", hidden_size=128, intermediate_size=128)
    folder = tiny_checkpoints.save_quantized(base, tmp_path / "quantized", "W4A16")
    tiny_checkpoints._declare_pooling(Path(folder))
    tensors = safetensors.torch.load_file(Path(folder, "model.safetensors"))
    bare = tiny_checkpoints.with_config(folder, tmp_path / "bare")
    with_tensors(bare, dict.fromkeys(tensors) | {name.removeprefix("model."): own for name, own in tensors.items()})
    model = read_model(folder)
    found = (
        TransformersEngine(model.source, model.recipe, {"dtype": "float32", "device": "cpu"})
        .embed(as_inputs(["a text"]))
        .vectors[0]
    )
    for each in (folder, bare):
        [truth] = Checked(each).worker.replay.vectors(
            [(model.recipe, Input.of_text("a text"))], "float64", "cpu", False
        )
        assert is_same(found, truth.numpy())


def test_a_named_checkpoint_is_checked_as_the_model_is(tmp_path):
    folder = saved(tmp_path / "model", "llama", tie_word_embeddings=False)
    checked, tensors = Checked(folder), safetensors.torch.load_file(Path(folder, "model.safetensors"))
    compiled = dict.fromkeys(tensors) | {f"_orig_mod.{name}": tensor for name, tensor in tensors.items()}
    faults = {
        "lacks 20 tensors": compiled,
        "lacks 1 tensors, among them lm_head.weight": {"lm_head.weight": None},
        "no place for 1": {"model.norm.bias": torch.ones(64)},
    }
    reference = mock.Mock(model=checked.model, call=lambda _, checkpoint: checked.worker.differing_tensors(checkpoint))
    for number, (reason, changes) in enumerate(faults.items()):
        other = with_tensors(tiny_checkpoints.with_config(folder, tmp_path / str(number)), changes)
        with pytest.raises(InputError, match=f"cannot be tried: .*{reason}"):
            suspects_named([other], reference)


def test_an_older_embedding_table_is_also_the_head_that_is_tied_to_it(tmp_path):
    folder, other = (saved(tmp_path / str(seed), "phi", seed=seed, tie_word_embeddings=True) for seed in (0, 1))
    model, older = map(transformers.AutoModelForCausalLM.from_pretrained, (folder, other))
    model.model.embed_tokens.weight.data = older.model.embed_tokens.weight.data
    assert is_same(
        Checked(folder).logprobs(checkpoint=(other, ""), checkpoint_part="embed_tokens.weight"), plain(model)
    )


def test_an_adapter_may_hold_embeddings_that_it_leaves_unchanged(tmp_path):
    folder = tiny_checkpoints.save("Llama", tmp_path)[0]
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(folder).float(), config)
    model.save_pretrained(tmp_path / "same", save_embedding_layers=True)
    checked = Checked(folder, str(tmp_path / "same"))
    assert np.abs(checked.logprobs() - plain(model)).max() < 1e-3 and checked.facts["half_casts"] == {}
    model.get_input_embeddings().weight.data[7] += 1
    model.save_pretrained(tmp_path / "trained", save_embedding_layers=True)
    with pytest.raises(Refusal, match="its config accounts for 4"):
        Checked(folder, str(tmp_path / "trained"))


def test_a_config_that_asks_for_tuples(tmp_path):
    folder = saved(tmp_path / "base", "llama")
    checked = Checked(tiny_checkpoints.with_config(folder, tmp_path / "tuples", return_dict=False))
    assert checked.facts["rebuilds"] and is_same(checked.logprobs(), plain(folder))
