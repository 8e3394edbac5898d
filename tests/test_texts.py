import csv
import io
import json
import re
import zipfile

import openpyxl
import pandas as pd
import pytest
from support import BUNDLED

from numdrift import InputError, read_texts
from numdrift.inputs.pairs import read_pairs
from numdrift.inputs.texts import read_with_origin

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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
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
        ("t.xlsx", "not a workbook", "damaged or not an .xlsx"),
        ("t.parquet", "not parquet", "damaged or not a Parquet"),
    ],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_texts(written(tmp_path, name, content))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"gone\.csv, does not exist"):
        read_texts(tmp_path / "gone.csv")


def test_damaged_utf8_is_never_read_silently(tmp_path):
    (tmp_path / "t.txt").write_bytes("é à ü ñ\n".encode() + b"\xff\n")
    with pytest.raises(InputError, match="line 2, is not utf-8"):
        read_texts(tmp_path / "t.txt")
    (tmp_path / "t.txt").write_bytes("é à ü ñ\n".encode() * 30_000 + b"\xff\n")
    with pytest.raises(InputError, match=r"line 30001.*mixes encodings"):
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


def test_the_written_forms_of_pandas(tmp_path):
    frame = pd.DataFrame({"id": range(len(TEXTS)), "text": TEXTS, "embedding": [[0.5, 1.5]] * len(TEXTS)})
    for orient in ("columns", "index", "records", "split", "table"):
        for table in (frame, frame.rename(columns={"text": "review"}), pd.DataFrame(TEXTS)):
            if orient != "index" or table.shape[1] > 1:
                table.to_json(tmp_path / "t.json", orient=orient)
                assert read_texts(tmp_path / "t.json") == TEXTS, orient
    frame["text"].to_json(tmp_path / "series.json")
    frame.astype({"text": "category"}).to_parquet(tmp_path / "t.parquet")
    frame.to_excel(tmp_path / "t.xlsx")
    assert read_texts(tmp_path / "series.json") == read_texts(tmp_path / "t.parquet") == TEXTS
    texts, origin = read_with_origin(tmp_path / "t.xlsx")
    assert texts == TEXTS and "start with `=`" in origin.notes[0]


def test_a_formula_gives_its_result_and_an_error_its_line(tmp_path):
    def with_result(kind, result):
        pd.DataFrame({"text": ["a", "=A2"]}).to_excel(tmp_path / "plain.xlsx", index=False, engine="openpyxl")
        with zipfile.ZipFile(tmp_path / "plain.xlsx") as old, zipfile.ZipFile(tmp_path / "t.xlsx", "w") as new:
            cell = f'<c r="A3" t="{kind}"><f>A2</f><v>{result}</v></c>'
            for name in old.namelist():
                new.writestr(name, re.sub(r'<c r="A3">.*?</c>', cell, old.read(name).decode()))
        return read_with_origin(tmp_path / "t.xlsx")[0]

    assert with_result("str", "a") == ["a", "a"]
    assert with_result("n", 0) == ["a", "=A2"]  # as XlsxWriter leaves it
    with pytest.raises(InputError, match="line 3, holds a formula that gives #NAME"):
        with_result("e", "#NAME?")


@pytest.mark.parametrize("top", ["id\ttext\n", "My texts\n\nid\ttext\n", ""])
@pytest.mark.parametrize(
    "texts",
    [
        ['"Hello', "between", 'world"', "last"],
        ['"', "between", '"'],
        ['"never closed', "b"],
        ['"Yes," he said', '"No"'],
        ['"Quoted"', 'a 5" nail'],
    ],
)
def test_unquoted_tsv_keeps_its_quotes(tmp_path, top, texts):
    content = top + "".join(f"{number}\t{text}\n" for number, text in enumerate(texts))
    assert read_with_origin(written(tmp_path, "t.tsv", content))[0] == texts


def test_quotes_that_may_belong_to_the_text_are_refused(tmp_path):
    with pytest.raises(InputError, match="line 3, has quotes around a whole cell"):
        read_texts(written(tmp_path, "t.tsv", 'id\ttext\n1\tHe said\n2\t"No way"\n'))
    assert read_texts(written(tmp_path, "t.tsv", '"id"\t"text"\n1\t"No way"\n')) == ["No way"]


def test_one_column_of_tsv(tmp_path):
    assert read_texts(written(tmp_path, "t.tsv", delimited([["text"], *zip(TEXTS)], "\t"))) == TEXTS
    assert read_texts(written(tmp_path, "t.tsv", 'text\n"Yes," he said\n"open\n')) == ['"Yes," he said', '"open']
    with pytest.raises(InputError, match="line 2, opens a quote"):
        read_texts(written(tmp_path, "t.tsv", 'text\n"Hello\nworld"\n'))


SENTENCES = {
    "cp1251": ["Сегодня хорошая погода, и мы идём гулять.", "Кошка спит на диване."],
    "gbk": ["今天天气很好，我们去公园散步。", "猫在沙发上睡觉。"],
    "euc-kr": ["오늘 날씨가 좋아서 산책을 갑니다.", "고양이가 소파에서 잡니다."],
    "shift_jis": ["今日は天気がいいので散歩に行きます。", "猫がソファで寝ています。"],
    "cp1252": ["Kündigung für Müller", "Die Größe der Straße ändert sich."],
}


def test_an_encoding_that_chardet_is_sure_of_is_read_and_named(tmp_path):
    texts = [
        "これは、きのうのよるにわたしがかいたものです。",
        "あしたもいいてんきになるといいですね。",
        "そのことについては、まだなにもきまっていません。",
        "このファイルをひらくことができませんでした。",
        *SENTENCES["shift_jis"],
    ]
    path = written(tmp_path, "t.txt", "\n".join(texts), "shift_jis")
    read, origin = read_with_origin(path)
    assert read == texts
    assert path.read_bytes().decode(origin.encoding) == path.read_bytes().decode("shift_jis")


ENGLISH = [text for text in BUNDLED if text.isascii() and text.isprintable()]


@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("cp1251", ENGLISH + SENTENCES["cp1251"]),  # chardet is confident of Windows-1252, and of MacRoman
        ("gbk", ENGLISH * 100 + SENTENCES["gbk"]),
        ("cp1252", ["A naïve café"]),
        ("iso8859-2", ["Dzień dobry, jak się dzisiaj masz?", "Świeże mleko i ciepłe bułki są na stole."]),
        ("cp1251", SENTENCES["cp1251"]),
        ("mac-cyrillic", SENTENCES["cp1251"]),  # much like Windows-1251, but for its capitals
        ("cp1252", SENTENCES["cp1252"]),
        ("euc-kr", SENTENCES["euc-kr"]),
        ("cp850", ["Die Größe der Straße"]),
    ],
)
def test_an_encoding_in_doubt_is_asked_for(tmp_path, encoding, texts):
    path = written(tmp_path, "t.csv", delimited([["id", "text"], *enumerate(texts)]), encoding)
    with pytest.raises(InputError, match="`--encoding "):
        read_texts(path)
    assert read_texts(path, encoding=encoding) == texts


def test_a_stated_encoding_is_used_as_it_is(tmp_path):
    path = written(tmp_path, "t.txt", "ok\nПривет\n", "cp866")
    texts, origin = read_with_origin(path, encoding="cp866")
    assert (texts, origin.encoding, origin.notes) == (["ok", "Привет"], "cp866", [])
    with pytest.raises(InputError, match=r"line 2, is not utf-8.*`encoding`"):
        read_texts(path, encoding="utf-8")
    with pytest.raises(InputError, match="`encoding` cannot be `hex`"):
        read_texts(path, encoding="hex")


@pytest.mark.parametrize("text", ["\x1b[31mred\x1b[0m", "%PDF-1.4 is a header", "~{<:Ky2;S{#,NpJ)l6HK!#~}", "+AGE-"])
def test_ascii_is_utf8_whatever_it_resembles(tmp_path, text):
    texts, origin = read_with_origin(written(tmp_path, "t.txt", text))
    assert (texts, origin.encoding) == ([text], "")


@pytest.mark.parametrize("cell", ["NaN", "Infinity", "true"])
def test_a_value_that_is_no_text_names_its_line(tmp_path, cell):
    with pytest.raises(InputError, match="line 3, record 2, has"):
        read_texts(written(tmp_path, "t.jsonl", f'{{"text": "a"}}\n\n{{"text": {cell}}}\n'))


def test_json_that_is_longer_than_the_buffer(tmp_path):
    texts = [f'é"{"x" * (n % 97)}' for n in range(9000)] + ["y" * 300_000]
    content = json.dumps({"sizes": [n / 7 for n in range(9001)], "text": texts}, indent=1)
    assert read_texts(written(tmp_path, "t.json", content)) == texts
    with pytest.raises(InputError, match=r"not valid JSON at line 18,?00\d, column 3"):
        read_texts(written(tmp_path, "t.json", content.replace('"yyy', "yyy")))


@pytest.mark.parametrize(
    "content",
    [
        ",sentence1,sentence2,sim\n0,a,b,1\n1,c,d,n/a\n2,e,f,3\n3,g,h,4\n",
        "pair,sentence1,sentence2,sim\n0,a,b,1\n1,c,d,n/a\n2,e,f,n/a\n3,g,h,n/a\n",
        "id,sentence1,sentence2,sim\n70,a,b,1\n12,c,d,NaN\n33,e,f,3\n",
        "0,a,b,1\n1,c,d,2\n2,e,f,?\n3,g,h,4\n",
        "a,b,1\nc,d,2\ne,f,\ng,h,4\n",
    ],
)
def test_a_bad_score_is_refused_and_no_other_column_stands_in(tmp_path, content):
    with pytest.raises(InputError, match="line 3, lacks"):
        read_pairs(written(tmp_path, "p.csv", content))


def test_row_numbers_are_no_scores(tmp_path):
    path = written(tmp_path, "p.csv", ",sentence1,sentence2,sim\n0,a,b,4\n1,c,d,1\n2,e,f,3\n")
    assert read_pairs(path).scores == [4, 1, 3]
    with pytest.raises(InputError, match="has 2 and 0"):
        read_pairs(written(tmp_path, "p.csv", ",sentence1,sentence2\n0,a,b\n1,c,d\n2,e,f\n"))


def test_a_first_pair_without_a_score_is_no_header(tmp_path):
    with pytest.raises(InputError, match="lack a numeric score"):
        read_pairs(written(tmp_path, "p.csv", "A man sits.,A dog runs.,high\nc,d,2\ne,f,3\ng,h,1\n"))


@pytest.mark.parametrize(
    ("top", "texts"), [("", ["It costs 1,000", "It was 2,500", "It is free"]), ("text\n", ["1,5 Liter", "2,5 Liter"])]
)
def test_a_comma_in_a_number_makes_no_column(tmp_path, top, texts):
    assert read_texts(written(tmp_path, "t.csv", top + "\n".join(texts))) == texts


def test_a_records_list_does_not_displace_its_string(tmp_path):
    with pytest.raises(InputError, match="several columns"):
        read_texts(written(tmp_path, "t.json", '{"review": "a", "tags": ["x", "y"]}'))


def test_only_a_usual_column_name_is_public(tmp_path):
    path = written(tmp_path, "t.jsonl", json.dumps({"text": "So it is.", "project_falcon": "Keep it quiet."}))
    usual, own = read_with_origin(path)[1], read_with_origin(path, "project_falcon")[1]
    assert (usual.column.public(), own.column, own.column.public()) == ("text", "project_falcon", "<left out>")
    assert "project_falcon" in usual.warnings[0]
    assert usual.warnings[0].public() == "The texts are judged without the words in column 2."
