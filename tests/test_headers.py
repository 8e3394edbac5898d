import csv
import io

import openpyxl
import pytest

from numdrift import InputError, read_texts
from numdrift.inputs.texts import read_with_origin
from numdrift.notebook.parameters import EmbeddingParameters


@pytest.fixture(params=["csv", "xlsx"])
def saved(request, tmp_path):
    def save(content):
        path = tmp_path / f"t.{request.param}"
        if request.param == "csv":
            path.write_text(content)
            return path
        workbook = openpyxl.Workbook()
        for row in csv.reader(io.StringIO(content)):
            workbook.active.append([int(cell) if cell.isdecimal() else cell or None for cell in row])
        workbook.save(path)
        return path

    return save


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("id,type,content\n1,text,foo bar\n2,code,baz qux\n3,text,more here\n", ["foo bar", "baz qux", "more here"]),
        ("type,content\ntext,foo bar\ncode,baz qux\n", ["foo bar", "baz qux"]),
        ("id,type,content\nn/a,text,a\n2,code,b\n3,code,c\n", ["a", "b", "c"]),
        ("id,review\n1,Input\n2,Prompt\n", ["Input", "Prompt"]),
        ("id,review\n17,fine\n4,Text\n", ["fine", "Text"]),
        ("text\nDocument\ntext\nb\n", ["Document", "text", "b"]),
        (",text\na,Document\nb,c\n", ["Document", "c"]),
        ("Text\n\nid,review\n1,a\n2,b\n", ["a", "b"]),
        ("Texts\nid,text\n1,a\n2,b\n", ["a", "b"]),
        ("Exported by,Ann\n\nid,text\n1,a\n2,b\n", ["a", "b"]),
        ("id,text\n1,a\nid,text\n2,b\n", ["a", "b"]),
        ("1,Document\n2,b\n3,text\n", ["Document", "b", "text"]),
        ("question\nWhy so?\nprompt\n", ["Why so?", "prompt"]),
        ("text,0,1\na,0.5,0.25\nb,0.1,0.2\n", ["a", "b"]),
        ("Frage,Punkte\nWarum?,5\nWieso?,2\n", ["Warum?", "Wieso?"]),
        *(
            (f"{top}Good.\nBad.\n", ["Good.", "Bad."])
            for top in ("", "Review\n", "0\n", "user_text\n", "Document\n", "My export\n\ntext\n", "# Today\ntext\n")
        ),
        (",0\n0,Good.\n1,Bad.\n", ["Good.", "Bad."]),
        ("0,1\nGood.,5\nBad.,2\n", ["Good.", "Bad."]),
        ("Good.,\nBad.,1\nFine.,0\nOdd.,1\n", ["Good.", "Bad.", "Fine.", "Odd."]),
        ("Good.,n/a\nBad.,1\nFine.,0\n", ["Good.", "Bad.", "Fine."]),
        ("red shoes\ncheap flights\nrome\n", ["red shoes", "cheap flights", "rome"]),
    ],
)
def test_a_clear_table_needs_no_option(saved, content, texts):
    read, origin = read_with_origin(saved(content))
    assert (read, origin.notes) == (texts, [])


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("One two.\nThree four.\nDocument\nFive.\n", 3),
        ("One.\nTwo.\n\nDocument\nFive.\n", 4),
        ("Hello\ntext\nFive.\n", 2),
        ("iPhone\nSamsung Galaxy\nGoogle Pixel\n", 1),
        ("title\napple\nhouse\n", 1),
        ("Frage\nWarum ist das so?\nWer war es?\n", 1),
        ("Customer voice\nIt broke after a day.\nI like it a lot.\n", 1),
        ("It broke after a day.,low\nFine.,4\nGood.,5\n", 1),
    ],
)
def test_a_header_in_doubt_is_asked_for(saved, content, line):
    with pytest.raises(InputError, match=f"line {line} may be a header.*`--header none`"):
        read_texts(saved(content))
    rows = [row.split(",")[0] for row in content.splitlines()]
    assert read_texts(saved(content), "1", header="none") == list(filter(None, rows))
    assert read_texts(saved(content), "1", header=line) == rows[line:]


@pytest.mark.parametrize(
    "content", ["kind,words\ntext,foo bar\ncode,baz\n", "text,foo bar\ncode,baz\ntext,more\n", "1,text,a b\n2,code,c\n"]
)
def test_a_category_called_text_does_not_choose_the_column(saved, content):
    with pytest.raises(InputError, match=r"several columns|may be a header"):
        read_texts(saved(content))


def test_an_unusual_header_is_not_quoted_as_the_columns_name(saved):
    assert read_with_origin(saved("Initech,Q3\nGood.,5\nBad.,2\n"))[1].column == "1"
    assert read_with_origin(saved("question\nGood.\nBad.\n"))[1].column == "question"


@pytest.mark.parametrize(
    ("header", "texts"),
    [("none", ["question", "Frage", "Why?"]), (False, ["question", "Frage", "Why?"]), (2, ["Why?"])],
)
def test_the_parameter_overrules_the_guess(saved, header, texts):
    parameters = EmbeddingParameters.checked({"texts": saved("question\nFrage\nWhy?\n"), "header": header})
    assert (parameters.read_texts(), parameters.texts_origin()["notes"]) == (texts, [])


@pytest.mark.parametrize(("header", "message"), [(0, "counted from 1"), ("top", "cannot be `top`"), (9, "is empty")])
def test_a_bad_header_parameter(saved, header, message):
    with pytest.raises(InputError, match=message):
        read_texts(saved("text\na\n"), header=header)


def test_a_named_column_is_found_below_a_title(saved):
    assert read_texts(saved("My title\nFrage\nWarum?\n"), "frage") == ["Warum?"]
