import json
import shutil

import numpy as np
import pytest
from servers import reply_of, scripted
from support import BUNDLED, MINILM, SHORT, NotebookRun, by_subject, causes_of, parity, script_fails, triaged

from numdrift import experiments, figures, tables
from numdrift.engines.local import served
from numdrift.engines.spec import parse_spec
from numdrift.inputs.model import locate, read_model
from numdrift.protocol.recipe import ModelSource

pytestmark = pytest.mark.engine
BLAND = ["a plain sentence", "another plain sentence here", "one more"]


def planted_server(model, fault, dtype="float32"):
    import planted

    def answer(request):
        if "input" not in request:
            return 404, "", {}
        texts = request["input"]
        return reply_of(planted.embed(model, texts, dtype, {**fault, "batch_size": len(texts)}).tolist())

    return scripted(answer)


def swept(out, model, engine, factors):
    """The steps of the notebook batch_effects."""
    run = NotebookRun("batch_effects", out=out, model=model, texts=SHORT, engines=engine, factors=factors)
    followed = experiments.short_texts(run.lab, run.inputs.texts, run.parameters.follow)
    run.add(*experiments.sweep_batches(run.lab, engine, followed, run.parameters.factors))
    run.report.note(*experiments.batch_size_answers(run.measured), topic="batch size")
    return run, {f.subject.rpartition(" / ")[2]: f.metrics.get("curve") for f in run.result.findings}


@pytest.mark.slow
def test_real_vllm_with_the_wrong_pooling(out):
    run = triaged(out, MINILM, BLAND, "vllm:dtype=float32,pooler_config.pooling_type=CLS")
    (finding,) = run.result.findings
    assert causes_of(finding) == {"pooling": "confirmed"} and len(finding.metrics["smallest_batch"]) == 1
    assert "`pooler_config`" in finding.causes[0].remedy and "llama.cpp" not in finding.causes[0].remedy
    assert tables.declared_settings(run.measured).loc["pooling"].tolist() == ["mean", "cls"]


def test_real_vllm_server_with_the_wrong_pooling(out, tmp_path):
    with served(
        parse_spec("vllm:dtype=float32,pooler_config.pooling_type=LAST"), read_model(MINILM), tmp_path
    ) as server:
        run = triaged(out, MINILM, BLAND, f"openai:url={server['url']},encoding_format=base64")
        assert script_fails(run.report)
    (finding,) = run.result.findings
    assert causes_of(finding) == {"pooling": "confirmed"} and "last-token pooling" in finding.causes[0].detail
    assert finding.metrics["texts_with_other_token_ids"] == 0 and "In vLLM" in finding.causes[0].remedy


@pytest.mark.slow
def test_probes_and_token_ids_expose_what_bland_texts_hide(out):
    run = triaged(out, MINILM, BLAND, "st:dtype=float32,max_length=100")
    assert causes_of(run.result.findings[0]) == {"truncation": "confirmed"}
    assert tables.token_differences(run.measured)["from token"].tolist() == [99, 99]


def test_float32_shows_what_bfloat16_hides(out, tmp_path):
    shutil.copytree(locate(ModelSource(MINILM), ["*.json", "*.safetensors"])[0], tmp_path / "m")
    config = json.loads((tmp_path / "m" / "config.json").read_text())
    (tmp_path / "m" / "config.json").write_text(json.dumps({**config, "hidden_act": "gelu_new"}))
    (finding,) = triaged(out, MINILM, BLAND, f"hf:dtype=bfloat16,model={tmp_path}/m").result.findings
    assert (finding.verdict, causes_of(finding)) == ("defect", {"activation": "confirmed"})
    assert "This was measured in float32" in finding.summary


def test_another_checkpoint_names_its_tensors(out, models, tmp_path):
    import transformers

    model = models.embedder("bert")
    shutil.copytree(model, tmp_path / "m")
    other = transformers.AutoModel.from_pretrained(model)
    other.encoder.layer[1].output.dense.weight.data *= 1.05
    other.save_pretrained(tmp_path / "m")
    (finding,) = triaged(out, model, BLAND, f"hf:model={tmp_path}/m").result.findings
    assert causes_of(finding) == {"weights": "confirmed"}
    assert "1 tensor (encoder.layer.1.output.dense.weight)" in finding.causes[0].detail


def test_the_hugging_face_side_can_be_the_wrong_one(out, models):
    model = models.embedder("bert")
    with planted_server(model, {}) as (url, _):
        run = triaged(out, model, BLAND, f"openai:url={url},label=server", "hf:pooling=cls")
    assert by_subject(run.result.findings)["server"].verdict == "rounding"
    assert any("the Hugging Face side (transformers (pooling=cls)) does not" in note for note in run.result.notes)


def test_padding_shrinks_to_two_texts_and_grows_with_padding(out, models):
    model = models.embedder("bert")
    with planted_server(model, {"pool_pads": True}) as (url, _):
        (finding,) = triaged(out, model, SHORT, f"openai:url={url},dtype=float32").result.findings
        run, curves = swept(out, model, f"openai:url={url},dtype=float32", factors="padding,repetition")
        with planted_server(model, {}) as (fixed, _):
            assert script_fails(run.report) and not script_fails(run.report, f"{fixed}/v1")
    assert causes_of(finding) == {"padding": "confirmed"} and len(finding.metrics["smallest_batch"]) == 2
    assert curves == {"repetition": "bit-identical", "padding": "growing"}


@pytest.mark.parametrize(
    ("server", "reply"),
    [("llama.cpp", lambda ids: {"tokens": ids}), ("TEI", lambda ids: [[{"id": token} for token in ids]])],
)
def test_a_servers_token_ids_are_compared_and_the_advice_fits_it(out, models, server, reply):
    import planted

    model, fault = models.embedder("bert"), {"change_ids": lambda row: row[:-1], "pooling": "cls"}

    def answer(request):
        if "input" in request:
            return reply_of(planted.embed(model, request["input"], "float32", fault).tolist())
        return reply(planted.token_rows(model, [request["content"]], fault)[0])

    with scripted(answer) as (url, seen):
        (finding,) = triaged(out, model, BLAND, f"openai:url={url}/v1,dtype=float32").result.findings
    assert {request["path"] for request in seen} == {"/v1/embeddings", "/tokenize"}
    assert finding.metrics["texts_with_other_token_ids"] == finding.metrics["texts"]
    assert causes_of(finding) == {"special-tokens": "confirmed", "pooling": "confirmed"}
    remedies = " ".join(cause.remedy for cause in finding.causes)
    assert f"In {server}, set `--pooling`" in remedies and "vLLM" not in remedies


@pytest.mark.parametrize("cuts_on_request", [True, False])
def test_truncate_reaches_a_server_that_refuses_long_texts(out, models, cuts_on_request):
    import planted

    model = models.embedder("bert")
    tokenizer = planted.checkpoint(model)[1]

    def answer(request):
        limit = request.get("truncate_prompt_tokens") if cuts_on_request else None
        if not limit and max(map(len, tokenizer(request["input"])["input_ids"])) > 512:
            return 400, "too long", {}
        return reply_of(planted.embed(model, request["input"], "float32", {"max_length": limit or 512}).tolist())

    with scripted(answer) as (url, seen):
        texts = [*BLAND, " ".join(BUNDLED[:40])]
        run = parity(out, model, texts, f"openai:url={url},dtype=float32", truncate=True)
    assert run.result.findings[0].verdict == "rounding" and len(seen) == 2 - cuts_on_request


def test_an_unrepeatable_server_has_state(out, models):
    model, noise = models.embedder("bert"), np.random.default_rng(0)
    with planted_server(model, {"afterwards": lambda v: v + noise.normal(size=v.shape) * 0.02}) as (url, _):
        (finding,) = triaged(out, model, BLAND, f"openai:url={url},dtype=float32").result.findings
    assert causes_of(finding) == {"state": "confirmed"}


def test_with_no_engine_named_the_control_is_caught(out):
    run = NotebookRun("triage", out=out, model=MINILM, texts=BLAND)
    assert run.inputs.runs_control
    (control,) = experiments.triage_control(run.lab, 0).findings
    assert control.metrics["caught"] and control.subject.startswith("planted control")


def assert_follows_tokens_not_slot(run, curves):
    assert curves["tokens in front"] == "growing" and curves["slot"] in ("flat", "bit-identical"), curves
    assert any("Not by itself" in note for note in run.result.notes)
    figure = figures.batch_curves(run.measured)
    assert "grows with the number of tokens before it" in figure.get_label()
    (panel,) = (axes for axes in figure.axes if axes.get_xlabel().startswith("tokens before it"))
    errors = panel.lines[0].get_ydata()
    assert panel.get_title("left") == "growing" and errors[-1] > errors[0]


@pytest.mark.slow
def test_a_planted_running_sum_follows_tokens_in_front(out):
    with planted_server("intfloat/e5-small-v2", {"running_sum": (10**6, False)}, "bfloat16") as (url, _):
        engine = f"openai:url={url},dtype=bfloat16"
        assert_follows_tokens_not_slot(
            *swept(out, "intfloat/e5-small-v2", engine, factors="slot,tokens_in_front,batch_size")
        )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_live_running_sum(out, old_vllm, dtype):
    engine = f"vllm:dtype={dtype},python={old_vllm}"
    (finding,) = triaged(out, "intfloat/e5-small-v2", BUNDLED[:40], engine).result.findings
    assert causes_of(finding) == {"running-sum": "confirmed"}
    assert_follows_tokens_not_slot(
        *swept(out, "intfloat/e5-small-v2", engine, factors="slot,tokens_in_front,batch_size")
    )
