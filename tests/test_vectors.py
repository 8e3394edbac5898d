import base64
import json

import numpy as np
import pytest
import safetensors.numpy

from numdrift import InputError
from numdrift.engines.saved import read_saved
from numdrift.inputs.vectors import read_vectors
from numdrift.records.spec import parse_spec

VECTORS = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
ROWS = VECTORS.tolist()


def reply(rows, order):
    return {"object": "list", "data": [{"index": index, "embedding": rows[index]} for index in order]}


JSON_FORMS = {
    "list.json": json.dumps(ROWS),
    "ollama.json": json.dumps({"model": "m", "embeddings": ROWS}),
    "shuffled-reply.json": json.dumps(reply(ROWS, [2, 0, 1])),
    "base64.json": json.dumps(reply([base64.b64encode(row.tobytes()).decode() for row in VECTORS], [0, 1, 2])),
    "rows.jsonl": "\n".join(map(json.dumps, ROWS)),
    "records.jsonl": "\n".join(json.dumps({"text": "t", "Embedding": row}) for row in ROWS),
    "replies.jsonl": json.dumps(reply(ROWS[:2], [1, 0])) + "\n" + json.dumps(reply(ROWS[2:], [0])),
}


@pytest.mark.parametrize("name", JSON_FORMS)
def test_json_forms(tmp_path, name):
    (tmp_path / name).write_text(JSON_FORMS[name], encoding="utf-16")
    assert np.array_equal(read_vectors(tmp_path / name)[0], VECTORS)


def test_array_forms(tmp_path):
    np.save(tmp_path / "v.npy", VECTORS.astype(">f4"))
    np.savez(tmp_path / "v.npz", out=VECTORS, texts=np.array(["a", None, "c"], object))
    safetensors.numpy.save_file({"x": VECTORS, "ids": np.arange(3)}, tmp_path / "v.safetensors")
    for name in ("v.npy", "v.npz", "v.safetensors"):
        assert np.array_equal(read_vectors(tmp_path / name)[0], VECTORS)


def test_bfloat16_safetensors(tmp_path):
    header = json.dumps({"v": {"dtype": "BF16", "shape": [1, 2], "data_offsets": [0, 4]}}).encode()
    (tmp_path / "v.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"\x80\x3f\x00\xc0")
    vectors, stored_as = read_vectors(tmp_path / "v.safetensors")
    assert (vectors.tolist(), stored_as) == ([[1.0, -2.0]], "bfloat16")


def test_nulls_become_nan(tmp_path):
    (tmp_path / "v.json").write_text("[[1, null], null, [NaN, 2]]")
    assert np.isnan(read_vectors(tmp_path / "v.json")[0]).tolist() == [[False, True], [True, True], [True, False]]


def test_two_arrays_need_a_key(tmp_path):
    np.savez(tmp_path / "v.npz", hf=VECTORS, vllm=2 * VECTORS)
    with pytest.raises(InputError, match=r"hf, vllm.*key=NAME"):
        read_vectors(tmp_path / "v.npz")
    assert np.array_equal(read_vectors(tmp_path / "v.npz", "vllm")[0], 2 * VECTORS)


def test_pickles_are_never_loaded(tmp_path):
    np.save(tmp_path / "v.npy", np.array([{}], object))
    with pytest.raises(InputError, match="not a plain array"):
        read_vectors(tmp_path / "v.npy")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("v.json", "[[1, 2], [3]]", "differ in width"),
        ("v.json", json.dumps(reply(ROWS, [0, 0, 1])), "once each"),
        ("v.json", '{"data": []}', "no vectors"),
        ("v.json", '{"error": "overloaded"}', "found: error"),
        ("v.npy", "", "Cannot read vectors"),
        ("v.safetensors", "cut", "Cannot read vectors"),
        ("v.pt", "x", "Save them as .npy"),
    ],
)
def test_bad_files(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read_vectors(tmp_path / name)


def test_the_wrong_number_of_vectors(tmp_path):
    np.save(tmp_path / "v.npy", VECTORS)
    with pytest.raises(InputError, match="3 vectors for 2 texts"):
        read_saved(parse_spec({"kind": "file", "path": tmp_path / "v.npy"}), ["a", "b"])
