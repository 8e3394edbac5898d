import csv
import io
import json

import openpyxl
import pandas as pd
import pytest
from support import BUNDLED

from numdrift import InputError, read_texts
from numdrift.inputs.pairs import read_pairs

TEXTS = ["  Crème, brûlée; “chic” ", 'He said "no"', "two\nlines", "NA", "007", "=SUM(A1)"]


def delimited(rows, delimiter=",", ending="\n"):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator=ending).writerows(rows)
    return buffer.getvalue()


def written(tmp_path, name, content, encoding="utf-8"):
    (tmp_path / name).write_bytes(content.encode(encoding))
    return tmp_path / name


ROWS = [["id", "text"], *enumerate(TEXTS)]
FORMS = {
    "clean.csv": delimited(ROWS),
    "semicolons.csv": delimited(ROWS, ";"),
    "crlf.csv": delimited(ROWS, ending="\r\n"),
    "converted.csv": delimited(ROWS).replace("\n", "\r\n"),
    "hinted.csv": "sep=;\n" + delimited(ROWS, ";"),
    "titled.csv": "Texts\nExported on Monday,\n\n" + delimited([["ID", " TEXT "], *ROWS[1:3], [], ["", ""], *ROWS[3:]]),
    "one-column.csv": delimited([["Prompt"], *([text] for text in TEXTS)]),
    "one-column-semicolons.csv": delimited([["text"], *([text] for text in TEXTS)], ";"),
    "other-name.csv": delimited([["n", "review"], *ROWS[1:]]),
    "headerless.csv": delimited(ROWS[1:]),
    "spaced.csv": "id, text\n" + "".join(f'1, "{text.replace(chr(34), 2 * chr(34))}"\n' for text in TEXTS),
    "tabs.TSV": delimited(ROWS, "\t"),
    "list.json": json.dumps(TEXTS, ensure_ascii=False),
    "request.json": json.dumps({"model": "m", "input": TEXTS}),
    "wrapped.json": json.dumps({"data": [{"Text": text} for text in TEXTS]}, indent=2),
    **{
        f"{key}.jsonl": "\r\n\r\n".join(json.dumps({"id": "x", key: text}, ensure_ascii=False) for text in TEXTS)
        for key in ("text", "text_input", "prompt", "INPUT")
    },
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("name", FORMS)
def test_every_way_of_saving_gives_the_same_texts(tmp_path, name, encoding):
    assert read_texts(written(tmp_path, name, FORMS[name], encoding)) == TEXTS


def test_parquet_and_excel(tmp_path):
    pd.DataFrame({"id": range(len(TEXTS)), "Text": TEXTS}).to_parquet(tmp_path / "t.parquet")
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    sheet = workbook.create_sheet("data")
    for row in [["My texts"], [], *ROWS]:
        sheet.append(row)
    sheet.cell(sheet.max_row, 2).data_type = "s"
    workbook.save(tmp_path / "t.xlsx")
    assert read_texts(tmp_path / "t.parquet") == read_texts(tmp_path / "t.xlsx") == TEXTS


def test_plain_lines_keep_their_spaces_and_separators(tmp_path):
    path = written(tmp_path, "t.txt", " a, b \r\n\r\nc\u2028d\x0ce\r\ntext\r\n")
    assert read_texts(path) == [" a, b ", "c\u2028d\x0ce", "text"]


def test_a_carriage_return_inside_a_cell_is_kept(tmp_path):
    assert read_texts(written(tmp_path, "t.csv", 'text\n"a\r\nb"\n')) == ["a\r\nb"]


def test_an_ambiguous_column_lists_the_candidates_and_the_option(tmp_path):
    path = written(tmp_path, "t.csv", "title,body,stars\nA,B,1\nC,D,2\n")
    with pytest.raises(InputError, match=r"1 \(title\), 2 \(body\).*--column"):
        read_texts(path)
    assert read_texts(path, "Body") == read_texts(path, "2") == ["B", "D"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "id,text\n1,a, b\n", "line 2, has more cells"),
        ("t.csv", 'id,text\n1,"open\n2,b\n', "quote is unbalanced"),
        ("t.csv", "text,prompt\na,b\n", "several columns"),
        ("t.csv", "text\n", "no rows"),
        ("t.csv", "id,text\n1,a\nTotal,\n", "line 3, has no text"),
        ("t.csv", "id,text\n1,ab\0\n", "not a text file"),
        ("t.jsonl", '{"text": "a"}\n{}\n', "record 2, has no text"),
        ("t.txt", "\n\n", "no texts"),
        ("t.jsonl", '{"text": "a"}\n{"text": \n', "not valid JSON at line 3"),
        ("t.jsonl", '{"text": "a"}\n{"text": null}\n', "record 2, has no text"),
        ("t.jsonl", '{"text": "\\ud83d"}', "surrogate"),
        ("t.xlsx", "not a workbook", "not a whole .xlsx"),
        ("t.parquet", "not parquet", "not a whole Parquet"),
    ],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_texts(written(tmp_path, name, content))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"gone\.csv, does not exist"):
        read_texts(tmp_path / "gone.csv")


def test_damaged_utf8_is_not_passed_off_as_windows_text(tmp_path):
    (tmp_path / "t.txt").write_bytes("é à ü ñ\n".encode() + b"\xff")
    with pytest.raises(InputError, match="mixes encodings"):
        read_texts(tmp_path / "t.txt")


def test_the_bundled_texts_are_varied():
    assert len(BUNDLED) == 100 > len(set(BUNDLED))
    assert min(map(len, BUNDLED)) == 1 and sum(len(text) > 600 for text in BUNDLED) >= 3
    assert any(text != text.strip() for text in BUNDLED) and any(not text.isascii() for text in BUNDLED)


@pytest.mark.parametrize(
    "content",
    [
        'a,"b, c",1.5\nd,e,2\nf,g,0\n',
        "Pairs\n\nScore;Sentence1;Sentence2\n1,5;a;b, c\n2;d;e\n0;f;g\n",
        'id,left,right,similarity\n1,a,"b, c",1.5\n2,d,e,2\n3,f,g,0\n',
    ],
)
def test_pairs(tmp_path, content):
    pairs = read_pairs(written(tmp_path, "p.csv", content))
    assert (pairs.first, pairs.second, pairs.scores) == (["a", "d", "f"], ["b, c", "e", "g"], [1.5, 2, 0])


def test_a_pair_without_a_score_names_its_line(tmp_path):
    with pytest.raises(InputError, match="line 3"):
        read_pairs(written(tmp_path, "p.csv", "sentence1,sentence2,score\na,b,1\nc,d,high\n"))
