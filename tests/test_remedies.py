import shlex

import pytest
from support import MINILM, SHORT, NotebookRun, by_subject

from numdrift import InputError, Lab, experiments
from numdrift.cli import main
from numdrift.engines import releases
from numdrift.engines.local import interpreter_of
from numdrift.engines.spec import parse_spec
from numdrift.experiments import switches
from numdrift.records.errors import EngineError


def remedies(out, engine, tolerance):
    """The steps of the notebook remedies."""
    run = NotebookRun("remedies", out=out, model=MINILM, texts=SHORT[:4], engines=engine)

    def timed(engine):
        return experiments.time_engine(run.lab, engine, run.inputs.texts, repeats=2, tolerance=tolerance)

    run.for_each_engine(timed)
    for variant in experiments.variants_of(run.measured, [], []):
        with run.report.trying(variant, optional=variant.is_optional):
            run.add(timed(variant))
    advice = experiments.advise(run.measured)
    run.report.add(*advice.timings)
    return advice, by_subject(run.result.findings)


@pytest.mark.engine
@pytest.mark.slow
def test_real_vllm_switches_are_read_back_and_the_tolerance_decides(out):
    advice, findings = remedies(out, "vllm:dtype=bfloat16", tolerance=1e-4)
    assert findings['vllm:dtype=bfloat16,hf_overrides={"head_dtype": "model"}'].metrics["read_back"] == {
        "head_dtype": "bfloat16"
    }
    assert findings["vllm:dtype=bfloat16,max_num_seqs=1"].metrics["read_back"] == {"max_num_seqs": 1}
    assert advice.best.spec.subject == "vllm:dtype=float32" and findings["st:dtype=float32"].verdict == "rounding"
    pasted = advice.best.finding.metrics
    assert shlex.split(pasted["serving"])[:3] == ["vllm", "serve", MINILM] and "--dtype float32" in pasted["serving"]
    assert "dtype='float32'" in pasted["offline"]
    assert 0 < findings["vllm:dtype=bfloat16"].metrics["share_in_model"] < 1
    assert sum(note.startswith(("How do I avoid", "Why is vLLM", "vLLM is not slower")) for note in advice.notes) == 2


@pytest.mark.engine
def test_a_switch_without_effect_is_not_a_result():
    timed = experiments.time_engine(Lab(MINILM), "hf:dtype=float32", SHORT[:4], repeats=2)
    with pytest.raises(EngineError, match="had no effect"):
        switches.read_back(timed.capture, {"dtype": "float16"})


@pytest.mark.parametrize(
    "spec", ["vllm:version=latest", "vllm:version=0.9", "vllm-kernel:version=../x", "vllm:version=0.9.1,python=p"]
)
def test_bad_versions(spec):
    with pytest.raises(InputError, match=r"version|release"):
        parse_spec(spec)


def test_releases_are_listed_reused_and_removed(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("NUMDRIFT_CACHE", str(tmp_path))
    folder = releases._folder("0.9.1")
    (folder / "bin").mkdir(parents=True)
    (folder / "bin" / "python").touch()
    assert not releases.is_built("0.9.1")  # as an interrupted build leaves it
    (folder / releases.READY).touch()
    assert releases.interpreter("0.9.1") == str(folder / "bin" / "python")
    assert main(["releases"]) == 0 and folder.name in capsys.readouterr().out
    assert [main(["releases", "remove", "0.9.1"]) for _ in range(2)] == [0, 2] and not folder.exists()


@pytest.mark.parametrize("spec", ["vllm", "vllm-kernel:version=0.20.1"])
def test_an_install_without_vllm_and_triton_uses_the_fetched_release(spec, monkeypatch, tmp_path):
    monkeypatch.setenv("NUMDRIFT_CACHE", str(tmp_path))
    python = releases._folder(releases.TESTED) / "bin" / "python"
    python.parent.mkdir(parents=True)
    python.touch(0o755)
    monkeypatch.delenv("NUMDRIFT_VLLM_PYTHON", raising=False)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.setattr(releases, "is_built", lambda version: version == releases.TESTED)
    assert interpreter_of(parse_spec(spec)) == str(python)


@pytest.mark.engine
def test_a_release_that_does_not_exist_leaves_nothing(capsys):
    assert main(["releases", "add", "0.0.99"]) == 2
    said = capsys.readouterr()
    assert (
        "about to download" in said.out and "Check the version" in said.err and not releases._folder("0.0.99").exists()
    )
