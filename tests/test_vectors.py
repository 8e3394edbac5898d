import base64
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

from numdrift import InputError
from numdrift.engines.kinds.file import read_saved
from numdrift.engines.spec import parse_spec
from numdrift.inputs.vectors import read_vectors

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
        ("v.json", json.dumps({"embedding": {str(n): [n, 1] for n in range(12)}}, sort_keys=True), "sorted as words"),
        ("v.pt", "x", "Save them as .npy"),
        ("v.csv", "id,embedding\n1,[0.1 0.2 ... 0.9]\n", "line 2, a vector in it is cut short"),
        ("v.jsonl", json.dumps({"embedding": [1], "vector": [2]}), "several fields"),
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


def pgvector(row):
    return "[" + ",".join(map(repr, row)) + "]"


FRAME = pd.DataFrame({"id": [7, 8, 9], "text": list("abc"), "embedding": ROWS})
WIDE = pd.DataFrame(VECTORS.astype(float))
TEXT_FORMS = {
    "copy.csv": FRAME.assign(embedding=list(map(pgvector, ROWS))).to_csv(index=False),
    "copy.tsv": "".join(f"{n}\t{pgvector(row)}\n" for n, row in enumerate(ROWS)),
    "psql-unaligned.txt": "".join(f"{n}|{pgvector(row)}\n" for n, row in enumerate(ROWS)),
    "psql.txt": " embedding\n-----------\n" + "".join(f" {pgvector(row)}\n" for row in ROWS) + "(3 rows)\n",
    "titled.txt": "Vectors\n# of Monday\n\n" + "\n".join(map(pgvector, ROWS)),
    "lines.csv": "\n".join(map(pgvector, ROWS)),
    "arrays.txt": "\n".join(map(pgvector, ROWS)).replace("[", "{").replace("]", "}"),
    "strings.json": json.dumps(list(map(pgvector, ROWS))),
    "strings.jsonl": "\n".join(json.dumps({"id": 1, "embedding": pgvector(row)}) for row in ROWS),
    "lists.csv": FRAME.rename(columns={"embedding": "e5"}).to_csv(),
    "numpy.csv": FRAME.assign(embedding=list(VECTORS)).to_csv(),
    "wide.csv": WIDE.to_csv(),
    "series.json": FRAME["embedding"].to_json(),
    "labelled.json": FRAME.set_index("text").to_json(),
    **{f"{orient}.json": FRAME.to_json(orient=orient) for orient in ("columns", "index", "split", "records", "table")},
    **{f"wide-{orient}.json": WIDE.to_json(orient=orient) for orient in ("columns", "split", "records", "values")},
}


@pytest.mark.parametrize("name", TEXT_FORMS)
def test_what_pandas_and_postgresql_write(tmp_path, name):
    (tmp_path / name).write_text(TEXT_FORMS[name])
    vectors, stored_as = read_vectors(tmp_path / name)
    assert vectors == pytest.approx(VECTORS, abs=1e-7) and stored_as == "text"


@pytest.mark.parametrize(
    ("columns", "stored_as"),
    [
        ({"text": list("abc"), "ids": [[1, 2]] * 3, "e5": list(VECTORS)}, "float32"),
        ({"vector": pa.FixedSizeListArray.from_arrays(VECTORS.astype(np.float16).ravel(), 4)}, "float16"),
        ({"embedding": list(map(pgvector, ROWS))}, "text"),
        ({"id": [1, 2, 3], **{f"dim_{n}": VECTORS[:, n] for n in range(4)}}, "float32"),
    ],
)
def test_parquet(tmp_path, columns, stored_as):
    pq.write_table(pa.table(columns), tmp_path / "v.parquet")
    vectors, stored = read_vectors(tmp_path / "v.parquet")
    assert stored == stored_as
    assert np.array_equal(vectors, VECTORS.astype(np.float16) if stored_as == "float16" else VECTORS)


@pytest.mark.parametrize("name", ["v.jsonl", "v.json", "lists.json", "v.parquet", "v.csv", "v.npz"])
def test_a_key_names_the_field_or_is_refused(tmp_path, name):
    frame, path = pd.DataFrame({"embedding": ROWS, "new_emb": (2 * VECTORS).tolist()}), tmp_path / name
    save = {
        "v.jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        "v.json": lambda: frame.to_json(path),
        "lists.json": lambda: path.write_text(json.dumps(frame.to_dict("list"))),
        "v.parquet": lambda: frame.to_parquet(path),
        "v.csv": lambda: frame.to_csv(path, index=False),
        "v.npz": lambda: np.savez(path, **frame.to_dict("list")),
    }
    save[name]()
    assert read_vectors(path, "new_emb")[0] == pytest.approx(2 * VECTORS)
    with pytest.raises(InputError, match="no field `new_embed`; the fields are embedding, new_emb"):
        read_vectors(path, "new_embed")


def test_a_key_below_a_wrapper(tmp_path):
    (tmp_path / "v.json").write_text(json.dumps({"id": "x", "embeddings": {"int8": [[1]] * 3, "float": ROWS}}))
    assert np.array_equal(read_vectors(tmp_path / "v.json", "float")[0], VECTORS)


def test_a_key_for_a_file_without_fields(tmp_path):
    np.save(tmp_path / "v.npy", VECTORS)
    (tmp_path / "v.json").write_text(json.dumps(ROWS))
    for name in ("v.npy", "v.json"):
        with pytest.raises(InputError, match="Leave `key` out"):
            read_vectors(tmp_path / name, "new")
