"""How much memory does reading a file take? Linux only.

python benchmarks/reading.py [WORD ...]

A file's allowance is 5 times the unpacked size of the columns read, plus 100 bytes a row. Each file is read in a fresh
process, after a small one of its kind, so that imports do not count. Files past a limit are timed against reading one
just within it. Words pick the cases whose names hold them.
"""

from __future__ import annotations

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy
from tabulate import tabulate

from numdrift import InputError, read_texts
from numdrift.inputs.limits import MOST_TEXTS
from numdrift.inputs.pairs import read_pairs
from numdrift.inputs.vectors import read_vectors
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import as_inputs
from numdrift.records.captures import save_capture

TIMES_THE_SIZE, BYTES_A_ROW, WIDTH = 5, 100, 384
READERS: dict[str, Callable[[Path], Any]] = {"texts": read_texts, "pairs": read_pairs, "vectors": read_vectors}
RUSSIAN = "Сегодня хорошая погода, и мы идём гулять в парк, номер {}"
EMOJI = "One emoji makes Python keep four bytes for each letter of this text 🙂 {}"
Writer = Callable[[Path, int], int]  # writes so many rows, and returns the unpacked size of the columns read


def texts(pattern: str, save: Callable[[pd.DataFrame, Path], Any], with_vectors: bool = False) -> Writer:
    def write(path: Path, rows: int) -> int:
        frame = pd.DataFrame({"id": range(rows), "text": [pattern.format(row) for row in range(rows)]})
        save(frame.assign(embedding=list(matrix(rows))) if with_vectors else frame, path)
        return sum(len(text.encode()) for text in frame["text"])

    return write


def vectors(save: Callable[[np.ndarray, Path], Any], bytes_a_value: int = 0) -> Writer:
    def write(path: Path, rows: int) -> int:
        save(matrix(rows), path)
        return rows * WIDTH * bytes_a_value or path.stat().st_size

    return write


def matrix(rows: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(rows, WIDTH)).astype(np.float32)


def column(values: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame({"embedding": list(values)})


def pairs(path: Path, rows: int) -> int:
    path.write_text("sentence1,sentence2,score\n" + "".join(f"One {n},Other {n},{n % 5}\n" for n in range(rows)))
    return path.stat().st_size


def repeated(path: Path, rows: int) -> int:
    """One text of a megabyte, stored once."""
    array = pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), ["x" * 2**20])
    pq.write_table(pa.table({"text": array}), path, store_schema=False, dictionary_pagesize_limit=2**21)
    return rows * 2**20


def as_lines(frame: pd.DataFrame, path: Path) -> None:
    path.write_text("\n".join(frame["text"]), "utf-8")


def as_records(frame: pd.DataFrame, path: Path) -> None:
    frame.to_json(path, orient="records", lines=path.suffix == ".jsonl", force_ascii=False)


def as_capture(frame: pd.DataFrame, path: Path) -> None:
    save_capture(path, Capture(matrix(len(frame)), inputs=as_inputs(frame["text"])))


def as_reply(values: np.ndarray, path: Path) -> None:
    path.write_text(json.dumps({"data": [{"index": n, "embedding": v} for n, v in enumerate(values.tolist())]}))


def as_pgvector(values: np.ndarray, path: Path) -> None:
    pd.DataFrame({"embedding": ["[" + ",".join(map(str, row)) + "]" for row in values]}).to_csv(path)


TO_CSV, TO_PARQUET, TO_JSON = pd.DataFrame.to_csv, pd.DataFrame.to_parquet, pd.DataFrame.to_json
# Name, then the reader, the suffix, the rows and the writer.
WITHIN: dict[str, tuple[str, str, int, Writer]] = {
    "Russian lines": ("texts", ".txt", 400_000, texts(RUSSIAN, as_lines)),
    "lines with an emoji": ("texts", ".txt", 400_000, texts(EMOJI, as_lines)),
    "CSV of very short texts": ("texts", ".csv", MOST_TEXTS, texts("я{}", TO_CSV)),
    "JSON records": ("texts", ".json", 300_000, texts(RUSSIAN, as_records)),
    "JSON Lines beside vectors": ("texts", ".jsonl", 20_000, texts(RUSSIAN, as_records, with_vectors=True)),
    "pandas' JSON": ("texts", ".json", 300_000, texts(RUSSIAN, TO_JSON)),
    "Parquet": ("texts", ".parquet", 400_000, texts(RUSSIAN, TO_PARQUET)),
    "Parquet beside vectors": ("texts", ".parquet", 40_000, texts(RUSSIAN, TO_PARQUET, with_vectors=True)),
    "workbook": ("texts", ".xlsx", 50_000, texts(RUSSIAN, pd.DataFrame.to_excel)),
    "capture": ("texts", ".safetensors", 100_000, texts(RUSSIAN, as_capture)),
    "CSV of pairs": ("pairs", ".csv", 300_000, pairs),
    "half-precision .npy": ("vectors", ".npy", 40_000, vectors(lambda v, p: np.save(p, v.astype(np.float16)), 2)),
    ".npz of two arrays": ("vectors", ".npz", 40_000, vectors(lambda v, p: np.savez(p, vectors=v, other=v), 4)),
    "plain tensors": (
        "vectors",
        ".safetensors",
        40_000,
        vectors(lambda v, p: safetensors.numpy.save_file({"v": v}, p)),
    ),
    "Parquet of vectors": ("vectors", ".parquet", 40_000, vectors(lambda v, p: column(v).to_parquet(p), 4)),
    "OpenAI's reply": ("vectors", ".json", 5_000, vectors(as_reply)),
    "pandas' JSON, rounded": (
        "vectors",
        ".json",
        10_000,
        vectors(lambda v, p: column(v.astype(float).round(3)).to_json(p)),
    ),
    "pgvector's CSV": ("vectors", ".csv", 5_000, vectors(as_pgvector)),
}
# Name, then the suffix, rows within the limit, rows past it, and the writer.
PAST: dict[str, tuple[str, int, int, Writer]] = {
    "too many lines": (".txt", MOST_TEXTS, 2 * MOST_TEXTS, texts("a{}", as_lines)),
    "too many rows of CSV": (".csv", MOST_TEXTS, 2 * MOST_TEXTS, texts("a{}", TO_CSV)),
    "too many JSON Lines": (".jsonl", MOST_TEXTS, 2 * MOST_TEXTS, texts("a{}", as_records)),
    "too many JSON records": (".json", MOST_TEXTS, 2 * MOST_TEXTS, texts("a{}", as_records)),
    "Parquet that unpacks to 4 GB": (".parquet", 1000, 4096, repeated),
}


def _kilobytes(name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def read_here(reader: str, small: str, large: str) -> None:
    warnings.simplefilter("ignore")
    READERS[reader](Path(small))
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, start, refused = _kilobytes("VmRSS"), time.process_time(), True
    with contextlib.suppress(InputError):
        refused = not READERS[reader](Path(large))
    print(json.dumps([1024 * (_kilobytes("VmHWM") - before), time.process_time() - start, refused]))


def measured(reader: str, suffix: str, rows: int, write: Writer, is_past: bool = False) -> tuple[int, int, float]:
    """The unpacked size, the growth of peak memory in bytes, and processor seconds."""
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, f"small{suffix}"), Path(folder, f"large{suffix}")
        write(small, 10)
        size = write(large, rows)
        output = subprocess.check_output([sys.executable, __file__, "--here", reader, small, large])
    peak, seconds, refused = json.loads(output)
    if refused != is_past:
        raise RuntimeError(f"{rows:,} rows of {suffix} were {'refused' if refused else 'read'}")
    return size, peak, seconds


def main(words: list[str]) -> int:
    def is_picked(name: str) -> bool:
        return not words or any(word.lower() in name.lower() for word in words)

    within, past = [], []
    for name in filter(is_picked, WITHIN):
        reader, suffix, rows, write = WITHIN[name]
        size, peak, _ = measured(reader, suffix, rows, write)
        within.append(
            [name, reader, rows, size / 1e6, peak / size, peak / (TIMES_THE_SIZE * size + BYTES_A_ROW * rows)]
        )
    headers = ["File", "Read as", "Rows", "MB read", "Memory over size", "Share of the allowance"]
    print(tabulate(within, headers, "github", floatfmt=".2f", intfmt=","), end="\n\n")
    for name in filter(is_picked, PAST):
        suffix, few, many, write = PAST[name]
        _, memory, seconds = measured("texts", suffix, few, write)
        _, refusal_memory, refusal_seconds = measured("texts", suffix, many, write, is_past=True)
        past.append([name, refusal_seconds / seconds, refusal_memory / memory])
    print(tabulate(past, ["Refused", "Time over reading at the limit", "Memory likewise"], "github", floatfmt=".2f"))
    return int(any(row[-1] > 1 for row in within))


if __name__ == "__main__":
    sys.exit(read_here(*sys.argv[2:]) if sys.argv[1:2] == ["--here"] else main(sys.argv[1:]))
