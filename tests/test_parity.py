import csv
import json
import shutil

import numpy as np
import pytest
from support import BUNDLED, FIXTURES, MINILM, SHORT, by_subject, parity

from numdrift import InputError, figures, load_capture, tables

pytestmark = pytest.mark.engine
DRAWINGS = (figures.cosine_by_position, figures.error_by_dtype, figures.agreement)


def comparisons(run):
    return [cost.comparison for cost in run.measured]


def verdicts(run):
    return [finding.verdict for finding in run.result.findings]


def test_the_default_engines_are_rounding_in_every_dtype(out):
    run = parity(out, MINILM, SHORT)
    assert verdicts(run) == ["rounding"] * 9, run.report
    assert [engine.capture.settings["dtype"] for engine in run.measured] == ["float32", "float16", "bfloat16"] * 3
    figure = figures.cosine_by_position(comparisons(run))
    assert [axes.get_title("left") for axes in figure.axes] == ["float32", "float16", "bfloat16"]
    assert np.array_equal(figure.axes[2].collections[0].get_offsets()[:, 1], run.measured[2].comparison.gaps)
    assert figure.get_label().startswith("All 9 engines match Hugging Face within rounding error")


def test_vllm_steps_ids_and_settings_are_the_real_ones(out):
    run = parity(out, MINILM, SHORT, "vllm:dtype=float32,max_num_seqs=5")
    capture, reference = run.measured[0].capture, run.lab.reference
    assert capture.step_starts() == [0, 5, 10]
    assert all(map(np.array_equal, capture.token_ids, reference.token_ids(SHORT)))
    assert capture.per_text("offset")[:5].tolist() == [0, *np.cumsum(reference.lengths(SHORT))[:4]]
    assert capture.settings.items() >= {"pooling": "mean", "max_length": 256, "max_num_seqs": 5}.items()


def test_many_texts_keep_their_rows_across_calls_of_vllm(models, out):
    texts = [f"{number} {SHORT[number % 12][:9]}" for number in range(1100)]
    run = parity(out, models.embedder("bert"), texts, "vllm:dtype=float32")
    capture = run.measured[0].capture
    assert verdicts(run) == ["rounding"] and 1024 in capture.step_starts()
    assert np.array_equal(capture.per_text("tokens"), run.lab.reference.lengths(texts))


@pytest.mark.slow
def test_vllm_runs_a_decoder_with_a_dense_module_and_a_prompt(models, out):
    model = models.embedder("llama", pooling="lasttoken", dense=24, default_prompt="query")
    assert verdicts(parity(out, model, SHORT, "vllm:dtype=float32", prompt_name="query")) == ["rounding"]
    # Left to itself vLLM ignores the default prompt, and that must show.
    assert verdicts(parity(out, model, SHORT, "vllm:dtype=float32")) == ["defect"]


def test_over_long_text_is_refused_or_cut(out):
    texts = ["short", "word " * 300]
    with pytest.raises(InputError, match=r"limit of 256 tokens \(rows, from 0: 1;.*truncate true"):
        parity(out, MINILM, texts, "vllm")
    run = parity(out, MINILM, texts, "vllm:dtype=float32", truncate=True)
    assert verdicts(run) == ["rounding"] and "truncates" in run.result.notes[0]


def test_failed_engines_lose_no_other_results(out):
    engines = ["vllm:max_num_seq=1", "hf:python=/nowhere/python", "hf:python=false", "file:path=gone.npy", "hf"]
    run = parity(out, MINILM, SHORT, *engines)
    assert verdicts(run) == ["not-run"] * 4 + ["rounding"]
    assert run.result.failed_engines == engines[:4]
    assert "Did you mean `max_num_seqs`" in run.result.findings[0].summary


@pytest.mark.slow
def test_an_architecture_that_vllm_lacks(out, models, tmp_path):
    import transformers

    shutil.copytree(models.bare("bert"), tmp_path / "m")
    config = transformers.MPNetConfig(hidden_size=64, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64)
    transformers.MPNetModel(config).save_pretrained(tmp_path / "m")
    run = parity(out, str(tmp_path / "m"), SHORT, "vllm", "st")
    assert verdicts(run) == ["not-run", "rounding"]
    assert "does not support the architecture MPNetModel" in run.result.findings[0].summary


def test_st_records_the_batches_it_sorted(out):
    capture = parity(out, MINILM, ["a", "b c d e", "a", "f g"], "st:batch_size=2").measured[0].capture
    assert capture.per_text("step").tolist() == [1, 0, 1, 0]
    assert capture.per_text("padding").tolist() == [0, 0, 0, 2]


def test_saved_vectors_healthy_and_faulty(out, tmp_path):
    healthy, half = (e.capture.vectors for e in parity(out, MINILM, SHORT, "hf", dtypes="float32,bfloat16").measured)
    saved = {"healthy": healthy, "half": half, "scaled": 3 * healthy, "narrow": healthy[:, :64]}
    saved |= {name: healthy.copy() for name in ("nan", "zero", "one-off")}
    saved["nan"][3], saved["zero"][4], saved["one-off"][5] = np.nan, 0, half[5]
    np.savez(tmp_path / "v.npz", **saved)
    (tmp_path / "v.json").write_text(json.dumps(healthy.astype(float).round(5).tolist()))
    engines = [f"file:path={tmp_path}/v.npz,key={name},label={name}" for name in saved]
    engines += [f"file:path={tmp_path}/v.npz,key=half,dtype=float32,label=misstated"]
    engines += [f"file:path={tmp_path}/v.json,dtype=float32,label=few $digits"]
    run = parity(out, MINILM, SHORT, *engines)
    findings = by_subject(run.result.findings)
    assert {name for name, f in findings.items() if f.verdict != "defect"} == {"healthy", "half", "few $digits"}
    assert findings["half"].metrics["floor_dtype"] == "bfloat16"
    assert findings["scaled"].metrics["min_cosine"] == pytest.approx(1)
    assert tables.worst_texts(comparisons(run), 2)["row"].tolist() == [3, 4]
    cosines, errors, agreement = (draw(comparisons(run)) for draw in DRAWINGS)
    legend = {text.get_text() for text in cosines.axes[-1].get_legend().get_texts()}
    assert {"NaN or zero vector", "right direction, wrong length", "few $digits"} <= legend
    assert cosines.axes[0].collections[0].get_offsets()[:, 1].tolist() == pytest.approx([3] * len(SHORT))
    assert sorted(text.get_text() for axes in errors.axes for text in axes.texts) == sorted(verdicts(run))
    assert "Cosines cannot show the wrong lengths in scaled" in agreement.get_label()
    for figure in (cosines, errors, agreement):  # a `$` in a label must not be read as mathematics
        assert run.report.show("figure", figure).png.startswith(b"\x89PNG")


def test_nothing_is_drawn_when_nothing_ran(out):
    run = parity(out, MINILM, SHORT, "hf:python=/nowhere")
    for draw in DRAWINGS:
        assert not draw(comparisons(run))
    assert tables.worst_texts(comparisons(run)).empty


def test_pairs_give_the_change_in_spearman(out, tmp_path):
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows(zip(SHORT, SHORT[1:], range(20)))
    healthy, wrong = parity(out, MINILM, SHORT, "hf", "hf:pooling=max", pairs=tmp_path / "pairs.csv").result.findings
    assert healthy.metrics["spearman_change"] == 0 != wrong.metrics["spearman_change"]
    assert "The Spearman score goes from" in wrong.summary


def assert_cosine_falls(run):
    table = tables.stacked(run.measured).query("step == 0")
    assert verdicts(run) == ["defect"]
    assert table["cosine"].head(5).median() > 0.999 and table["cosine"].tail(20).median() < 0.99


@pytest.mark.slow
def test_the_recorded_running_sum_is_a_defect(out):
    path = FIXTURES / "vllm-0.8.5-bfloat16.safetensors"
    assert_cosine_falls(parity(out, "intfloat/e5-small-v2", load_capture(path).texts, f"file:path={path}"))


def test_the_live_running_sum_is_a_defect(out, old_vllm):
    engine = f"vllm:dtype=bfloat16,python={old_vllm}"
    assert_cosine_falls(parity(out, "intfloat/e5-small-v2", BUNDLED, engine))
