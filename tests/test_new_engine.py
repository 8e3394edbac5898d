"""An engine is one file in engines/kinds/. tests/toy_kinds/toy.py is such a file, and nothing else knows of it."""

import runpy
from pathlib import Path

import pytest
from support import SHORT

from numdrift import InputError, Lab, Report
from numdrift.engines import kinds
from numdrift.engines.spec import parse_spec

pytestmark = pytest.mark.engine
TEXTS = SHORT[:12]


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    """As if the file lay in that folder."""
    monkeypatch.setattr(kinds, "__path__", [*kinds.__path__, str(Path(__file__).parent / "toy_kinds")])
    kinds.declared.cache_clear()
    yield
    kinds.declared.cache_clear()


def reported(folder, diagnosis):
    """The first defect as it is stored, the text of its script, and issue.md."""
    report = Report(folder)
    report.add(diagnosis)
    finding = next(finding for finding in report.result.findings if finding.verdict == "defect")
    script = finding.metrics.get("repro") and (folder / finding.metrics["repro"]).read_text()
    return finding, script, (folder / "issue.md").read_text()


def run(folder, script):
    (folder / "script.py").write_text(script)
    runpy.run_path(str(folder / "script.py"), run_name="__main__")


def confirmed(finding):
    return {cause.id: cause.remedy for cause in finding.causes if cause.evidence == "confirmed"}


def test_its_keys_are_checked():
    assert parse_spec("toy:scale=2,prefix=7").options == {"scale": 2, "prefix": "7"}
    with pytest.raises(InputError, match="`scale` of engine `toy` must be a positive factor"):
        parse_spec("toy:scale=-1")
    with pytest.raises(InputError, match="Did you mean `prefix`"):
        parse_spec("toy:prefx=a")
    with pytest.raises(InputError, match="Did you mean `toy`"):
        parse_spec("toi")


def test_embeddings(tmp_path, models):
    lab = Lab(models.embedder("bert"))
    assert lab.compare(lab.capture("toy", TEXTS)).verdict == "rounding"
    diagnosis = lab.diagnose(lab.compare(lab.capture("toy:prefix='query: '", TEXTS)))
    finding, script, issue = reported(tmp_path, diagnosis)
    assert finding.subject == "toy:prefix='query: '"
    assert confirmed(finding).keys() == {"prompt"}
    assert confirmed(finding)["prompt"].endswith("In Toy, leave `prefix` out.")
    assert "Toy 1.0" in issue and "toy(**tokenizer(" in issue and "NotImplementedError" not in issue
    with pytest.raises(AssertionError, match="has an error of"):
        run(tmp_path, script)
    run(tmp_path, script.replace("'query: '", "''"))


def test_logprobs(tmp_path, models):
    lab = Lab(models.generator())
    capture = lab.capture("toy:scale=1.25", TEXTS[:6], generation={"new_tokens": 4, "samples": 16})
    finding, script, issue = reported(tmp_path, lab.diagnose(lab.compare(capture)))
    assert finding.subject == "toy:scale=1.25 / logprobs"
    assert confirmed(finding).keys() == {"logit-scale"}
    assert confirmed(finding)["logit-scale"].endswith("In Toy, leave `scale` out.")
    assert "Toy 1.0" in issue and "toy(torch.tensor(" in issue
    with pytest.raises(AssertionError, match="the logprobs differ"):
        run(tmp_path, script)
    run(tmp_path, script.replace("* 1.25", "* 1"))


def test_without_a_part_in_the_scripts_it_gets_none(tmp_path, models, monkeypatch):
    monkeypatch.setattr(kinds.engine_named("toy"), "script", "")
    lab = Lab(models.embedder("bert"))
    _, script, issue = reported(tmp_path, lab.compare(lab.capture("toy:prefix='query: '", TEXTS)))
    assert script is None and "```python" not in issue
