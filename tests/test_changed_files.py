"""A training loop saves each step into the same folder. What changed on disk is read again, or refused."""

import json
import shutil

import generator_faults
import pytest
import tiny_checkpoints
import transformers
from support import ROOT, SHORT, causes_of

import numdrift as nd
from numdrift.compare.rollouts.comparison import suspects_named
from numdrift.engines import pool, reference
from numdrift.inputs.model import read_model, with_adapter

PROMPTS = nd.read_texts(ROOT / "data" / "prompts.jsonl")
CHANGED = "have changed since they were read"


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    return [tiny_checkpoints.save("Llama", tmp_path_factory.mktemp("step"), seed)[1] for seed in range(3)]


def overwrite(folder, source):
    return str(shutil.copytree(source, folder, dirs_exist_ok=True))


def rollouts(path, model):
    rows = tiny_checkpoints.tokenizer()(PROMPTS).input_ids
    records = [
        {"prompt_ids": ids[:4], "completion_ids": ids[4:], "logprobs": [float(value) for value in values[3:]]}
        for ids, values in zip(rows, generator_faults.logprobs(model, rows))
    ]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return f"file:path={path},dtype=float32"


def judged(lab, engine):
    return lab.compare(lab.capture(engine))


@pytest.mark.engine
def test_a_checkpoint_that_is_overwritten(steps, tmp_path):
    folder, load = overwrite(tmp_path / "ckpt", steps[0]), transformers.AutoModelForCausalLM.from_pretrained
    first, old = nd.Lab(folder), rollouts(tmp_path / "old.jsonl", load(steps[0]))
    assert judged(first, old).verdict == "rounding"
    overwrite(folder, steps[1])
    with pytest.raises(nd.InputError, match=CHANGED):
        judged(first, old)
    model = load(steps[1])
    right = rollouts(tmp_path / "right.jsonl", model)
    model.lm_head = load(steps[0]).lm_head
    old_head = rollouts(tmp_path / "old_head.jsonl", model)
    assert [judged(nd.Lab(folder), each).verdict for each in (right, old_head, old)] == ["rounding", "defect", "defect"]


@pytest.mark.engine
@pytest.mark.parametrize("kind", ["hf", pytest.param("vllm", marks=pytest.mark.slow)])
def test_a_warm_engine_reads_the_new_weights(steps, tmp_path, kind):
    folder, engine, asked = tmp_path / "ckpt", f"{kind}:dtype=float32", {"new_tokens": 2, "samples": 16}
    earlier = None
    for step in steps[:2]:
        lab = nd.Lab(overwrite(folder, step))
        if earlier:
            with pytest.raises(nd.InputError, match=CHANGED):
                earlier.capture(engine, PROMPTS[:2], generation=asked)
        assert lab.compare(lab.capture(engine, PROMPTS[:2], generation=asked)).findings[0].verdict == "rounding"
        earlier = lab


@pytest.mark.engine
def test_an_older_checkpoint_that_is_overwritten_between_two_searches(steps, tmp_path):
    lab, previous = nd.Lab(steps[0]), overwrite(tmp_path / "previous", steps[1])

    def causes_with(step):
        engine = rollouts(tmp_path / "r.jsonl", transformers.AutoModelForCausalLM.from_pretrained(step))
        return causes_of(lab.diagnose(judged(lab, engine), checkpoints=[previous]).finding)

    assert causes_with(steps[1]) == {"weights": "confirmed"}
    overwrite(previous, steps[2])
    assert causes_with(steps[2]) == {"weights": "confirmed"}


@pytest.mark.engine
def test_an_embedder_that_is_overwritten(tmp_path):
    one, other = (tiny_checkpoints.save("XLM-RoBERTa", tmp_path / str(seed), seed)[1] for seed in range(2))
    lab = nd.Lab(overwrite(tmp_path / "ckpt", one))
    capture = lab.capture(lab.reference.truth(SHORT).astype("float32"), SHORT, dtype="float32")
    assert lab.compare(capture).verdict == "rounding"
    new = nd.Lab(overwrite(tmp_path / "ckpt", other))
    with pytest.raises(nd.InputError, match=CHANGED):
        lab.compare(capture)
    assert new.compare(capture).verdict == "defect"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return str(folder)


GENERATOR = {"config.json": {"architectures": ["LlamaForCausalLM"]}, "model.safetensors": 1}
ADAPTER = {"adapter_config.json": {"peft_type": "LORA"}, "adapter_model.safetensors": 1}


@pytest.mark.parametrize(
    "name", ["model/model.safetensors", "model/tokenizer.json", "model/config.json", "lora/adapter_model.safetensors"]
)
def test_each_file_of_a_model_or_adapter_counts_and_other_files_beside_them_do_not(tmp_path, name):
    model = read_model(write(tmp_path / "model", GENERATOR)).through_head()
    model = with_adapter(model, write(tmp_path / "lora", ADAPTER))
    write(tmp_path / "model", {"rollouts.jsonl": 1, "trainer_state.json": 1, "checkpoint-2/model.safetensors": 1})
    write(tmp_path / "model", {"vectors.safetensors": 1, "judge.py": 1, "run_config.json": 1, "tokenizer_notes.md": 1})
    model.refuse_if_changed()
    write(tmp_path, {name: {"new": True}})
    with pytest.raises(nd.InputError, match=CHANGED):
        model.refuse_if_changed()


@pytest.mark.parametrize("name", ["part-1.safetensors", "modeling_own.py"])
def test_the_shards_of_an_index_and_a_models_own_code_count(tmp_path, name):
    index = {"model.safetensors.index.json": {"weight_map": {"weight": "part-1.safetensors"}}}
    config = {"config.json": {"auto_map": {"AutoModel": "modeling_own.Own"}}}
    model = read_model(write(tmp_path, index | config | {name: 1}))
    write(tmp_path, {name: 22})
    with pytest.raises(nd.InputError, match=CHANGED):
        model.refuse_if_changed()


def test_the_worker_gets_the_commits_that_were_read_from_the_hub(tmp_path, monkeypatch):
    commits, sent = {"org/model": "a" * 40, "org/older": "b" * 40}, []

    def locate(source, _):
        return tmp_path / write(tmp_path / commits[source.name], GENERATOR), source

    def call(launch, identity, load, op, **arguments):
        sent.append((load["source"]["revision"], arguments["checkpoint"]))
        return reference.Message({"names": []})

    monkeypatch.setattr("numdrift.inputs.model.locate", locate)
    monkeypatch.setattr(pool, "call", call)
    lab = nd.Lab("org/model")
    for commit in ("b" * 40, "c" * 40):
        commits["org/older"] = commit
        assert suspects_named(["org/older"], lab.reference).checkpoints == (("org/older", commit),)
        assert sent[-1] == ("a" * 40, ("org/older", commit))
    assert lab.model.source.revision is None


def test_a_link_that_moves_to_the_next_step_is_a_change(tmp_path):
    link = tmp_path / "latest"
    link.symlink_to(write(tmp_path / "1", GENERATOR))
    model = read_model(str(link))
    link.unlink()
    link.symlink_to(write(tmp_path / "2", GENERATOR | {"model.safetensors": 22}))
    with pytest.raises(nd.InputError, match=CHANGED):
        model.refuse_if_changed()


def test_answers_that_other_code_left_on_disk_are_not_used(tmp_path, monkeypatch):
    answers = iter(["earlier", "today"])
    monkeypatch.setattr(pool, "call", lambda *_, **__: reference.Message({"by": next(answers)}))
    folder = write(tmp_path, GENERATOR)
    assert [nd.Lab(folder).reference.facts["by"] for _ in range(2)] == ["earlier", "earlier"]
    monkeypatch.setattr(reference, "CODE_FOLDERS", reference.CODE_FOLDERS[1:])
    monkeypatch.setattr(reference, "code_and_platform", reference.code_and_platform.__wrapped__)
    assert nd.Lab(folder).reference.facts["by"] == "today"
