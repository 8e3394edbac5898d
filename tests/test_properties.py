"""Seeded property tests of the readers, the spec parser and the metrics. The exact filter's are in test_filters.py."""

import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FIXTURES

from numdrift import InputError, load_capture, load_result, read_texts
from numdrift.engines.spec import parse_spec
from numdrift.inputs.pairs import read_pairs
from numdrift.inputs.vectors import read_vectors
from numdrift.measure.errors import cosine_gap, relative_error
from numdrift.measure.floor import floor_by_length

pytestmark = pytest.mark.filterwarnings("ignore:.*(is a guess|header)")
seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff\x1a"), min_size=1)
TEXTS = st.lists(TEXT.filter(str.strip), min_size=1, max_size=5)
SEEDS = st.integers(0, 2**32 - 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@seeded
@given(TEXTS, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from([",", ";", "\t", "jsonl"]))
def test_any_texts_come_back_unchanged(folder, texts, encoding, form):
    content = io.StringIO()
    if form == "jsonl":
        content.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    else:
        csv.writer(content, delimiter=form, lineterminator="\n").writerows([("id", "text"), *enumerate(texts)])
    path = folder / ("t.jsonl" if form == "jsonl" else "t.csv")
    path.write_bytes(content.getvalue().encode(encoding))
    assert read_texts(path) == texts


@seeded
@given(
    st.binary(max_size=60) | st.text('[]{}",:;\n1a-.e', max_size=40).map(str.encode),
    st.sampled_from([".csv", ".json", ".jsonl", ".txt", ".xlsx", ".parquet", ".npy", ".npz", ".safetensors"]),
)
def test_any_bytes_are_read_or_refused_in_words(folder, content, suffix):
    (path := folder / f"f{suffix}").write_bytes(content)
    for read in (read_texts, read_pairs, lambda file: read_vectors(file, ""), load_capture, load_result):
        try:
            assert read(path)
        except InputError as error:
            assert path.name in str(error)


@seeded
@given(st.floats(0, 0.999))
def test_a_cut_capture_is_refused(folder, share):
    whole = (FIXTURES / "vllm-0.8.5-bfloat16.safetensors").read_bytes()
    (folder / "cut.safetensors").write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(InputError, match="not a whole"):
        load_capture(folder / "cut.safetensors")


@settings(seeded, max_examples=300)
@given(
    st.sampled_from(["vllm", "hf", "file", "openai", "function"]),
    st.lists(st.sampled_from([*"=,.[]{}'\": 1a\\", "dtype", "env", "url", "path", "version"])),
)
def test_any_spec_is_parsed_or_refused(kind, parts):
    try:
        spec = parse_spec(f"{kind}:{''.join(parts)}")
    except InputError:
        return
    assert parse_spec({"kind": kind, **spec.options}).options == spec.options


@seeded
@given(SEEDS, st.floats(1e-9, 0.5), st.floats(1e-6, 1e6))
def test_errors_ignore_scale_and_bound_the_cosine(seed, noise, scale):
    truth, direction = np.random.default_rng(seed).normal(size=(2, 4, 32))
    vectors = truth + noise * direction / np.linalg.norm(direction, axis=1, keepdims=True) * np.linalg.norm(
        truth, axis=1, keepdims=True
    )
    assert relative_error(scale * vectors, scale * truth) == pytest.approx(noise, rel=1e-5)
    assert cosine_gap(scale * vectors, truth) == pytest.approx(cosine_gap(vectors, truth), rel=1e-4)
    assert (cosine_gap(vectors, truth) <= noise**2).all()


@seeded
@given(SEEDS, st.integers(1, 60))
def test_a_floor_covers_its_own_text_whatever_the_order(seed, count):
    random = np.random.default_rng(seed)
    errors, lengths, order = random.uniform(1e-3, 1e-2, count), random.integers(1, 99, count), random.permutation(count)
    floor = floor_by_length(errors, lengths, "bfloat16")
    assert (errors <= floor).all() and floor.max() == errors.max()
    assert np.array_equal(floor[order], floor_by_length(errors[order], lengths[order], "bfloat16"))
