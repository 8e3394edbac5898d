import io
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from numdrift import InputError, read_texts
from numdrift.cli.piped import with_pipes_copied
from numdrift.engines.kinds.file import read_saved
from numdrift.notebook.parameters import EmbeddingParameters

TEXTS = ["Hello, world", "[1] Hi, there"]
FRAME = pd.DataFrame({"id": [1, 2], "review": TEXTS})


@pytest.fixture
def piped():
    ends = []

    def pipe(content):
        reading, writing = os.pipe()
        os.write(writing, content if isinstance(content, bytes) else content.encode())
        os.close(writing)
        ends.append(reading)
        return f"/dev/fd/{reading}"

    yield pipe
    for end in ends:
        os.close(end)


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(TEXTS),
        "\n".join(["text", *TEXTS]),
        "\n".join(f'"{text}"' for text in TEXTS),
        FRAME.to_csv(index=False),
        FRAME.to_csv(index=False, sep="\t", header=False),
        FRAME.to_json(orient="records", lines=True),
        FRAME.to_parquet(),
    ],
    ids=["lines", "one column", "strings", "csv", "tsv", "jsonl", "parquet"],
)
def test_a_pipes_format_comes_from_its_content(piped, content):
    assert read_texts(piped(content)) == TEXTS


@pytest.mark.parametrize(
    ("content", "message"), [("", "Nothing came through"), ('{"text": "a"}\n{"te', r"/dev/fd/\d+ .*not valid JSON")]
)
def test_a_command_that_failed(piped, content, message):
    with pytest.raises(InputError, match=message):
        read_texts(piped(content))


def test_a_run_gives_its_notebooks_copies(piped, tmp_path):
    np.save(array := io.BytesIO(), np.eye(2))
    engine = f"file:path={piped(array.getvalue())},dtype=float32"
    given = with_pipes_copied({"texts": piped(FRAME.to_csv()), "engines": ["hf", engine], "out": tmp_path})
    parameters = EmbeddingParameters.checked(given)
    assert Path(given["texts"]).is_relative_to(tmp_path)
    assert parameters.read_texts() == parameters.read_texts() == TEXTS
    spec = parameters.specs((), ())[1]
    assert spec.subject == engine and np.array_equal(read_saved(spec, TEXTS).vectors, np.eye(2))
