import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numdrift import InputError
from numdrift.engines.spec import parse_spec
from numdrift.notebook.parameters import EmbeddingParameters


def test_values_are_typed_nested_and_may_hold_commas():
    spec = parse_spec(
        """vllm:dtype=bf16,max_num_seqs=1,enforce_eager=False,env.A=1,label="a, b",revision=0123,"""
        """hf_overrides={"x": [1, 2], "y": "}"},pooler_config.pooling_type=CLS,prompt=it's: """
    )
    assert spec.subject == "a, b"
    assert spec.options == {
        "dtype": "bfloat16",
        "max_num_seqs": 1,
        "enforce_eager": False,
        "env": {"A": "1"},
        "label": "a, b",
        "revision": "0123",
        "hf_overrides": {"x": [1, 2], "y": "}"},
        "pooler_config": {"pooling_type": "CLS"},
        "prompt": "it's: ",
    }


def test_a_dict_is_the_same_spec():
    assert parse_spec({"kind": "hf", "dtype": "float16", "env": {"A": 1}}) == parse_spec("hf:dtype=float16,env.A=1")


@settings(derandomize=True, database=None)
@given(st.text(min_size=1))
def test_a_subject_parses_back_to_its_spec(prompt):
    spec = parse_spec({"kind": "st", "prompt": prompt, "batch_size": 2})
    assert parse_spec(spec.subject).options == spec.options


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("vlm", "Did you mean `vllm`"),
        ("hf:batchsize=2", "Did you mean `batch_size`"),
        ("hf:dtype=float17", "Choose from"),
        ("hf:batch_size=0", "positive whole number"),
        ("hf:tolerance=loose", "positive relative error"),
        ("hf:batch_size=true", "positive whole number"),
        ("hf:pooling=first", "one of cls"),
        ("hf:tolerance=Infinity", "positive relative error"),
        ("hf:prompt=Hello, world", "Quote a value that holds a comma"),
        ("file:path=a,b.npy", "Quote a value that holds a comma"),
        ("hf:dtype", "Each setting in a spec is key=value"),
        ("vllm:0.9", "Each setting in a spec is key=value"),
        ("hf:bfloat16,env.HF_TOKEN=hunter2", "Each setting in a spec is key=value"),
        ("openai:http://me:hunter2@127.0.0.1", "Each setting in a spec is key=value"),
        ("http://127.0.0.1/v1?key=hunter2", "Unknown engine kind `http`"),
        ("hf:dtype=float16,dtype=float32", "set twice"),
        ("vllm:hf_overrides={", "closing }"),
        ("file", "needs `path`"),
        ("vllm:env.HF_TOKEN=hunter2", "Export it in your shell"),
    ],
)
def test_bad_specs(spec, message):
    with pytest.raises(InputError, match=message) as refusal:
        parse_spec(spec)
    assert "hunter2" not in str(refusal.value)


def test_what_papermill_passes_as_text_is_converted():
    parameters = EmbeddingParameters.checked(
        {"truncate": "false", "seed": "3", "engines": '["hf", "st"]', "dtypes": "fp16,bf16"}
    )
    assert (parameters.truncate, parameters.seed) == (False, 3)
    subjects = [spec.subject for spec in parameters.specs((), ())]
    assert subjects == ["hf:dtype=float16", "hf:dtype=bfloat16", "st:dtype=float16", "st:dtype=bfloat16"]


def test_named_engines_run_as_written_under_unique_subjects():
    specs = EmbeddingParameters.checked({"engines": ["hf", "hf"]}).specs(("vllm",), ("float32",))
    assert [(spec.subject, spec.options) for spec in specs] == [("hf", {}), ("hf (2)", {})]


def test_a_misspelt_injected_parameter_is_an_error():
    with pytest.raises(InputError, match=r"Unknown parameter `modle`\. Did you mean `model`"):
        EmbeddingParameters.from_notebook({"In": ['# Parameters\nmodle = "m"\n'], "modle": "m"})


def test_texts_may_be_a_list_written_as_a_string():
    assert EmbeddingParameters.checked({"texts": '["One, two.", "Three"]'}).read_texts() == ["One, two.", "Three"]


def test_the_origin_of_texts_needs_no_second_reading(tmp_path):
    (path := tmp_path / "t.csv").write_text("id,Text\n1,a\n2,b\n")
    parameters = EmbeddingParameters.checked({"texts": path})
    parameters.read_texts()
    path.unlink()
    plain = {"encoding": "", "notes": [], "warnings": []}
    assert parameters.texts_origin() == {"file": str(path), "column": "Text", "count": 2, **plain}
    assert EmbeddingParameters().texts_origin() == {"file": "", "column": "", "count": 100, **plain}
