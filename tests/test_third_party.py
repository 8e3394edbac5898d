"""Triage of vectors that real third-party engines made. fixtures/third_party/README.md says how."""

import pytest
from support import MINILM, ROOT, causes_of, triaged

pytestmark = pytest.mark.engine
FOLDER = ROOT / "tests" / "fixtures" / "third_party"


@pytest.fixture
def finding(out):
    def of(name, dtype, model=MINILM):
        texts = FOLDER / ("ascii.jsonl" if name.startswith("llamacpp") else "mixed.jsonl")
        engine = {"kind": "file", "path": FOLDER / f"{name}.npy", "dtype": dtype}
        (found,) = triaged(out, model, str(texts), engine).result.findings
        said = " ".join([found.summary, *(f"{cause.detail} {cause.remedy}" for cause in found.causes)])
        assert "vLLM" not in said and "layer_trace" not in said and "er texts have larger errors" not in said
        return found

    return of


def test_llama_cpp_in_float16_shows_its_tanh_gelu_only_as_a_bias(finding):
    found = finding("llamacpp-f16", "float16")
    assert (found.verdict, causes_of(found)) == ("defect", {"activation": "confirmed"})
    assert "tanh GELU" in found.causes[0].detail and found.metrics["noise_ratio"] < 2


def test_llama_cpp_in_float32_differs_by_design_and_by_little(finding):
    found = finding("llamacpp-f32", "float32")
    assert (found.verdict, causes_of(found)) == ("defect", {"activation": "confirmed", "precision": "confirmed"})
    assert "That hardly matters for search: the lowest cosine is 0.999998" in found.summary


def test_ollamas_tokenizer_has_several_faults(finding):
    found = finding("ollama-15609", "float16")
    assert causes_of(found) == {"text-normalization": "confirmed"} and found.metrics["unexplained_rows"] == []
    assert all(part in found.causes[0].detail for part in ("keeps accents", "non-ASCII punctuation", "symbols"))
    assert found.summary.startswith("10 of 32 vectors differ from Hugging Face's, down to a cosine of 0.17")


@pytest.mark.parametrize(("dtype", "verdict"), [("float32", "defect"), ("int8", "inconclusive")])
@pytest.mark.slow
def test_onnx_runtimes_dynamic_int8(finding, dtype, verdict):
    found = finding("transformersjs-36", dtype)
    assert (found.verdict, causes_of(found)) == (verdict, {"quantization": "confirmed"})


@pytest.mark.slow
def test_fastembed_pools_normalizes_and_cuts_differently(finding):
    found = finding("fastembed-368", "float32", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2")
    assert causes_of(found) == dict.fromkeys(("pooling", "normalization", "truncation"), "confirmed")
    assert "Hugging Face truncates to 128" in next(c.detail for c in found.causes if c.id == "truncation")
