"""benchmarks/reading.py measures whole processes on large files. These hold Python's own share to the same bound."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from numdrift import InputError, read_texts
from numdrift.inputs import limits
from numdrift.inputs.source import Source
from numdrift.inputs.tables import read_table
from numdrift.inputs.vectors import read_vectors

TEXTS = [f"Сегодня хорошая погода, и мы идём гулять в парк. {row}" * 8 for row in range(1000)]
FRAME = pd.DataFrame({"text": TEXTS, "unread": "x" * 5000})
WRITERS = {
    "t.txt": lambda path: path.write_text("\n".join(TEXTS), "utf-8"),
    "t.csv": FRAME.to_csv,
    "t.json": FRAME.to_json,
    "t.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "t.parquet": FRAME.to_parquet,
}


@pytest.mark.parametrize("name", WRITERS)
def test_memory_follows_the_column_that_is_read(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert read_texts(tmp_path / name) == TEXTS
    tracemalloc.start()
    try:
        read_texts(tmp_path / name)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5 * len("".join(TEXTS).encode()) + 100 * len(TEXTS)


@pytest.mark.parametrize("name", [*WRITERS, "t.xlsx"])
def test_too_many_rows(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "MOST_TEXTS", 900)
    WRITERS.get(name, FRAME[["text"]].to_excel)(tmp_path / name)
    with pytest.raises(InputError, match="the limit is 900"):
        read_texts(tmp_path / name)


def test_a_repeated_value_in_parquet_counts_each_time(tmp_path):
    texts = pa.DictionaryArray.from_arrays(np.zeros(4096, np.int32), ["x" * 2**19])
    pq.write_table(pa.table({"text": texts}), tmp_path / "t.parquet", store_schema=False)
    assert (tmp_path / "t.parquet").stat().st_size < 100_000
    with pytest.raises(InputError, match="larger than 1 GB"):
        next(read_table(Source(tmp_path / "t.parquet"), [["text"]]).rows([0]))


MANY = [f"name {number} " * 20 for number in range(900)]


@pytest.mark.parametrize(
    ("name", "content", "read"),
    [
        ("t.csv", ",".join(MANY) + "\n" + ",".join(MANY[::-1]), read_texts),
        ("t.csv", "text\na\n", lambda path: read_texts(path, "c" * 10**5)),
        ("t.json", json.dumps(dict.fromkeys(MANY, "a")), read_texts),
        ("t.txt", "", lambda path: read_texts("p" * 10**5)),
        ("v.json", json.dumps(dict.fromkeys(MANY, "a")), read_vectors),
        ("v.json", json.dumps([[0.5] * width for width in range(1, 900)]), read_vectors),
        ("v.json", json.dumps([[0.5, "1.x" * 10**5]]), read_vectors),
        ("v.json", json.dumps({"custom_id": "a" * 10**5, "error": "e" * 10**5}), read_vectors),
    ],
    ids=range(8),
)
def test_messages_stay_short(tmp_path, name, content, read):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError) as refusal:
        read(tmp_path / name)
    assert len(str(refusal.value)) < 1200
