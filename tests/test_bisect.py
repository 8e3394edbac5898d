"""The searches run on described engines and releases here, and then on real ones."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SHORT, numdrift_run

import numdrift as nd
from numdrift import experiments, figures
from numdrift.batch.run import _plan
from numdrift.engines import releases
from numdrift.engines.kinds import engine_named
from numdrift.engines.spec import parse_spec
from numdrift.experiments.bisect.changes import differences, own_and_usual, with_changes
from numdrift.measure.subsets import smallest_subset
from numdrift.notebook.definitions import find_notebooks
from numdrift.protocol.capture import Capture
from numdrift.protocol.channel import Message
from numdrift.protocol.inputs import as_given
from numdrift.records.errors import EngineError
from numdrift.report.public import PublicView

VECTORS = np.random.default_rng(0).normal(size=(len(SHORT), 16)).astype(np.float32)
DEFAULTS = {"dtype": "float32", "device": "cuda", "enforce_eager": False, "compiled": True, "cuda_graphs": True}
DEFAULTS |= {"enable_prefix_caching": True, "enable_chunked_prefill": True, "async_scheduling": True}
DEFAULTS |= {"max_num_seqs": 256, "kv_cache_dtype": "auto", "tensor_parallel_size": 1, "pipeline_parallel_size": 1}
SIX = ["seed", "block_size", "swap_space", "max_logprobs", "max_model_len", "max_num_batched_tokens"]
VERSIONS = [f"0.{minor}.0" for minor in range(1, 44)]


@given(st.sets(st.integers(0, 19), min_size=1))
def test_the_smallest_subset_is_found(needed):
    assert smallest_subset(list(range(20)), lambda items: needed <= set(items)) == sorted(needed)
    assert needed <= set(smallest_subset(list(range(20)), lambda items: needed <= set(items), most_tests=3))


class DescribedVllm:
    """Stands in for a running vLLM, which is wrong where `is_wrong(its settings, the texts)` says so."""

    launch = "no process"

    def __init__(self, spec, is_wrong):
        self.settings = {**DEFAULTS, **spec.options, "async_scheduling": True}  # that switch has no effect
        self.is_wrong = is_wrong

    def embed(self, inputs, keep_caches=False):
        texts = as_given(inputs)
        vectors = VECTORS[[SHORT.index(text) for text in texts]]
        if self.is_wrong(self.settings, texts):
            vectors = 1.5 * vectors
        return Capture(vectors, settings=self.settings, inputs=inputs)

    def call(self, request, **_):
        """It tells nothing beyond its settings."""
        return Message({})


@pytest.fixture
def bisected(tmp_path, monkeypatch):
    lab, path = nd.Lab(tmp_path, reference=False), tmp_path / "good.npy"
    np.save(path, VECTORS)
    monkeypatch.setattr(releases, "published", lambda: VERSIONS)

    def run(is_wrong, engine="vllm", against=f"file:path={path},dtype=float32", **options):
        monkeypatch.setattr(engine_named("vllm"), "embedder", lambda _, spec: DescribedVllm(spec, is_wrong))
        return experiments.bisect_engine(lab, engine, SHORT, against, **options)

    return run


@pytest.mark.parametrize("harmful", SIX)
def test_one_of_six_arguments_in_at_most_eight_starts(bisected, harmful):
    found = bisected(lambda s, texts: harmful in s and SHORT[3] in texts, {"kind": "vllm", **dict.fromkeys(SIX, 8)})
    metrics = found.finding.metrics
    assert metrics["cured_by"] == [f"remove {harmful}"] and metrics["engine_starts"] <= 8
    assert not found.finding.causes and metrics["smallest_batch"] == [3] and harmful not in found.workaround["offline"]


def test_a_fault_that_needs_two_switches(bisected, tmp_path):
    either = bisected(lambda s, _: s["enable_prefix_caching"] or s["enable_chunked_prefill"])
    both_off = ["enable_chunked_prefill=false", "enable_prefix_caching=false"]
    assert either.finding.metrics["cured_by"] == both_off
    both = bisected(lambda s, _: s["enable_prefix_caching"] and s["enable_chunked_prefill"])
    assert [both.finding.metrics["cured_by"], *both.finding.metrics["also_cured_by"]] == [both_off[:1], both_off[1:]]
    report = nd.Report(tmp_path / "report")
    report.add(both)
    report.show("trials", figures.bisection([both, either]))
    issue = (report.out / "issue.md").read_text()
    assert "| `enable_chunked_prefill=false` | cured |" in issue and "Had no effect: `async_scheduling=false`" in issue
    assert "lead" in PublicView(report.result).result.findings[0].summary


def test_only_a_switch_that_took_effect_is_ruled_out(bisected):
    found = bisected(lambda *_: True)
    status = {change.argument: found.status(change) for change in found.changes}
    assert not found.cure and found.verdict == "defect"
    assert [status[name] for name in ("enable_prefix_caching", "async_scheduling")] == ["ruled out", "had no effect"]
    assert status["model_impl"] == "not read back"


def test_a_change_that_breaks_the_engine_hides_no_cure(bisected):
    def is_wrong(settings, _):
        if "max_model_len" not in settings:
            raise EngineError("it ran out of memory")
        return "seed" in settings

    found = bisected(is_wrong, "vllm:max_model_len=64,block_size=16,seed=1")
    assert found.finding.metrics["cured_by"] == ["remove seed"]


def test_only_the_differences_from_a_good_engine_are_tried(bisected):
    found = bisected(lambda s, _: s.get("block_size") != 32, "vllm:seed=1,swap_space=2", "vllm:seed=1,block_size=32")
    assert found.finding.metrics["changes"] == ["remove swap_space", "block_size=32"]
    assert found.finding.metrics["cured_by"] == ["block_size=32"]


def test_named_switches_are_tried_or_named(bisected):
    named, first = ["prefix_caching", "moe_backend"], []
    found = bisected(
        lambda s, _: s["enable_prefix_caching"],
        "vllm",
        "vllm:enable_prefix_caching=false,seed=1",
        switches=named,
        on_fault=first.append,
    )
    assert found.finding.metrics["changes"] == ["enable_prefix_caching=false"]
    assert "`moe_backend` was not tried" in found.finding.summary
    assert [(each.subject, each.verdict) for each in first] == [(found.finding.subject, "defect")]


@pytest.mark.parametrize(
    ("setting", "value", "cure"),
    [
        ("moe_backend", "auto", "triton"),
        ("linear_backend", "auto", "triton"),
        ("disable_custom_all_reduce", False, "true"),
    ],
)
def test_gpu_kernels_are_tried_where_the_engine_uses_them(bisected, monkeypatch, setting, value, cure):
    assert setting not in [change.argument for change in bisected(lambda *_: True).changes]
    monkeypatch.setitem(DEFAULTS, setting, value)
    assert bisected(lambda s, _: s[setting] == value).finding.metrics["cured_by"] == [f"{setting}={cure}"]


def test_a_generator_without_chunked_prefill_is_the_last_resort():
    _, usual, _ = own_and_usual(parse_spec("vllm"), DEFAULTS, [], generates=True)
    assert [change.label for change in usual if change.risk] == [usual[-1].label] == ["enable_chunked_prefill=false"]


@pytest.mark.parametrize("theirs", [None, "GOOD_KEY"])
def test_a_key_stays_with_its_server(theirs):
    bad = parse_spec("openai:url=http://127.0.0.1:1/v1,api_key_env=BAD_KEY")
    good = parse_spec("openai:url=http://127.0.0.1:2/v1" + (f",api_key_env={theirs}" if theirs else ""))
    assert with_changes(bad, differences(bad, good)).options == good.options


@pytest.mark.engine
@pytest.mark.parametrize(
    ("own", "cure"), [("", []), (",pooling=cls", ["remove pooling"]), (",max_length=7", ["remove max_length"])]
)
def test_a_wrong_other_side_is_never_the_cure(models, own, cure):
    lab, engine = nd.Lab(models.embedder("bert")), "hf:dtype=float32,batch_size=4"
    found = experiments.bisect_engine(
        lab, engine + own, SHORT, wrong := f"{engine},max_length=7,label=other", repeats=1
    )
    first, other = found.findings
    assert first.metrics["cured_by"] == cure and "max_length" not in found.workaround.get("spec", "")
    assert first.summary.startswith("The engine is correct") == (not own) and first.verdict == (
        "defect" if own else "rounding"
    )
    assert (other.subject, other.verdict, found.verdict) == (parse_spec(wrong).subject, "defect", "defect")


@pytest.mark.parametrize("seed", range(5))
def test_a_fault_that_comes_and_goes(bisected, seed):
    random = np.random.default_rng(seed)
    options = {"kind": "vllm", **dict.fromkeys(SIX, 8), "enable_prefix_caching": False}
    found = bisected(lambda s, _: "swap_space" in s and random.random() < 0.3, options)
    assert found.finding.metrics["cured_by"] == ["remove swap_space"]
    assert 0.1 < found.finding.metrics["failure_rate"] < 0.55 and "comes and goes" in found.finding.summary


def test_the_public_form_names_the_cure_and_no_private_value(bisected):
    found = bisected(lambda s, _: "seed" in s, "vllm:seed=1,download_dir=/srv/secret/models")
    shown = [found.finding.summary.public(), *(note.public() for note in found.notes)]
    assert "One change cures it, `remove seed`." in shown[0]
    assert "/srv/secret/models" in found.workaround["offline"] and "secret" not in " ".join(shown)


def test_an_engine_that_does_not_fail(bisected):
    found = bisected(lambda *_: False, repeats=2)
    assert (found.verdict, found.starts, found.cure) == ("identical", 1, []) and "nothing to" in found.finding.summary


@pytest.mark.parametrize("is_fix", [True, False])
@pytest.mark.parametrize("first", [1, 7, 42])
def test_the_boundary_in_at_most_eight_releases(bisected, first, is_fix):
    found = bisected(lambda s, _: (VERSIONS.index(s["version"]) < first) == is_fix, releases="0.1.0..0.43.0", repeats=1)
    assert found.finding.metrics["boundary"] == VERSIONS[first - 1 : first + 1] and len(found.trials) <= 8
    assert found.is_fix == is_fix and found.finding.summary.endswith("/v{}...v{}".format(*found.boundary))


def test_a_release_that_cannot_run_is_neither_good_nor_bad(bisected):
    def is_wrong(settings, _):
        if settings["version"] in ("0.1.0", "0.20.0", "0.21.0", "0.22.0"):
            raise EngineError("no wheel")
        return VERSIONS.index(settings["version"]) >= 20

    found = bisected(is_wrong, releases="0.1.0..0.43.0", repeats=1)
    assert found.boundary == ["0.19.0", "0.23.0"] and "also lie in 0.20.0, 0.21.0 and 0.22.0" in found.finding.summary
    assert figures.bisection([found]).get_label().endswith("starts between vLLM 0.19.0 and 0.23.0")


def test_an_interrupted_search_goes_on(bisected):
    asked = []

    def is_wrong(settings, _):
        if asked == [] or settings["version"] != asked[-1]:
            asked.append(settings["version"])
            if len(asked) == 5:
                raise KeyboardInterrupt
        return VERSIONS.index(settings["version"]) < 7

    with pytest.raises(KeyboardInterrupt):
        bisected(is_wrong, releases="0.1.0..0.43.0")
    found = bisected(is_wrong, releases="0.1.0..0.43.0")
    assert found.boundary == ["0.7.0", "0.8.0"] and found.resumed == asked[1:4] and not set(asked[1:4]) & set(asked[5:])
    assert not bisected(is_wrong, releases="0.1.0..0.43.0").resumed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"releases": "0.9.0..0.2.0"}, "reversed.*0.2.0..0.9.0"),
        ({"releases": "0.9.0"}, "Write a range"),
        ({"releases": "0.2.0..0.2.0"}, "twice"),
        ({"releases": "0.2.0..0.9.7"}, "no release 0.9.7"),
        ({"releases": "0.2.0..0.9.0", "engine": "hf"}, "those of vLLM"),
        ({"engine": "file:path=x.npy"}, "no switch"),
        ({"switches": ["prefix_cache"]}, "prefix_caching"),
        ({"switches": ["dtype"], "releases": "0.2.0..0.9.0"}, "two searches"),
        ({"expect": "same"}, "identical"),
    ],
)
def test_bad_requests(bisected, options, message):
    with pytest.raises(nd.InputError, match=message):
        bisected(lambda *_: True, **options)


@pytest.mark.parametrize(("value", "taker"), [("0.8.5,0.9.1", "remedies"), ("0.8.5..0.9.1", "bisect")])
def test_releases_go_to_the_notebook_that_they_fit(value, taker):
    plan = _plan(find_notebooks(["remedies", "bisect"]), {"releases": value})
    assert [notebook.name for notebook, values in plan.items() if values] == [taker]


@pytest.mark.engine
@pytest.mark.slow
def test_the_control_on_real_transformers(models):
    control = experiments.bisect_control(nd.Lab(models.embedder("bert")), SHORT)
    assert control.findings[0].metrics["cured_by"] == ["remove max_length", "remove normalize"]


@pytest.mark.engine
def test_six_arguments_of_real_vllm(models, tmp_path):
    engine = {"kind": "vllm", "dtype": "float32", "max_num_seqs": 8, "max_model_len": 256, "block_size": 32}
    engine |= {"hf_overrides": {"rms_norm_eps": 0.01}, "max_logprobs": 10}
    done = numdrift_run(
        "bisect", "--model", models.generator(), "-p", "engines", json.dumps([engine]), "--out", tmp_path
    )
    assert done.returncode == 0, done.stdout + done.stderr
    metrics = nd.load_result(tmp_path / "bisect.json").findings[0].metrics
    assert metrics["cured_by"] == ["remove hf_overrides.rms_norm_eps"] and metrics["engine_starts"] <= 8


@pytest.mark.engine
@pytest.mark.slow
def test_the_attention_backend_is_read_under_tensor_parallelism(models):
    engine = "vllm:dtype=float32,tensor_parallel_size=2,env.VLLM_CPU_OMP_THREADS_BIND=nobind"
    lab = nd.Lab(models.bare("bert"), reference=False)
    assert lab.capture(engine, SHORT[:2]).settings["attention_backend"]
