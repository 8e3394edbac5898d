"""What an engine is called: in findings, in prose, and in public."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numdrift import InputError
from numdrift.engines.kinds import declared, engine_named, with_advice
from numdrift.engines.spec import parse_spec, short_names, with_unique_subjects
from numdrift.records.results import Cause
from numdrift.records.sentences import say


def specs(*written):
    return [parse_spec(spec) for spec in written]


@pytest.mark.parametrize(
    ("typed", "public"),
    [
        ("vllm:dtype=torch.float16, max_num_seqs=1,env.VLLM_BATCH_INVARIANT=1", None),
        ("st:prompt=query:", None),
        ("openai:url=https://gpu7:8443/acme/v1?tenant=x", "openai:url=https://<host>:8443/…/v1"),
        ("vllm:env.MASTER_ADDR=gpu7,download_dir=acme", "vllm:env.MASTER_ADDR=<left out>,download_dir=<left out>"),
        ('vllm:hf_overrides={"a": "acme memos", "b": 1}', 'vllm:hf_overrides={"a": "<left out>", "b": 1}'),
        ("file:path=clients/acme/v.npy", "file:path=…/v.npy"),
        ("st:prompt=Acme / Initech memos:,dtype=fp32", "st:prompt=<left out>,dtype=fp32"),
    ],
)
def test_a_subject_is_the_spec_as_typed_with_its_private_parts_marked(typed, public):
    spec = parse_spec(typed)
    assert (spec.subject, spec.subject.public()) == (typed, public or typed)
    assert parse_spec(spec.written.public()).kind == spec.kind


@settings(derandomize=True, database=None, max_examples=50)
@given(st.text())
def test_a_prompt_is_shown_only_with_the_texts(tail):
    spec = parse_spec({"kind": "st", "prompt": "Initech" + tail}).changed(dtype="float32")
    assert spec.subject.public() == "st:prompt=<left out>,dtype=float32"
    assert spec.subject.public(also=["texts"]) == spec.subject


@pytest.mark.parametrize(
    "spec",
    [
        "openai:url=https://gpu7/v1,label=TEI on gpu7",
        {"kind": "file", "path": "v.npy", "label": "openai:url=https://gpu7/v1,prompt=gpu7 memos (2)"},
    ],
)
def test_a_label_gives_no_host_away(spec):
    spec = parse_spec(spec)
    assert "gpu7" in spec.subject
    assert "gpu7" not in spec.subject.public() + spec.written.public() + spec.name


def test_a_name_holds_only_what_tells_it_from_the_others():
    same = "enforce_eager=true,python=/opt/a/bin/python"
    engines = specs(f"vllm:dtype=bf16,{same}", f"vllm:dtype=fp32,max_num_seqs=1,{same}", "st:dtype=fp32")
    assert [spec.name for spec in engines] == ["vLLM", "vLLM", "sentence-transformers"]
    assert short_names(engines) == ["vLLM (bfloat16)", "vLLM (float32, max_num_seqs=1)", "sentence-transformers"]
    assert short_names(specs("hf:dtype=fp16", "hf:dtype=fp32"), ignoring=["dtype"]) == ["transformers"] * 2
    assert short_names(specs("vllm:version=0.8.5", "vllm", "hf:label=mine")) == ["vLLM 0.8.5", "vLLM", "mine"]
    assert engines[0].changed(dtype="float32").name == "vLLM (float32)"
    assert parse_spec("openai:url=http://gpu7/v1").capitalized_name == "The server"


def test_engines_that_differ_in_nothing_public_are_numbered():
    engines = with_unique_subjects(specs("hf", "hf", "openai:url=http://gpu7/v1", "openai:url=http://gpu8/v1"))
    assert [spec.subject for spec in engines[:2]] == ["hf", "hf (2)"]
    assert len({spec.name for spec in engines}) == 4 and not any("gpu" in spec.name for spec in engines)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("hf:bfloat16", "key=value, as in `hf:dtype=...`"),
        ("openai:http://me:hunter2@127.0.0.1", "key=value, as in `openai:url=...`"),
        ("hf,env.HF_TOKEN=hunter2", "A colon must follow `hf`"),
        ("http://me:hunter2@127.0.0.1:8000/v1", "`openai:url=http://127.0.0.1:8000/v1`"),
        ("vectors.npy", "`file:path=vectors.npy`"),
        ("array", "Unknown engine kind"),
    ],
)
def test_a_malformed_spec_is_refused_with_the_right_form(typed, message):
    with pytest.raises(InputError) as refusal:
        parse_spec(typed)
    assert message in str(refusal.value) and "hunter2" not in str(refusal.value)


def test_advice_leaves_out_what_the_user_has_already():
    def remedy(kind, **given):
        (cause,) = with_advice([Cause("state", "confirmed", say(""), say("Fix it."))], declared()[kind], given)
        return cause.remedy.public()

    assert remedy("vllm") == "Fix it. In vLLM, try `enable_prefix_caching=false` or `max_num_seqs=1`."
    assert remedy("vllm", max_num_seqs=1) == "Fix it. In vLLM, try `enable_prefix_caching=false`."
    assert remedy("vllm", max_num_seqs=1, enable_prefix_caching=False) == remedy("tei") == "Fix it."


def test_what_to_paste_keeps_its_folders_private():
    spec = parse_spec("vllm:max_num_seqs=1,download_dir=/srv/acme,env.VLLM_BATCH_INVARIANT=1")
    lines = engine_named("vllm").to_paste(spec, {"dtype": "float32", "enforce_eager": False}, "/srv/acme/model")
    flags = "--dtype float32 --max-num-seqs 1 --download-dir /srv/acme"
    assert lines["serving"] == f"VLLM_BATCH_INVARIANT=1 vllm serve /srv/acme/model {flags}"
    for line in lines.values():
        assert "acme" not in line.public() and "float32" in line.public() and "VLLM_BATCH_INVARIANT=1" in line.public()
