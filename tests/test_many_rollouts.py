"""A large file: an early answer, floors from a sample, several workers, and a budget. Faults are planted."""

import collections
import copy
import json
import subprocess
import sys

import generator_faults
import numpy as np
import pytest
import tiny_checkpoints
from test_rollout_verdicts import sampled

import numdrift as nd
from numdrift import notebook
from numdrift.compare.rollouts.floors import FloorSample
from numdrift.engines import pool, reference, sharing
from numdrift.engines.logprob_replay import Float64Sample
from numdrift.protocol import devices
from numdrift.protocol.architecture import NEAR_EXACT
from numdrift.protocol.devices import GB, Card

engine = pytest.mark.engine
COUNT, NEW = 320, 32
LLAMA_70B = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 128_256, "hidden_size": 8192}
LLAMA_70B |= {"intermediate_size": 28_672, "num_hidden_layers": 80, "num_attention_heads": 64}
LLAMA_70B |= {"num_key_value_heads": 8, "max_position_embeddings": 131_072}
ON_RAY = """
import sys, ray, numdrift as nd
ray.init(num_cpus=2, num_gpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=10**8)
lab = nd.Lab(sys.argv[1], ray="auto")
lab.compare(lab.capture(sys.argv[2])).table.to_json(sys.argv[3], orient="records")
assert ray.is_initialized()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoints.save("Llama", tmp_path_factory.mktemp("llama"), initializer_range=0.15)[0]


@pytest.fixture(scope="module")
def healthy(folder):
    records = sampled(generator_faults.load(folder, "bfloat16"), COUNT, NEW)
    return [{key: own[key] for key in ("prompt_ids", "completion_ids", "logprobs")} for own in records]


def spec_of(records, path, more=",dtype=bfloat16"):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return f"file:path={path}{more}"


@pytest.fixture
def compared(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMDRIFT_CACHE", str(tmp_path / "cache"))

    def of(records, *more):
        lab = nd.Lab(folder)
        return lab.compare(lab.capture(spec_of(records, tmp_path / "r.jsonl", *more)))

    return of


@pytest.fixture
def scored(monkeypatch):
    """By precision, how many logprobs the reference in the pool has computed."""
    counts, call = collections.Counter(), pool.call

    def counted(*given, **arguments):
        for own in arguments.get("asked", ()):
            counts[own["precision"]] += len(own["wanted"][0])
        return call(*given, **arguments)

    monkeypatch.setattr(pool, "call", counted)
    return counts


@engine
@pytest.mark.parametrize("stated", [",dtype=bfloat16", ""])
def test_every_token_is_judged_and_only_a_sample_runs_in_float64_or_for_the_floor(compared, healthy, scored, stated):
    result = compared(healthy, stated)
    assert result.verdict == "rounding" and result.table.index.tolist() == list(range(COUNT))
    assert result.sides["sampler"].precision == "bfloat16" and scored[NEAR_EXACT] >= COUNT * NEW
    assert "and estimated from those for the others" in result.finding.summary
    assert scored["float64"] <= 64 and scored["float32"] <= 64 and scored["bfloat16"] < COUNT * NEW / 3


@engine
def test_floors_from_a_sample_are_those_of_all_tokens(compared, healthy, monkeypatch):
    estimated = compared(healthy).sides["sampler"]
    monkeypatch.setitem(reference.TOKENS_AT_ONCE, "cpu", 10**6)
    monkeypatch.setattr(Float64Sample, "exact_for", lambda *_: "float64")
    measured = compared(healthy).sides["sampler"]
    assert estimated.mean_error == pytest.approx(measured.mean_error, rel=1e-3)
    assert estimated.typical_floor == pytest.approx(measured.typical_floor, rel=0.1)


@engine
def test_float64_is_used_where_the_sample_shows_float32_to_be_too_coarse(compared, healthy, scored, monkeypatch):
    monkeypatch.setattr("numdrift.measure.floor.EXACT_ENOUGH", 1e-9)
    assert compared(healthy[:16]).verdict == "rounding"
    assert scored["float64"] >= 16 * NEW and scored[NEAR_EXACT] <= 64


@engine
@pytest.mark.parametrize("tokens", [slice(None), slice(20, 21)], ids=["a whole rollout", "one token"])
def test_a_fault_outside_the_first_answer_is_found(compared, healthy, capsys, tokens):
    records, row = copy.deepcopy(healthy), COUNT - 3
    records[row]["logprobs"][tokens] = [value - 6 for value in records[row]["logprobs"][tokens]]
    result = compared(records)
    (first,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("first answer")]
    assert f"of the {COUNT} rollouts: sampler: rounding" in first
    assert (result.verdict, result.finding.metrics["worst_row"]) == ("defect", row)


@engine
def test_rollouts_at_another_temperature_do_not_lend_their_floor(compared, folder, healthy):
    cold = [
        own | {"temperature": 0.3}
        for own in sampled(generator_faults.load(folder, "bfloat16"), 96, NEW, temperature=0.3)
    ]
    records = [{key: own[key] for key in (*healthy[0], "temperature")} for own in cold] + healthy
    floors = compared(records).sides["sampler"].sums.rows["floor"]
    assert floors[96:].mean() == pytest.approx(compared(healthy).sides["sampler"].typical_floor, rel=0.1)


@engine
def test_a_sample_whose_floors_are_too_high_is_not_used(compared, healthy, scored, monkeypatch):
    own = FloorSample.__init__
    monkeypatch.setattr(
        FloorSample, "__init__", lambda self, known, batch: own(self, known.assign(floor=3 * known["floor"]), batch)
    )
    assert compared(healthy).verdict == "rounding" and scored["bfloat16"] >= COUNT * NEW


@engine
def test_the_first_answer_is_from_all_over_the_file(compared, healthy, capsys):
    records = copy.deepcopy(healthy)
    for record in records[-COUNT // 4 :]:
        record["logprobs"] = [value - 2 for value in record["logprobs"]]
    compared(records)
    assert "sampler: defect" in capsys.readouterr().out


@engine
def test_two_workers_give_the_same_as_one(compared, healthy, monkeypatch, tmp_path, capsys):
    alone, used, send = compared(healthy).table, set(), sharing._OnThisMachine._send
    monkeypatch.setattr(
        sharing._OnThisMachine, "_send", lambda self, *given: used.add(self.process) or send(self, *given)
    )
    monkeypatch.setenv("NUMDRIFT_REFERENCE_DEVICE", "cpu,cpu")
    monkeypatch.setenv("NUMDRIFT_CACHE", str(tmp_path / "other"))
    shared = compared(healthy).table
    assert "2 workers on this machine" in capsys.readouterr().out and [own.alive for own in used] == [False, False]
    assert np.allclose(shared["noise_ratio"], alone["noise_ratio"], rtol=1e-3)


@engine
@pytest.mark.slow
def test_a_ray_cluster_gives_the_same_as_one_worker(compared, healthy, folder, tmp_path):
    """Its two GPUs are only declared, so both workers compute on the CPU."""
    command = [sys.executable, "-c", ON_RAY, folder, spec_of(healthy, tmp_path / "r.jsonl"), tmp_path / "table.json"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0 and "2 workers of the Ray cluster" in run.stdout, run.stderr
    shared = [row["noise_ratio"] for row in json.loads((tmp_path / "table.json").read_text())]
    assert np.allclose(shared, compared(healthy).table["noise_ratio"], rtol=1e-3)


@pytest.fixture
def only_a_config(tmp_path, monkeypatch):
    """Any start of a worker fails the test."""
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    monkeypatch.setattr(pool, "call", lambda *_, **__: pytest.fail("the model was loaded"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    reference._place.cache_clear()
    yield str(tmp_path)
    reference._place.cache_clear()


def test_a_model_that_cannot_fit_is_refused_with_the_figures_before_it_is_loaded(only_a_config, monkeypatch):
    monkeypatch.setattr(reference, "memory_limit", lambda: 4 * GB)
    with pytest.raises(nd.InputError, match=r"needs about \d\.\d GB for .*, and this process may use 4.0 GB"):
        nd.Lab(only_a_config)


@pytest.mark.parametrize("card", [None, 24], ids=["host", "card"])
def test_so_is_a_rollout_that_is_too_long(only_a_config, monkeypatch, tmp_path, card):
    monkeypatch.setattr(reference, "memory_limit", lambda: (128 if card else 24) * GB)
    cards = [Card("0", "GPU-0", "L4", "580.1", card * GB, card * GB)] if card else []
    monkeypatch.setattr(devices, "installed_cards", lambda: cards)
    record = {"prompt_ids": [5] * 100_000, "completion_ids": [6], "logprobs": [-1.0]}
    spec, lab = spec_of([record], tmp_path / "r.jsonl"), nd.Lab(only_a_config)
    assert not lab.reference.lack_of_room(16_000, "bfloat16")
    message = f"a sequence of 100,001 tokens, and {'its GPU has' if card else 'this process may use'} 24.0 GB"
    with pytest.raises(nd.InputError, match=message):
        lab.capture(spec)
    with pytest.raises(nd.InputError, match=message):
        notebook.start("rollouts", {"model": only_a_config, "engines": [spec], "out": str(tmp_path / "out")})


@pytest.mark.parametrize(("name", "value"), [("GB", "8GB"), ("GB", "-1"), ("DEVICE", "cpu,gpu")])
def test_a_bad_setting_is_refused_at_once(only_a_config, monkeypatch, name, value):
    monkeypatch.setenv(f"NUMDRIFT_REFERENCE_{name}", value)
    with pytest.raises(nd.InputError, match=f"NUMDRIFT_REFERENCE_{name} cannot be"):
        nd.Lab(only_a_config)


def test_only_idle_cards_of_the_same_kind_share_the_work(only_a_config, monkeypatch):
    kinds = [("H100", 80), ("H100", 50), ("A100", 80), ("H100", 79), ("H100", 80)]
    cards = [Card(str(n), f"GPU-{n}", name, "580.1", 80 * GB, free * GB) for n, (name, free) in enumerate(kinds)]
    monkeypatch.setattr(devices, "installed_cards", lambda: cards)
    own = nd.Lab(only_a_config).reference
    assert own.all_cards() == [cards[4], cards[0], cards[3]]
    monkeypatch.setenv("NUMDRIFT_REFERENCE_DEVICE", "cuda:0, cuda:1")
    own = nd.Lab(only_a_config).reference
    assert own.all_cards() == cards[:2]
