"""Every GPU check that needs no vLLM, Jupyter or network: python3 tests/gpu_checks.py OUT [DEVICE [VLLM_FOLDER]]

Runs the workers in this process on small random models, and writes what it measured to OUT/gpu_checks.json.
With DEVICE `cpu` it rehearses the same code without a GPU. For full sizes and for the limits on real models, run
benchmarks/large_models.py with `--through lab`, benchmarks/healthy_rollouts.py and benchmarks/healthy_engines.py.
"""

import itertools
import json
import sys
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "benchmarks"))

import numpy as np
import tiny_checkpoints
import tokenizers
import torch
import transformers

from numdrift.measure.filters import ExactFilter
from numdrift.measure.logprobs import logprob_limits, logprob_ratio
from numdrift.measure.stages import stage_judging
from numdrift.protocol.architecture import NEAR_EXACT, TIE_WEIGHT, TIES
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import as_inputs
from numdrift.protocol.recipe import ModelSource, Recipe
from numdrift.protocol.sampling import LAYOUTS, FilterCase, FilterOutcome
from numdrift.workers.huggingface import engine, generating, plain, pooling, reference
from numdrift.workers.sampling.engine import Worker as SamplerWorker
from numdrift.workers.serving import describe_environment
from numdrift.workers.tracing.recorder import record

WORDS = [f"w{number}" for number in range(500)]
ROUNDING = {"float32": 4, "float16": 2, "bfloat16": 2}


def save_model(family, folder, loader=transformers.AutoModel):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="w0").save_pretrained(folder)
    sizes = {"hidden_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 512}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, vocab_size=len(WORDS), **sizes)
    loader.from_config(config).save_pretrained(folder)
    return ModelSource(str(folder))


def errors(vectors, truth):
    return np.linalg.norm(vectors - truth, axis=1) / np.linalg.norm(truth, axis=1)


def drift(source, device):
    """The padded engine's worst error over the reference's worst, by dtype."""
    random = np.random.default_rng(0)
    texts = as_inputs(" ".join(random.choice(WORDS, random.integers(4, 60))) for _ in range(24))
    worker = reference.Worker()
    worker.load(vars(source))

    def replay(precision, where):
        reply = worker.embed([vars(Recipe())], [(0, text) for text in texts], precision, where)
        return reply.arrays["values"].reshape(len(texts), -1)

    truth = replay("float64", device)
    found = {"truth against the CPU's": errors(truth, replay("float64", "cpu")).max()}
    found["emulated TF32 floor"] = errors(replay("tf32", device), truth).max()
    found["the same in attention only"] = errors(replay("tf32-attention", device), truth).max()
    for dtype in ROUNDING:
        vectors = plain.TransformersEngine(source, Recipe(), {"dtype": dtype, "device": device}).embed(texts).vectors
        found[dtype] = errors(vectors, truth).max() / errors(replay(dtype, device), truth).max()
    return found


def cumulative_sum(device):
    """The real kernel's error over each emulation's. Triage can confirm a running sum only where one is near 1."""
    states = (1 + torch.randn(40, 50, 256, generator=torch.Generator().manual_seed(0))).half()
    exact = states.double().mean(1)
    totals = states.flatten(0, 1).to(device).cumsum(0).cpu().double()[49::50]
    real = (torch.diff(totals, dim=0, prepend=torch.zeros(1, 256)) / 50 - exact).norm()
    return {
        name: float(real / (pooling.means_by_start(list(states), [0], torch.float16, stepwise)[0] - exact).norm())
        for name, stepwise in (("rounded as stored", False), ("rounded at every token", True))
    }


def inside(source, device, folder):
    """A float16 trace's worst own error over its floor, and the kernel map with the kernels' names."""
    texts = as_inputs(" ".join(WORDS[start : start + 20]) for start in (1, 50))
    worker, truth = engine.Worker(), reference.Worker()
    worker.load(vars(source), vars(Recipe()), {"dtype": "float16", "device": device}, {"kind": "hf"})
    truth.load(vars(source))
    folder.mkdir()
    capture = Capture.from_message(worker.trace(texts, [0], str(folder)), texts)
    trace = {"paths": capture.inside.body["paths"], "row": 0, "ids": capture.token_ids[0].tolist(), "device": device}
    trace |= {"recipe": vars(Recipe()), "judging": stage_judging("float16"), "with_head": False}
    reply = truth.stage_errors(trace, capture.vectors[0])
    stages = reply.arrays
    assert list(stages) == reply.body["stages"], "every stage of transformers should be seen"
    own = max(float(values[2].max() / max(values[3].max(), 2**-12)) for values in stages.values())
    effect = worker.kernel_effect(texts[:1], [1, 64]).body
    return {"own error over floor": own, **worker.kernel_map(texts, 64).body, "causal test": effect}


def recorded_slips(folder, device):
    """What is found in records of transformers on the device, with a slip planted in each."""
    name = save_model("llama", folder, transformers.AutoModelForCausalLM).name
    truth, ids, found = loaded(name), list(range(5, 25)), {}
    slips = {
        "activation": lambda mlp: setattr(mlp, "act_fn", torch.nn.GELU()),
        "weights": lambda mlp: setattr(mlp.up_proj.weight, "data", mlp.up_proj.weight.data.roll(1, 0)),
    }
    for cause, slip in slips.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
        slip(model.model.layers[-1].mlp)
        with record(path := folder / f"{cause}.record", ids), torch.no_grad():
            model(torch.tensor([ids], device=device))
        trace = {"paths": [str(path)], "row": 0, "ids": ids, "device": device, "with_head": True}
        trace |= {"recipe": vars(Recipe(pooling=("lasttoken",), output="logits")), "judging": stage_judging("float32")}
        errors = truth.stage_errors(trace, np.empty(0)).arrays
        stage = next(stage for stage, values in errors.items() if values[2].max() > 1e-3)
        found[cause] = [stage, *(own["cause"] for own in truth.stage_fault(trace, stage).body["rewirings"][:1])]
    return found


def loaded(folder):
    worker = reference.Worker()
    worker.load(vars(ModelSource(str(folder))))
    return worker


def scored(worker, rows, precision, device, **changes):
    sequences = [{"ids": ids, "start": 10, "temperature": 1.0} for ids in rows]
    wanted = np.transpose([(row, at, ids[at]) for row, ids in enumerate(rows) for at in range(1, len(ids))]).tolist()
    return worker.score(
        sequences, [{"recipe": changes, "precision": precision, "wanted": wanted}], device, False
    ).arrays["0"]


def generator_changes(folder, device):
    """How far each kind of change to a generator is from the same on the CPU, in float64."""
    worker, rows = loaded(save_model("llama", folder, transformers.AutoModelForCausalLM).name), [list(range(5, 45))]
    assert worker.describe(vars(Recipe(pooling=("lasttoken",), output="logits"))).body["rebuilds"]
    changes = [{}, {"config": ['["rope_parameters.rope_theta", 500.0]']}, {"rotary": "interleaved"}]
    changes += [{"unloaded": "lm_head.weight"}, {"weights": "bfloat16"}, {"rotary": "angles/bfloat16"}]
    changes += [{"kv_cache": "float8_e4m3fn/zero", "prefix_is": "prompt"}, {"top_p": 0.9, "repetition_penalty": 1.1}]
    changes += [{"weights": "fp8/channel"}, {"attention": "causal", "window": 7}]
    found = {}
    for change in changes:
        one, other = (scored(worker, rows, "float64", each, **change) for each in (device, "cpu"))
        found[json.dumps(change)] = float(np.abs(one - other).max())
    return found


def gradients(folder, device):
    """How far the backward pass of the test for a bias is from the CPU's. NaN if that gives nothing."""
    random, found = np.random.default_rng(0), {}
    sequences = [{"ids": random.integers(3, 500, size).tolist(), "start": 1, "temperature": 0.8} for size in (17, 20)]
    wanted = [(row, at, own["ids"][at]) for row, own in enumerate(sequences) for at in range(1, len(own["ids"]))]
    asked = ({}, sequences, np.transpose(wanted).tolist(), random.normal(size=len(wanted)))
    how = {"changes": [{"config": ['["rms_norm_eps", 1e-3]']}], "precision": NEAR_EXACT}
    for name in ("Llama", "Qwen3-MoE", "Gemma 2") if device != "cpu" else ["Llama"]:
        worker = loaded(tiny_checkpoints.save(name, folder / name)[0])
        here, there = (
            worker.logprob_gradients(*asked, **how, device=own).arrays["products"] for own in (device, "cpu")
        )
        found[name] = float(np.linalg.norm(here - there) / np.linalg.norm(there))
    return found


def architectures(folder, device):
    """The truth against the CPU's, float32 as its stand-in, and the noise ratio of transformers in each dtype."""
    random, found = np.random.default_rng(0), {}
    rows = [random.integers(3, 500, length).tolist() for length in (17, 24, 31, 40, 53, 64)]
    for name in tiny_checkpoints.GENERATORS if device != "cpu" else ["Qwen3-MoE"]:
        path = tiny_checkpoints.save(name, folder / name)[0]
        worker, own = loaded(path), found.setdefault(name, {})
        has_experts = worker.describe(vars(Recipe(pooling=("lasttoken",), output="logits"))).body["has_experts"]
        truth = scored(worker, rows, "float64", device)
        own["truth against the CPU's"] = np.abs(truth - scored(worker, rows, "float64", "cpu")).max()
        own["stand-in"] = np.abs(scored(worker, rows, NEAR_EXACT, device) - truth).mean()
        for dtype in ROUNDING:
            floor = np.abs(scored(worker, rows, dtype, device, keeps_half_casts=True) - truth)
            if has_experts:
                floor = np.maximum(floor, TIE_WEIGHT * np.abs(scored(worker, rows, dtype + TIES, device) - truth))
            stock = generating.TransformersGenerator(ModelSource(path), {"dtype": dtype, "device": device})
            own[dtype] = logprob_ratio(np.abs(np.concatenate(stock.score(rows)) - truth), floor)
    return found


def quantized(folder, device):
    """How far weights that are dequantized on the device are from the CPU's, and what quantized inputs cost there."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    base, found, rows = (
        tiny_checkpoints.save("Llama", folder, **sizes, num_key_value_heads=2)[0],
        {},
        [list(range(5, 45))],
    )
    for scheme in ("fp8", "FP8_DYNAMIC", "W8A8", "W4A16") if device != "cpu" else ["fp8"]:
        worker = loaded(tiny_checkpoints.save_quantized(base, folder / scheme, scheme))
        truth = scored(worker, rows, "float64", "cpu")
        here, there = (np.abs(scored(worker, rows, "bfloat16", own) - truth).mean() for own in (device, "cpu"))
        found[scheme] = {"truth": np.abs(scored(worker, rows, "float64", device) - truth).max(), "floors": here / there}
    return found


def long_sequence(folder, device):
    """With a window and with capped scores: the stand-in's error, and the peak of the card's memory in GB."""
    length, found = 32_000 if device != "cpu" else 1_100, {}
    rows = [np.random.default_rng(0).integers(3, 500, length).tolist()]
    for name in ("Llama", "Gemma 2", "Gemma 3"):
        worker = loaded(tiny_checkpoints.save(name, folder / name, max_position_embeddings=length)[0])
        if device != "cpu":
            torch.cuda.reset_peak_memory_stats()
        truth, *others = (scored(worker, rows, own, device) for own in ("float64", NEAR_EXACT, "float32", "bfloat16"))
        found[name] = dict(zip(("stand-in", "float32", "bfloat16"), (np.abs(own - truth).mean() for own in others)))
        found[name]["peak"] = torch.cuda.max_memory_allocated() / 2**30 if device != "cpu" else 0
    return found


def sampler(device, package):
    """Wrong rows by path. `package` is a folder laid out like `vllm`, whose Triton kernel then runs natively."""
    worker, wrong = SamplerWorker(), {}
    logits = np.random.default_rng(0).normal(0, 3, (8, 8209)).astype(np.float32)
    engines = {"hf": "", "vllm-kernel": package} if package else {"hf": ""}
    for kind, path in engines.items():
        worker.load(kind, device, path, "")
        filters = [name for name, found in worker.paths.items() if found.run and not found.draws]
        for name, layout, temperature in itertools.product(filters, LAYOUTS, (0.1, 1)):
            case = FilterCase(logits / np.float32(temperature), p=[0.9] * 8, layout=layout)
            kept = FilterOutcome.from_message(worker.filter(name, case.fields(), case.logits, 1, 0, False)).kept
            states = [ExactFilter(row, None, 0.9).judge(mask).state for row, mask in zip(case.logits, kept)]
            wrong.setdefault(name, {})[f"{layout}, T={temperature}"] = states.count("wrong")
    return wrong


def main(out, device="cuda", package=""):
    """A check that fails to run does not keep the others from it, since a GPU may be hard to get again."""
    out, report = Path(out), {"environment": describe_environment(device), "models": "random"}
    checks = {
        "bert": lambda: drift(save_model("bert", out / "bert"), device),
        "llama": lambda: drift(save_model("llama", out / "llama"), device),
        "cumulative sum": lambda: cumulative_sum(device),
        "inside": lambda: inside(ModelSource(str(out / "llama")), device, out / "trace"),
        "recorded slips": lambda: recorded_slips(out / "records", device),
        "generator changes": lambda: generator_changes(out / "generator", device),
        "gradients": lambda: gradients(out / "gradients", device),
        "quantized": lambda: quantized(out / "quantized", device),
        "long sequence": lambda: long_sequence(out / "long", device),
        "sampler": lambda: sampler(device, package),
        "architectures": lambda: architectures(out / "architectures", device),
    }
    for name, check in checks.items():
        try:
            report[name] = check()
            print(name, json.dumps(report[name]), flush=True)
        except Exception:
            traceback.print_exc()
        (out / "gpu_checks.json").write_text(json.dumps(report, indent=1))
    assert checks.keys() <= report.keys()
    for measured in (report["bert"], report["llama"]):
        assert measured["truth against the CPU's"] < 1e-12
        assert all(measured[dtype] <= limit for dtype, limit in ROUNDING.items())
    assert report["inside"]["own error over floor"] < 3
    assert all(own[1:] == [cause] for cause, own in report["recorded slips"].items())
    assert not any("no kernel seen" in run["kernel"] for run in report["inside"]["classes"])
    assert max(report["generator changes"].values()) < 1e-9
    assert all(own < 1e-3 for own in report["gradients"].values())
    assert all(own["truth"] < 1e-9 and 0.5 < own["floors"] < 2 for own in report["quantized"].values())
    assert all(
        own["stand-in"] < own["bfloat16"] / 1000 and own["peak"] < 12 for own in report["long sequence"].values()
    )
    for own in report["architectures"].values():
        assert own["truth against the CPU's"] < 1e-9 and own["stand-in"] < 1e-4
        assert all(own[dtype] <= logprob_limits(dtype).rounding for dtype in ROUNDING)
    assert not any(report["sampler"]["warpers"].values())
    assert any(0.8 < ratio < 1.25 for ratio in report["cumulative sum"].values())


if __name__ == "__main__":
    main(*sys.argv[1:])
