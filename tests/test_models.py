"""What a model's files declare, and the models that are refused."""

import json
import shutil
from pathlib import Path

import pytest
from support import BUNDLED, SHORT, NotebookRun
from tiny_models import SMOLLM

from numdrift import InputError
from numdrift.engines import pool, reference
from numdrift.inputs.model import read_model
from numdrift.protocol.inputs import Input
from numdrift.records.files import PACKAGE


def bare(folder, architecture, **config):
    (folder / "config.json").write_text(json.dumps({"architectures": [architecture], **config}))
    return str(folder)


@pytest.mark.parametrize(
    ("architecture", "reason"),
    [
        ("BertForSequenceClassification", "serves scores. Run `triage`"),
        *((name, "head") for name in ("BertForTokenClassification", "BertForQuestionAnswering", "Qwen2ForRewardModel")),
    ],
)
def test_a_model_without_vectors_is_refused_before_any_worker_starts(tmp_path, monkeypatch, architecture, reason):
    monkeypatch.setattr(pool, "WorkerProcess", None)
    with pytest.raises(InputError, match=reason):
        NotebookRun("embedding_parity", model=bare(tmp_path, architecture), out=tmp_path / "out")


@pytest.mark.parametrize(
    ("architecture", "config", "generates"),
    [
        ("Gemma3ForConditionalGeneration", {}, True),
        ("T5ForConditionalGeneration", {"is_encoder_decoder": True}, False),
        ("BertForMaskedLM", {}, False),
    ],
)
def test_which_models_generate(tmp_path, architecture, config, generates):
    assert read_model(bare(tmp_path, architecture, **config)).is_generator == generates


def test_own_code_that_is_not_run_is_warned_of(tmp_path):
    folder = bare(tmp_path, "Qwen2Model", auto_map={"AutoModel": "own.Model"})
    assert "auto_map" in read_model(folder).warning and not read_model(folder, trust_remote_code=True).warning
    assert not read_model(bare(tmp_path, "Qwen2Model")).warning


def test_the_cache_key_covers_all_code_that_the_reference_runs():
    files = ("huggingface/reference.py", "locating/requests.py")
    script = "".join((PACKAGE / "workers" / file).read_text() for file in files)
    imported = {line.split()[1].rpartition(".")[0] for line in script.splitlines() if line.startswith("from numdrift.")}
    assert "numdrift.workers.tracing" in imported
    assert imported <= {"numdrift." + folder.replace("/", ".") for folder in reference.CODE_FOLDERS}


def copied(source, folder, chat=False, **settings):
    import transformers

    shutil.copytree(source, folder)
    if chat:
        transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder)
    if settings:
        file = Path(folder, "sentence_bert_config.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return str(folder)


def ids_on_both_sides(model, prompt=""):
    from dataclasses import replace

    from sentence_transformers import SentenceTransformer

    from numdrift.workers.huggingface.replay import Replay

    texts, declared = [*SHORT[:3], max(BUNDLED, key=len)], read_model(model)
    tokenizing, library = Replay(declared.source).tokenizing, SentenceTransformer(model, device="cpu")
    ours = [list(tokenizing.ids(replace(declared.recipe, prompt=prompt), Input.of(text))) for text in texts]
    return ours, [library.preprocess([text], prompt=prompt or None)["input_ids"][0].tolist() for text in texts]


@pytest.mark.engine
@pytest.mark.parametrize("prompt", ["", "Find passages: "])
@pytest.mark.parametrize("layout", ["bare", "saved with the template", "saved without it"])
def test_the_chat_template_is_applied_where_sentence_transformers_applies_it(models, tmp_path, layout, prompt):
    from sentence_transformers import SentenceTransformer

    source = models.embedder("llama", pooling="lasttoken") if layout == "saved without it" else models.bare("llama")
    model = copied(source, tmp_path / "model", chat=True)
    if layout == "saved with the template":
        SentenceTransformer(model, device="cpu").save(model := str(tmp_path / "saved"), create_model_card=False)
    ours, theirs = ids_on_both_sides(model, prompt)
    assert ours == theirs and bool(read_model(model).recipe.chat) == (layout != "saved without it")


@pytest.mark.engine
@pytest.mark.parametrize(
    "settings",
    [
        {"processing_kwargs": {"text": {"max_length": 20}}, "max_seq_length": 30},
        {"tokenizer_args": {"model_max_length": 20}, "max_seq_length": 30},
        {"max_seq_length": 20},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_texts_are_cut_where_sentence_transformers_cuts_them(models, tmp_path, settings):
    ours, theirs = ids_on_both_sides(copied(models.embedder("bert"), tmp_path / "model", **settings))
    assert ours == theirs and len(ours[-1]) == 20


@pytest.mark.engine
def test_a_scoring_head_is_found_in_the_weights_whatever_the_config_says(models, tmp_path, out):
    import transformers

    model = copied(models.bare("bert"), tmp_path / "model")
    transformers.AutoModelForSequenceClassification.from_pretrained(model).save_pretrained(model)
    config = Path(model, "config.json")
    config.write_text(config.read_text().replace("BertForSequenceClassification", "BertModel"))
    with pytest.raises(InputError, match="head that gives scores"):
        NotebookRun("embedding_parity", model=model, texts=SHORT, engines="hf", out=out)
