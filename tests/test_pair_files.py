"""Both sides of a pair are read or the file is refused, and so is what is no text."""

import bz2
import gzip
import json
import lzma
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from numdrift import InputError, read_texts
from numdrift.inputs.cells import holds_media
from numdrift.inputs.model import read_model
from numdrift.inputs.pairs import read_pairs
from numdrift.inputs.rollouts import RolloutFile
from numdrift.inputs.scores import read_scores
from numdrift.inputs.texts import as_texts, check_sides, read_queries, read_with_origin
from numdrift.inputs.vectors import read_vectors

QUERIES = ["why is it dark"] * 2 + ["boil an egg"] * 2
DOCUMENTS = ["The sun has set.", 'It\'s "night", [late].', "Six minutes.", "Back\\slash\nand café"]
PAIRS = list(zip(QUERIES, DOCUMENTS))
FRAME = pd.DataFrame(PAIRS, columns=["query", "document"])


def as_lines(tmp_path, records):
    (path := tmp_path / "t.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.mark.parametrize(
    "names",
    ["query text", "Question Passage", "query doc", "anchor positive", "text text_pair", "sentence1 sentence2"],
)
def test_usual_names_give_pairs(tmp_path, names):
    frame = FRAME.set_axis(names.split(), axis=1).assign(doc_id="d7")
    frame.iloc[:, ::-1].to_csv(tmp_path / "t.csv")
    assert read_texts(tmp_path / "t.csv") == read_texts(as_lines(tmp_path, frame.to_dict("records"))) == PAIRS
    assert as_texts(frame) == as_texts(PAIRS)


@pytest.mark.parametrize(
    "content",
    [
        PAIRS[:2],
        {"query": QUERIES[0], "texts": DOCUMENTS[:2]},
        {"model": "m", "text_1": QUERIES[0], "text_2": DOCUMENTS[:2]},
        {"query": {"text": QUERIES[0]}, "passages": [{"text": text} for text in DOCUMENTS[:2]]},
        [{"queries": QUERIES[:2], "documents": DOCUMENTS[:2]}],
    ],
)
def test_requests_give_pairs(tmp_path, content):
    (path := tmp_path / "t.json").write_text(json.dumps(content))
    assert read_texts(path) == PAIRS[:2]


def test_an_instruction_displaces_neither_a_pair_nor_is_it_dropped(tmp_path):
    with pytest.warns(UserWarning, match="without the words in column 3"):
        assert read_texts(as_lines(tmp_path, FRAME.assign(prompt="Find passages").to_dict("records"))) == PAIRS
    assert read_texts(as_lines(tmp_path, [{"question": "a", "answer": "b", "prompt": "Q: a"}])) == ["Q: a"]
    with pytest.raises(InputError, match=r"1 \(instruction\), 2 \(input\)"):
        read_texts(as_lines(tmp_path, [{"instruction": "Add them.", "input": ""}]))


@pytest.mark.parametrize(("read", "unread"), [("prompt", "system"), ("text", "content"), ("query", "remark")])
def test_a_column_of_prose_that_is_not_read_needs_attention(tmp_path, read, unread):
    path = as_lines(tmp_path, [{unread: "You are a pirate.", read: "Say hello.", "doc_id": "d7"}])
    texts, origin = read_with_origin(path)
    assert (texts, origin.warnings) == (
        ["Say hello."],
        [f"The texts are judged without the words in column 1 ({unread})."],
    )
    assert read_with_origin(path, read)[1].warnings == []


@pytest.mark.parametrize(
    "names", ["query positive negative", "query pos neg", "query doc1 doc2", "query hard_negatives"]
)
@pytest.mark.parametrize("cell", ["rain", ["It rains.", "It pours."]])
def test_queries_are_not_judged_without_their_documents(tmp_path, names, cell):
    path = as_lines(tmp_path, [dict.fromkeys(names.split(), cell) | {"query": "why"}])
    with pytest.raises(InputError, match=r"queries beside documents.*--column.*`query` and `document`"):
        read_texts(path)
    assert read_texts(path, "query") == read_queries(str(path)) == ["why"]


@pytest.mark.parametrize("names", ["query answer", "question text", "sentence1 sentence2", "text note"])
def test_a_search_takes_the_side_of_the_queries(tmp_path, names):
    frame = FRAME.set_axis(names.split(), axis=1)
    frame.iloc[:, ::-1].to_csv(tmp_path / "t.csv")
    for path in (tmp_path / "t.csv", as_lines(tmp_path, frame.to_dict("records"))):
        assert read_queries(str(path)) == QUERIES


@pytest.mark.parametrize("printed", [list, np.array, json.dumps])
def test_lists_of_documents_in_a_cell(tmp_path, printed):
    lists = [printed(DOCUMENTS[:2]), printed(DOCUMENTS[2:])]
    pd.DataFrame({"query": QUERIES[::2], "documents": lists}).to_csv(tmp_path / "t.csv")
    assert read_texts(tmp_path / "t.csv") == PAIRS


def test_chat_messages_are_read_from_a_cell_too(tmp_path):
    frame = pd.DataFrame({"prompt": [[{"role": "user", "content": "Hi"}]]})
    frame.to_csv(tmp_path / "t.csv")
    for path in (tmp_path / "t.csv", as_lines(tmp_path, frame.to_dict("records"))):
        assert read_texts(path) == [{"messages": [{"role": "user", "content": "Hi"}]}]


def test_a_merged_cell_stands_for_all_its_rows(tmp_path):
    FRAME.assign(n=[0, 1, 0, 1]).set_index(["query", "n"]).to_excel(tmp_path / "t.xlsx")
    assert read_texts(tmp_path / "t.xlsx") == PAIRS


@pytest.mark.parametrize(("row", "side"), [("Total,,3", "document"), (",,points", "query"), (",Rain.,1", "query")])
def test_a_row_without_a_side_is_no_pair(tmp_path, row, side):
    (path := tmp_path / "t.csv").write_text(f"query,document,score\nwhy,So.,3\n{row}\n")
    with pytest.raises(InputError, match=f"line 3, has no {side}"):
        read_texts(path)


def test_an_empty_column_of_documents_does_not_leave_the_queries(tmp_path):
    FRAME.assign(document=None).to_excel(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match="line 2, has no document"):
        read_texts(tmp_path / "t.xlsx")


def scorer(folder, labels=1, **fields):
    folder.mkdir()
    config = {"architectures": ["BertForSequenceClassification"], "model_type": "bert", "num_labels": labels}
    (folder / "config.json").write_text(json.dumps(config | fields))
    return read_model(str(folder))


def test_a_reranker_takes_only_pairs(tmp_path):
    declared = scorer(tmp_path / "a", sentence_transformers={"activation_fn": "torch.nn.Identity"})
    for model in (declared, scorer(tmp_path / "bge-reranker")):
        check_sides(model, as_texts(PAIRS))
        with pytest.raises(InputError, match=r"is a reranker.*`query` and `document`"):
            check_sides(model, as_texts(DOCUMENTS))
    with pytest.raises(InputError, match="only a reranker takes"):
        check_sides(replace(declared, recipe=replace(declared.recipe, output="embeddings")), as_texts(PAIRS))


@pytest.mark.filterwarnings("ignore:.*without the words in column 1")
def test_a_model_with_one_score_is_not_given_one_of_two_columns(tmp_path):
    model, classifier = scorer(tmp_path / "a"), scorer(tmp_path / "b", labels=3)
    path = as_lines(tmp_path, [{"frage": query, "text": text} for query, text in PAIRS])
    with pytest.raises(InputError, match=r"1 \(frage\).*`query` and `document`.*--column"):
        check_sides(model, as_texts(read_texts(path)))
    check_sides(model, as_texts(read_texts(path, "text")))
    check_sides(classifier, as_texts(read_texts(path)))
    check_sides(model, as_texts(read_texts(as_lines(tmp_path, [{"id": "a-1", "text": "So it is.", "label": "good"}]))))


@pytest.mark.parametrize(
    "beside",
    [
        {"image": "my cat.png"},
        {"image": "https://example.com/7"},
        {"audio": "UklGRiQA" * 10},
        {"pixel_values": "[[0.5, 0.25]]"},
        {"images": [{"bytes": None, "path": "1"}]},
        {"audio_path": "clips/1"},
        {"file": "https://example.com/a.JPG?size=2"},
        {"payload": "data:video/mp4;base64,AAAA"},
        {"extra": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]},
    ],
)
def test_media_beside_the_texts_is_refused_unless_the_column_is_chosen(tmp_path, beside):
    path = as_lines(tmp_path, [{"text": "a", **beside}, {"text": "b"}])
    with pytest.raises(InputError, match=r"images, sound or video in column 2.*--column"):
        read_texts(path)
    assert read_texts(path, "text") == ["a", "b"]
    with pytest.raises(InputError, match="image, sound or video"):
        as_texts([{"query": "a", "document": "b", **beside}])


def test_images_are_found_in_parquet_and_in_late_rows(tmp_path):
    pd.DataFrame({"text": ["a"], "blob": [b"\x89PNG\r\n"]}).to_parquet(tmp_path / "t.parquet")
    late = as_lines(tmp_path, [{"text": "a", "images": []}] * 300 + [{"text": "b", "images": ["x"]}])
    for path in (tmp_path / "t.parquet", late):
        with pytest.raises(InputError, match="holds images"):
            read_texts(path)


@pytest.mark.parametrize(
    "beside",
    [
        {"hate_speech": "yes/no"},
        {"part_of_speech": ["VERB", "ADV"]},
        {"has_image": "no"},
        {"length_mm": "3 mm"},
        {"meta": {"type": "image"}},
        {"images": [None]},
    ],
)
def test_a_name_alone_is_no_media(tmp_path, beside):
    assert read_texts(as_lines(tmp_path, [{"text": "run fast", **beside}])) == ["run fast"]


def test_speeches_are_texts(tmp_path):
    (path := tmp_path / "t.csv").write_text("id,speech\n1,Four score and seven\n2,[Applause] Thank you [laughs]\n")
    assert read_texts(path) == ["Four score and seven", "[Applause] Thank you [laughs]"]


@pytest.mark.parametrize("name", ["images", "pixel_values", "image_grid_thw", "multi_modal_inputs"])
def test_a_trainers_arrays_are_media_unless_they_are_empty(name):
    assert holds_media(name, [[1, 2, 2]]) and holds_media(name, {"features": [0.5]})
    assert not any(holds_media(name, empty) for empty in ([], [[]], {}, {"features": None}, None))


def test_what_only_speaks_of_images_is_read(tmp_path):
    record = {"text": "a.png", "image_id": "7a", "num_images": 0, "images": [], "video": None, "note": "see b.jpg"}
    assert read_with_origin(as_lines(tmp_path, [record]))[0] == ["a.png"]


@pytest.mark.parametrize(
    ("given", "message"),
    [({"id": "a"}, "its values"), ("q.txt", "read_texts"), (Path("q.txt"), "read_texts"), (7, "is int"), ([], "no")],
)
def test_what_is_no_list_of_texts_is_refused_by_its_name(given, message):
    with pytest.raises(InputError, match=f"`queries`.*{message}"):
        as_texts(given, "queries")


PACKERS = {
    "t.jsonl": ("gzip", gzip.compress),
    "t.jsonl.bz2": ("bzip2", bz2.compress),
    "t.json.xz": ("xz", lzma.compress),
    "t.arrow": ("Arrow", lambda _: b"ARROW1\0\0"),
    "t.json": (r"\.parquet file", lambda _: FRAME.to_parquet()),
}


@pytest.mark.parametrize("name", PACKERS)
@pytest.mark.parametrize(
    "read",
    [read_texts, read_pairs, read_vectors, lambda path: read_scores(path, "", ["score"], 1), RolloutFile],
    ids=["texts", "pairs", "vectors", "scores", "rollouts"],
)
def test_every_reader_names_what_a_packed_file_is(tmp_path, name, read):
    (path := tmp_path / name).write_bytes(PACKERS[name][1](b'{"text": "a"}\n'))
    if PACKERS[name][0] == "gzip" and read in (read_texts, read_pairs):  # these unpack it
        assert read_texts(path) == ["a"]
        return
    with pytest.raises(InputError, match=f"{name} is .*{PACKERS[name][0]}"):
        read(path)
