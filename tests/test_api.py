"""The Python API, as a script or a pytest suite uses it."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support import FIXTURES, MINILM, ROOT, SHORT, causes_of

import numdrift as nd
from numdrift import experiments, figures
from numdrift.batch.replay import replay_parameters
from numdrift.records.errors import EngineError

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def lab():
    return nd.Lab(MINILM)


@pytest.fixture(scope="module")
def encoder():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MINILM, device="cpu")


@pytest.fixture(scope="module")
def prefixed(encoder):
    return encoder.encode(SHORT, prompt="query: ")


def test_the_manuals_example_runs(tmp_path, monkeypatch, encoder, prefixed):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"text": SHORT}).to_csv("texts.csv", index=False)
    example = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)[0]
    names = {"vectors": prefixed, "my_encode": lambda texts: encoder.encode(texts).astype(np.float16)}
    exec(example, names)
    lab, comparison = names["lab"], names["comparison"]
    assert comparison.verdict == "rounding" and comparison.table["text"].tolist() == SHORT
    assert "vllm" in str(comparison.environment["versions"])
    assert lab.compare(names["a"], against=names["b"]).verdict == "defect"
    assert lab.compare(names["a"], against=names["c"]).verdict == "rounding"
    assert causes_of(names["diagnosis"].finding) == {"prompt": "confirmed"}
    assert [path.name for path in tmp_path.iterdir()] == ["texts.csv"]  # no report is written unasked


def test_a_failing_assertion_is_the_finding(lab, prefixed):
    comparison = lab.compare(lab.capture(prefixed, SHORT, dtype="float32", label="mine"))
    with pytest.raises(AssertionError, match=r"mine: defect\. 12 of 12 vectors differ from Hugging Face's"):
        nd.assert_rounding(comparison)
    with pytest.raises(AssertionError, match=r'Cause: prompt \(confirmed\).*"query: "'):
        nd.assert_rounding(lab.diagnose(comparison))
    with pytest.raises(AssertionError):
        nd.assert_rounding(replace(comparison.finding, verdict="inconclusive"))
    assert repr(comparison) == "<VectorComparison of mine: defect>"
    assert "**defect**" in comparison._repr_markdown_()


def test_a_function_is_probed_and_its_table_keeps_the_users_rows(models):
    from sentence_transformers import SentenceTransformer

    lab, encoder = nd.Lab(models.embedder("bert")), SentenceTransformer(models.embedder("bert"), device="cpu")

    def lower_limit(texts):
        encoder.max_seq_length = 128
        return encoder.encode(texts, convert_to_tensor=True)

    comparison = lab.compare(lab.capture(lower_limit, SHORT, dtype="float32"))
    diagnosis = lab.diagnose(comparison)
    assert (comparison.verdict, diagnosis.verdict) == ("rounding", "defect")  # only the long probe texts show it
    assert causes_of(diagnosis.finding) == {"truncation": "confirmed"}
    assert diagnosis.table["text"].tolist() == SHORT and diagnosis.finding.metrics["probe_texts"] > 0


def test_a_function_that_takes_only_its_own_texts_is_still_diagnosed(lab, prefixed):
    table = dict(zip(SHORT, prefixed))
    diagnosis = lab.diagnose(lab.compare(lab.capture(lambda texts: [table[t] for t in texts], SHORT, dtype="float32")))
    assert causes_of(diagnosis.finding) == {"prompt": "confirmed"} and "raised on other texts" in str(diagnosis)


def test_a_guess_is_tested_by_hand(lab, prefixed):
    capture = lab.capture(prefixed, SHORT, dtype="float32")
    guesses = [lab.replay(capture, prompt="query: "), lab.replay(capture, pooling="cls")]
    assert [lab.compare(capture, against=guess).verdict for guess in guesses] == ["rounding", "defect"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lab, v: lab.capture(v[:3], SHORT), r"shape \(3, 384\) for 12 texts"),
        (lambda lab, v: lab.capture(v, "texts.csv"), "use `numdrift.read_texts"),
        (lambda lab, v: lab.capture(v, [*SHORT[1:], None]), "Text 11 of `texts` is NoneType"),
        (lambda lab, v: lab.capture(v, SHORT, dtyp="float32"), "Did you mean `dtype`"),
        (lambda lab, v: lab.capture(None, SHORT), "An engine cannot be None"),
        (lambda lab, v: lab.capture("vlm", SHORT), "Did you mean `vllm`"),
        (lambda lab, v: lab.compare(v), "Make one with `lab.capture"),
        (lambda lab, v: lab.diagnose(lab.capture(v, SHORT)), "takes a comparison"),
        (lambda lab, v: lab.replay(lab.capture(v, SHORT), poling="cls"), "Did you mean `pooling`"),
        (lambda lab, v: lab.compare(lab.capture(v, SHORT), lab.capture(v[:2], SHORT[:2])), "different texts"),
        (lambda lab, v: lab.compare(nd.load_capture(FIXTURES / "vllm-0.8.5-bfloat16.safetensors")), "from intfloat"),
        (lambda lab, v: nd.assert_rounding(lab.capture(v, SHORT)), "takes a comparison"),
        (lambda lab, v: nd.Lab(MINILM, "logprobs"), "not a causal language model"),
    ],
)
def test_a_wrong_call_names_its_remedy(lab, prefixed, call, message):
    with pytest.raises(nd.InputError, match=message):
        call(lab, prefixed)


def test_a_defect_is_kept_if_the_reference_fails_on_its_script(lab, prefixed, tmp_path, monkeypatch):
    def fail(*_):
        raise nd.InputError("The reference was killed.")

    np.save(tmp_path / "v.npy", prefixed)
    report, engine = nd.Report(tmp_path), f"file:path={tmp_path / 'v.npy'},dtype=float32"
    comparison = lab.compare(lab.capture(engine, SHORT))
    monkeypatch.setattr("numdrift.report.repro._for_vectors", fail)
    with report.trying(engine):
        report.add(comparison)
    (finding,), (warning,) = report.result.findings, report.result.warnings
    assert finding.verdict == "defect" and "repro" not in finding.metrics and not report.result.failed_engines
    assert warning.startswith("No script could be written") and "was killed" in warning


def test_a_report_from_python_has_pages_and_can_be_analysed_again(lab, prefixed, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    report, diagnosis = nd.Report(tmp_path), lab.diagnose(lab.compare(lab.capture(prefixed, SHORT, dtype="float32")))
    for _ in range(2):  # as when a cell runs again
        report.add(diagnosis)
        report.show("causes", figures.hypotheses([diagnosis]))
        with report.trying("hf"):
            raise EngineError("it has no GPU")
    result = nd.load_result(tmp_path / "report.json")
    assert [finding.verdict for finding in result.findings] == ["defect", "not-run"] and len(result.figures) == 1
    assert (result.failed_engines, result.inputs.texts, result.inputs.model) == (["hf"], 12, MINILM)
    assert "1 defect found. 1 engine could not run." in (tmp_path / "index.html").read_text()
    assert "prompt" in (tmp_path / "issue.md").read_text() and (tmp_path / "index.yours.html").read_text() == "mine"
    assert list(replay_parameters(tmp_path, tmp_path / "again", [])) == ["triage"]
    with report.trying("hf"):
        pass
    assert (len(report.result.findings), report.result.failed_engines) == (1, [])


def test_wrong_lengths_are_drawn_as_such(lab, encoder):
    comparison = lab.compare(lab.capture(3 * encoder.encode(SHORT), SHORT, dtype="float32"))
    figure = figures.cosine_by_position([comparison])
    assert "3 times as long" in figure.get_label() and "only" not in figure.get_label()
    assert figure.axes[0].collections[0].get_offsets()[:, 1].tolist() == pytest.approx([3] * 12, rel=1e-5)
    assert "wrong lengths" in figures.agreement([comparison]).get_label()


def test_a_generators_logprobs_from_a_function(models):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(models.generator())
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.generator())

    def score(texts, temperature=1.0):
        for ids in (tokenizer(text, return_tensors="pt").input_ids for text in texts):
            with torch.no_grad():
                yield (model(ids).logits[0, :-1] / temperature).log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]

    lab = nd.Lab(models.generator())
    right, wrong = (lab.capture(list(score(SHORT[:4], value)), SHORT[:4], dtype="float32") for value in (1, 0.9))
    assert lab.output == "logprobs" and lab.compare(lab.capture(score, SHORT[:4])).table["text"].tolist() == SHORT[:4]
    assert [lab.compare(capture).verdict for capture in (right, wrong)] == ["rounding", "defect"]
    assert [lab.compare(right, against=capture).verdict for capture in (right, wrong)] == ["identical", "defect"]


def test_a_trace_opens_again_from_its_capture(models, tmp_path):
    lab, report = nd.Lab(models.embedder("bert")), nd.Report(tmp_path)
    trace = experiments.trace_layers(lab, "hf:dtype=float32,pooling=cls", SHORT[:4])
    report.add(trace)
    (path,) = (tmp_path / "captures").iterdir()
    again = experiments.trace_layers(lab, path)
    assert (again.finding.where, again.finding.metrics) == ("pooler", trace.finding.metrics)
    assert again.table.equals(trace.table) and "recorded" in again.finding.summary
    assert "pooler adds" in figures.along_depth([again]).get_label()
