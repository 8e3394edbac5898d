"""Users have copied the notebooks in fixtures/notebooks-a7aa8a9. Every later release must run them: never edit."""

import json

import pytest
from support import FIXTURES, SHORT, by_subject, causes_of, slow

from numdrift import load_result

FOLDER = FIXTURES.parent / "notebooks-a7aa8a9"
pytestmark = pytest.mark.engine


def run(name, out, **parameters):
    """In this process, which spares the start of a kernel and its workers."""
    (path,), names = FOLDER.glob(f"*{name}.ipynb"), {}
    for cell in json.loads(path.read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
        if "parameters" in cell["metadata"].get("tags", []):
            names |= {**parameters, "out": out}
    result = load_result(f"{out}/{name}.json")
    assert result.figures
    return result


@pytest.mark.parametrize(
    ("name", "parameters", "verdict"),
    [
        ("embedding_parity", {}, "defect"),
        ("triage", {}, "defect"),
        ("batch_effects", {"factors": "padding"}, None),
        ("layer_trace", {}, "defect"),
        ("gemm_kernels", {"most_rows": 8}, "defect"),
        ("remedies", {"switches": "max_num_seqs"}, "defect"),
    ],
)
def test_on_an_embedder(out, models, name, parameters, verdict):
    given = {"model": models.embedder("bert"), "texts": SHORT, "engines": ["hf:dtype=float32,pooling=cls"]}
    finding = run(name, out, **given, **parameters).findings[0]
    assert finding.verdict in ([verdict] if verdict else ["rounding", "identical"])
    assert name != "triage" or causes_of(finding) == {"pooling": "confirmed"}


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("sampler_paths", {"logits": "reported"}), ("logprob_parity", {"new_tokens": 2, "samples": 32})],
)
def test_on_a_generator(out, models, name, parameters):
    result = run(name, out, model=models.generator(), texts=SHORT[:2], engines=["hf:dtype=float32"], **parameters)
    assert {finding.verdict for finding in result.findings} in ({"rounding"}, {"identical"}, {"rounding", "identical"})


def test_on_a_server(out):
    from servers import reply_of, scripted

    with scripted(lambda request: reply_of([[1.0, 0.0]] * len(request["input"]))) as (url, _):
        result = run(
            "endpoint_profile", out, url=url, endpoint="embeddings", texts=SHORT, concurrency=[1], batch_sizes=[2]
        )
    assert [finding.verdict for finding in result.findings] == ["identical"]


@pytest.mark.parametrize(
    ("name", "subject", "cause"),
    [
        slow("running_sum", "vLLM 0.8.5 / cause", "running-sum"),
        ("strided_logits", "vLLM 0.20.1 / triton / kept sets", "layout"),
    ],
)
def test_the_cases(out, name, subject, cause):
    assert causes_of(by_subject(run(name, out).findings)[subject])[cause] == "confirmed"
