"""A cause is one entry and one family, and then serves every kind of output. This file adds one."""

import generator_faults
import planted
import pytest
import score_faults
import tiny_checkpoints
import transformers
from support import SHORT
from tiny_models import GROUPED, SMOLLM

import numdrift as nd
from numdrift.causes import catalogue
from numdrift.method.case import Family
from numdrift.method.edits import edit
from numdrift.records.sentences import say
from numdrift.report.public import PublicView

pytestmark = pytest.mark.engine


def halved_first_mlp(screen):
    for module in screen.output.editable["modules"]:
        if module.endswith("layers.*.mlp"):
            yield edit("half-mlp", say("halves the output of its first MLP"), scaled=(module.replace("*", "0"), 0.5))


@pytest.fixture(autouse=True)
def with_the_cause(monkeypatch):
    entry = catalogue.Entry("a halved MLP", say("Give the first MLP its full weight."))
    monkeypatch.setitem(catalogue.CATALOGUE, "half-mlp", entry)
    catalogue.FAMILIES.append(Family(halved_first_mlp))
    yield
    catalogue.FAMILIES.pop()


def halved(name, tensor):
    """The fault is planted in the weights, so it shares no code with the replay."""
    return tensor / 2 if "layers.0.mlp.down_proj" in name else tensor


def tampered(model):
    model.load_state_dict({name: halved(name, tensor) for name, tensor in model.state_dict().items()})
    return model


def embeddings(models, folder):
    model = models.embedder("llama")
    return model, planted.embed(model, SHORT, "float32", {"change_weights": halved})


def scores(models, folder):
    model = score_faults.tiny_scorer(folder, "qwen3", SMOLLM, num_labels=3, **GROUPED)
    return model, score_faults.scores(model, SHORT, "float32", {"tamper": tampered})


def logprobs(models, folder):
    model = tiny_checkpoints.save("Llama", folder)[0]
    token_ids = transformers.AutoTokenizer.from_pretrained(model)(SHORT).input_ids
    return model, generator_faults.logprobs(tampered(generator_faults.load(model, "float32")), token_ids)


@pytest.mark.parametrize("faulty", [embeddings, scores, logprobs])
def test_the_cause_is_confirmed_and_shared(faulty, models, tmp_path):
    model, values = faulty(models, tmp_path / "model")
    lab, report = nd.Lab(model), nd.Report(tmp_path / "report")
    report.add(lab.diagnose(lab.compare(lab.capture(values, SHORT, dtype="float32"))))
    assert lab.output == faulty.__name__
    (cause,) = PublicView(report.result).result.findings[0].causes
    assert (cause.id, cause.evidence, cause.remedy) == ("half-mlp", "confirmed", "Give the first MLP its full weight.")
    assert " halves the output of its first MLP. With this change" in cause.detail
