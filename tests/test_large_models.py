"""The reference reads each matrix once, holds little, and gives the same as one plain pass. It runs in this process."""

import collections
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import tiny_checkpoints
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from numdrift.protocol.architecture import NEAR_EXACT, TIES, setting
from numdrift.protocol.recipe import ModelSource
from numdrift.workers.huggingface import attention, matrices, reference, replay, rounding, scoring
from numdrift.workers.huggingface.checkpoint import exact_model
from numdrift.workers.huggingface.deferred import Stored, read
from numdrift.workers.huggingface.room import Room

pytestmark = pytest.mark.engine
RANDOM = np.random.default_rng(0)
ROWS = [RANDOM.integers(3, 500, length).tolist() for length in (9, 14, 14, 23, 40)]


@pytest.fixture(autouse=True)
def nothing_is_kept(monkeypatch):
    """As for a large model."""
    monkeypatch.setenv("NUMDRIFT_REFERENCE_GB", "0")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    made = {}

    def of(name, **changes):
        if (key := (name, *changes.items())) not in made:
            made[key] = tiny_checkpoints.save(name, tmp_path_factory.mktemp("model"), **changes)[0]
        return made[key]

    return of


def loaded(folder):
    worker = reference.Worker()
    worker.load(vars(ModelSource(str(folder))))
    return worker


def scored(worker, rows, *ways, keep_states=False):
    """Each way is a precision and the changes to the recipe. None where the model cannot run that way."""
    sequences = [{"ids": ids, "start": 4, "temperature": 1.0} for ids in rows]
    wanted = np.transpose([(row, at, ids[at]) for row, ids in enumerate(rows) for at in range(1, len(ids))]).tolist()
    asked = [{"recipe": changes, "precision": precision, "wanted": wanted} for precision, changes in ways]
    arrays = worker.score(sequences, asked, "cpu", keep_states).arrays
    return [arrays.get(str(number)) for number in range(len(ways))]


@pytest.fixture
def products(monkeypatch):
    """The name, expert, dtype and number of tokens of each product that is computed."""
    seen, times = [], matrices.Matrix.times

    def noted(self, inputs, *rest):
        seen.append((self.source.key[0], self.expert, self.dtype, len(inputs)))
        return times(self, inputs, *rest)

    monkeypatch.setattr(matrices.Matrix, "times", noted)
    return seen


class Largest(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_filled = not func.is_view and func.overloadpacket.__name__ not in ("empty", "set_")  # which maps a file
        if type(result) is torch.Tensor and is_filled and not result.is_meta:
            self.values = max(self.values, result.numel())
        return result


@pytest.mark.parametrize("name", ["Llama", "Qwen3-MoE", "GPT-2", "gpt-oss", "Llama4"])
def test_each_matrix_is_read_once_for_all_lengths_precisions_and_hypotheses(saved, monkeypatch, name):
    worker, readings, narrow = loaded(saved(name)), collections.Counter(), matrices.Matrix.narrow

    def counted(self):
        readings.update([(self.source.key, self.expert)] if self.ndim == 2 else [])
        return narrow(self)

    monkeypatch.setattr(matrices.Matrix, "narrow", counted)
    ways = [("float64", {}), ("bfloat16", {}), ("float32", {"activation": "relu"}), ("float32", {"position_step": 0})]
    assert all(found is not None for found in scored(worker, ROWS, *ways))
    assert len(readings) > 8 and set(readings.values()) == {1}
    assert all(expert is not None for (key, expert) in readings if ".experts." in key[0])


def test_passes_that_share_a_sweep_do_not_affect_each_other(saved):
    """These edits change what is global: torch's modes and default dtype, and a function of transformers."""
    worker = loaded(saved("Qwen3-MoE"))
    edits = [{}, {"rotary": "interleaved"}, {"routing": "next"}, {"routing": "unnormalized"}, {"weights": "int8/32"}]
    edits += [{"kv_cache": "float8_e5m2", "prefix_is": "prompt"}, {"config": [setting("rms_norm_eps", 0.01)]}]
    edits += [{"rounded_in": ["attention"], "rounded_to": "bfloat16"}, {"unloaded": "layers.1.self_attn.q_norm.weight"}]
    ways = [*(("float64", edit) for edit in edits), ("float32", {}), ("bfloat16" + TIES, {})]
    together = scored(worker, ROWS, *ways)
    for (precision, edit), found in zip(ways, together):
        (alone,) = scored(worker, ROWS, (precision, edit))
        assert np.abs(found - alone).max() < (1e-11 if precision == "float64" else 1e-4), edit
        assert not edit or np.abs(found - together[0]).max() > 1e-4
    by_row = np.concatenate([scored(worker, [ids], ways[0])[0] for ids in ROWS])
    assert np.abs(by_row - together[0]).max() < 1e-11
    assert torch.get_default_dtype() == torch.float32 and torch.nn.functional.linear is torch._C._nn.linear


def test_a_hypothesis_starts_at_the_first_layer_that_it_changes(saved, products):
    late, idle = {"unloaded": "layers.1.input_layernorm.weight"}, {"config": [setting("pretraining_tp", 2)]}
    plain, changed, same = scored(loaded(saved("Llama")), ROWS[-1:], *(("float32", own) for own in ({}, late, idle)))
    tokens = {name: count for name, _, _, count in products}
    assert (tokens["layers.0.mlp.down_proj.weight"], tokens["layers.1.self_attn.q_proj.weight"]) == (39, 2 * 39)
    assert np.array_equal(plain, same) and not np.allclose(plain, changed)


def test_an_edit_of_the_logits_does_not_run_long_sequences_again(saved, products, monkeypatch):
    monkeypatch.setattr(replay, "CACHED_STATE_BYTES", 1000)
    worker = loaded(saved("Llama"))
    scored(worker, ROWS, ("float64", {}), ("bfloat16", {}), keep_states=True)
    products.clear()
    scored(worker, ROWS, ("float64", {"top_p": 0.9}), keep_states=True)
    assert {name for name, *_ in products} == {"lm_head.weight"}


def test_experts_the_table_and_the_head_are_never_held_whole(saved, monkeypatch):
    folder = saved("Qwen3-MoE", vocab_size=4096, num_experts=32)
    monkeypatch.setattr(matrices, "SLICE_FOR_FEW_TOKENS", 2**14)
    with Largest() as largest:
        worker = loaded(folder)
        found, _ = scored(worker, ROWS[:1], ("float64", {}), ("float32", {"weights": "bfloat16"}))
    assert largest.values < 2**17 < min(32 * 64 * 192, 4096 * 192)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")(torch.tensor(ROWS[:1])).logits
    assert np.abs(found - stock[0].log_softmax(1)[range(8), ROWS[0][1:]].detach().numpy()).max() < 1e-4


@pytest.mark.parametrize("name", tiny_checkpoints.GENERATORS)
def test_weights_that_stay_in_their_files_are_those_that_transformers_loads(saved, name):
    ours = exact_model(ModelSource(saved(name)))
    stock = dict(type(ours).from_pretrained(saved(name), dtype=torch.bfloat16).named_parameters())
    assert dict(ours.named_parameters()).keys() == stock.keys()
    for path, tensor in ours.named_parameters():
        assert isinstance(tensor, Stored) == (tensor.ndim > 1) and torch.equal(read(tensor), stock[path]), path
        assert tensor.ndim < 2 or torch.equal(read(tensor, rows=slice(1, 2)), stock[path][1:2]), path


def test_a_checkpoint_of_mixed_dtypes_is_not_widened_when_it_is_loaded(saved, tmp_path):
    folder = tiny_checkpoints.with_config(saved("Llama"), tmp_path / "mixed")
    tensors = {name: own.clone() for name, own in safetensors.torch.load_file(f"{folder}/model.safetensors").items()}
    tensors["model.norm.weight"] = tensors["model.norm.weight"].float() + 1e-4
    safetensors.torch.save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
    model = exact_model(ModelSource(folder))
    assert read(model.lm_head.weight).dtype == torch.bfloat16
    assert torch.equal(model.model.norm.weight, tensors["model.norm.weight"])


def test_a_checkpoint_that_is_not_in_safetensors(saved, tmp_path):
    folder = Path(tiny_checkpoints.with_config(saved("Qwen3-MoE"), tmp_path / "pickled"))
    torch.save(safetensors.torch.load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    one, other = (scored(loaded(own), ROWS, ("float64", {}))[0] for own in (folder, saved("Qwen3-MoE")))
    assert np.abs(one - other).max() < 1e-12


@pytest.mark.parametrize("scheme", ["fp8", "FP8_DYNAMIC", "W8A8", "W4A16"])
@pytest.mark.parametrize("name", ["Llama", "Qwen3-MoE"])
def test_quantized_weights_are_those_of_the_files_levels_and_scales(saved, tmp_path, name, scheme):
    sizes = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2, "moe_intermediate_size": 128}
    folder = Path(tiny_checkpoints.save_quantized(saved(name, **sizes), tmp_path / "quantized", scheme))
    files, tensors = safetensors.torch.load_file(folder / "model.safetensors"), {}
    for path, levels in files.items():
        if path.endswith("_packed"):
            path, levels = path[:-7], ((levels[..., None] >> 4 * torch.arange(8)) & 15).flatten(1) - 8
        if (scale := files.get(f"{path}_scale", files.get(f"{path}_scale_inv"))) is not None:
            block = torch.ones(len(levels) // len(scale), levels.shape[1] // scale.shape[1])
            levels = levels.float() * torch.kron(scale.float(), block)
        if path.endswith(".weight"):
            tensors[path] = levels.float()
    plain = Path(tiny_checkpoints.with_config(saved(name, **sizes), tmp_path / "plain"))
    safetensors.torch.save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    with Largest() as largest:
        exact_model(ModelSource(str(folder)))
    assert largest.values < 128 * 256  # nothing is dequantized yet
    one, other = (scored(own, ROWS, ("float64", {}))[0] for own in (loaded(folder), loaded(plain)))
    assert np.abs(one - other).max() < 1e-12


def test_fp8_whose_last_block_is_cut_short(saved, tmp_path):
    """As in DeepSeek's latent attention, whose 576 rows have 5 scales."""
    scheme, path = tiny_checkpoints.quantization_config("fp8"), "model.layers.0.self_attn.o_proj.weight"
    folder = tiny_checkpoints.with_config(saved("Llama"), tmp_path / "fp8", quantization_config=scheme)
    tensors = {name: own.clone() for name, own in safetensors.torch.load_file(f"{folder}/model.safetensors").items()}
    tensors[path], tensors[f"{path}_scale_inv"] = torch.ones(192, 192).to(torch.float8_e4m3fn), torch.eye(2) + 2
    safetensors.torch.save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
    found = read(exact_model(ModelSource(folder)).get_parameter(path))
    assert found[127:129, 127:129].tolist() == [[3, 2], [2, 3]] and found.sum() == 2 * 192**2 + 128**2 + 64**2


@pytest.mark.parametrize("form", ["dense", "pack-quantized"])
def test_compressed_tensors_with_overlapping_targets_are_what_transformers_makes_of_them(saved, tmp_path, form):
    """The library itself quantizes and saves them. A `dense` checkpoint is quantized only in its forward pass."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, QuantizationStatus, apply_quantization_config

    model = transformers.AutoModelForCausalLM.from_pretrained(saved("Llama"), dtype="float32")
    targets = {4: "re:.*mlp.*proj", 8: "model.layers.0.mlp.down_proj"}
    groups = {
        str(bits): {"targets": [own], "weights": {"num_bits": bits, "strategy": "channel"}}
        for bits, own in targets.items()
    }
    apply_quantization_config(model, QuantizationConfig(config_groups=groups))
    for module in (own for own in model.modules() if hasattr(own, "weight_scale")):
        module.weight_scale.data = module.weight.abs().amax(1, keepdim=True) / (
            2 ** (module.quantization_scheme.weights.num_bits - 1) - 1
        )
        module.quantization_status = QuantizationStatus.FROZEN
    with torch.no_grad():
        expected = model(torch.tensor(ROWS[:1])).logits[0].log_softmax(1)[range(8), ROWS[0][1:]].numpy()
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=form)
    if form != "dense":
        compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    tiny_checkpoints.tokenizer().save_pretrained(tmp_path)
    assert np.abs(scored(loaded(tmp_path), ROWS[:1], ("float64", {}))[0] - expected).max() < 1e-4


def test_quantized_activations_do_not_keep_attention_from_blocks(saved, tmp_path):
    sizes = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 24}
    folder = tiny_checkpoints.save_quantized(saved("Llama", **sizes), tmp_path / "fp8", "fp8")
    assert loaded(folder).network.attends_in_blocks("cpu")


def test_rounding_to_fp8_is_torchs():
    levels = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    values = torch.cat([levels, (levels[1:] + levels[:-1]) / 2, torch.randn(10_000) * torch.logspace(-4, 2, 10_000)])
    values = torch.cat([values, -values]).clamp(-448, 448)
    assert torch.equal(rounding.statically_quantized(values, 1.0), values.to(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("name", ["Llama", "Gemma 2", "Gemma 3", "DeepSeek-V3 (MLA)", "gpt-oss"])
def test_attention_in_blocks_gives_the_same_and_holds_no_square(saved, monkeypatch, name):
    """Among them are windows, capped scores, values of another width than the keys, and sinks."""
    length, edits = 1000, [{}, {"attention": "causal", "window": 50}, {"pad_to": 1010, "pad_side": "left"}]
    worker, rows = loaded(saved(name, max_position_embeddings=2048)), [RANDOM.integers(3, 500, length).tolist()]
    ways = [("float64", edit) for edit in edits]
    whole = scored(worker, rows, *ways)
    monkeypatch.setattr(attention, "LONG", 100)
    monkeypatch.setitem(attention.SCORES_AT_ONCE, "cpu", 2**16)
    monkeypatch.setitem(scoring.LOGITS_AT_ONCE, "cpu", 2**16)
    for way, expected in zip(ways, whole):
        with Largest() as largest:
            (found,) = scored(worker, rows, way)
        assert np.abs(found - expected).max() < 1e-10 and largest.values < 0.8 * length**2, way


def test_attention_that_works_out_positions_by_itself_runs_whole(saved, monkeypatch):
    source = transformers.models.gemma2.modeling_gemma2
    own = source.eager_attention_forward

    def by_position(module, query, *rest, **options):
        return own(module, query * torch.arange(1, query.shape[2] + 1)[:, None] ** 0.1, *rest, **options)

    monkeypatch.setattr(source, "eager_attention_forward", by_position)
    worker = loaded(saved("Gemma 2"))
    (whole,) = scored(worker, ROWS, ("float64", {}))
    monkeypatch.setattr(attention, "LONG", 10)
    monkeypatch.setitem(attention.SCORES_AT_ONCE, "cpu", 1)
    assert np.abs(scored(worker, ROWS, ("float64", {}))[0] - whole).max() < 1e-12


def test_float32_as_a_stand_in_does_not_lose_precision_with_the_position(saved):
    worker, far = loaded(saved("Llama", max_position_embeddings=2**20)), {"position_shift": 500_000}
    exact, stand_in, plain = scored(worker, ROWS, *((own, far) for own in ("float64", NEAR_EXACT, "float32")))
    assert np.abs(stand_in - exact).max() < 2e-5 and np.abs(plain - exact).max() > 1e-3


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory."), MemoryError()], ids=["card", "host"])
def test_running_out_of_memory_halves_the_sweep_and_is_never_an_edit_that_does_not_fit(saved, monkeypatch, error):
    worker, way, room = loaded(saved("Llama")), ("float64", {"activation": "gelu"}), [45]
    (expected,), times = scored(worker, ROWS, way), matrices.Matrix.times

    def within_room(self, inputs, *rest):
        if len(inputs) > room[0] and self.source.block >= 0:
            raise error
        return times(self, inputs, *rest)

    monkeypatch.setattr(matrices.Matrix, "times", within_room)
    assert np.abs(scored(worker, ROWS, way)[0] - expected).max() < 1e-12
    room[0] = 30
    with pytest.raises(type(error)):
        scored(worker, ROWS, way)
    monkeypatch.setattr(matrices.Matrix, "times", times)
    monkeypatch.setattr(torch.nn.functional, "silu", lambda *_, **__: (_ for _ in ()).throw(error))
    with pytest.raises(type(error)):  # inside the model's own code
        scored(worker, ROWS, way)
    assert torch.get_default_dtype() == torch.float32


def test_an_edit_that_does_not_fit_leaves_the_others_of_its_sweep(saved):
    ways = [("float32", {"config": [setting("hidden_size", 64)]}), ("float32", {}), ("float32", {"routing": "equal"})]
    unfit, plain, _ = scored(loaded(saved("Llama")), ROWS, *ways)
    assert unfit is None and np.isfinite(plain).all()


def test_progress_is_told_within_a_sweep(saved, monkeypatch):
    told = []
    monkeypatch.setattr(replay, "report_progress", lambda done, total, what: told.append((done, total, what)))
    scored(loaded(saved("Llama")), ROWS[-1:], ("float32", {}))
    assert (19, 39, "tokens") in told


def test_a_model_with_its_own_code(saved, tmp_path):
    auto_map = {"AutoModelForCausalLM": "own.OwnForCausalLM"}
    folder = Path(tiny_checkpoints.with_config(saved("Llama"), tmp_path / "own", auto_map=auto_map))
    (folder / "own.py").write_text(
        "import transformers\n"
        "class OwnForCausalLM(transformers.LlamaForCausalLM):\n"
        "    def forward(self, *args, **kwargs):\n"
        "        output = super().forward(*args, **kwargs)\n"
        "        output.logits = output.logits @ self.lm_head.weight @ self.lm_head.weight.T\n"
        "        return output\n"
    )
    worker = reference.Worker()
    worker.load(vars(ModelSource(str(folder), trust_remote_code=True)))
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", trust_remote_code=True)
    expected = stock(torch.tensor(ROWS[:1])).logits[0].log_softmax(1)[range(8), ROWS[0][1:]].detach().numpy()
    assert json.loads((folder / "config.json").read_text())["auto_map"] and type(stock).__name__ == "OwnForCausalLM"
    assert np.abs(scored(worker, ROWS[:1], ("float64", {}))[0] - expected).max() < 1e-3


def test_a_card_keeps_the_first_weights_that_fit_and_leaves_room_for_the_head(monkeypatch):
    """On a CPU that is declared to be a card, with 1 MB for weights."""
    monkeypatch.setenv("NUMDRIFT_REFERENCE_GB", str(2**-10))
    room, moves, to = Room("cpu"), [], torch.Tensor.to
    room.is_card, blocks, head = True, list(torch.zeros(20, 2**14)), torch.zeros(2**14)
    monkeypatch.setattr(torch.Tensor, "to", lambda self, *given: moves.append(self.data_ptr()) or to(self, *given))

    def moved_in_a_pass():
        moves.clear()
        for tensor in [*blocks, head]:
            room.fetch(tensor, is_head=tensor is head)
        return list(moves)

    assert len(moved_in_a_pass()) == 21 and moved_in_a_pass() == [own.data_ptr() for own in blocks[12:]]
    room.release(is_short=True)
    assert len(moved_in_a_pass()) == len(moved_in_a_pass()) == 21
