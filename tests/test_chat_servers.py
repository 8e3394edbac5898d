"""Real servers on loopback, vLLM's and llama.cpp's, with tiny models that have SmolLM2's tokenizer."""

import contextlib
import json
import shutil
from pathlib import Path

import generator_faults
import llama_cpp
import pytest
import tokenizers
import torch
import transformers
from support import ROOT, SHORT, causes_of, failing, logprob_parity, script_fails, slow
from tiny_models import SMOLLM

import numdrift as nd
from numdrift.engines.local import served
from numdrift.engines.spec import parse_spec
from numdrift.report.issue import issue_text

pytestmark = pytest.mark.engine
CHATS = nd.read_texts(ROOT / "data" / "chats.jsonl")
FEW = {"new_tokens": 6, "samples": 96}
NEUTRAL = ("--top-k", "0", "--top-p", "1", "--min-p", "0")
TOOLS = "{% if tools %}Tools:\n{% for t in tools %}{{ t | tojson }}\n{% endfor %}<|im_end|>\n{% endif %}"
# By name: what is replaced in the template, by what, the smallest case's roles, and what the cause says
WRONG_TEMPLATES = {
    "bos": ("{% for message", "{{ bos_token }}{% for message", ["user"], 'adds "<|im_start|>"'),
    "colon": ("assistant\n", "assistant:", ["user"], 'writes ":" in place of "\\n"'),
    "history": (
        "+ '<|im_end|>'",
        "+ ('' if message['role'] == 'assistant' else '<|im_end|>')",
        ["user", "assistant", "user"],
        'leaves out "<|im_end|>" behind',
    ),
    "tools": ("{% endfor %}<|im_end|>", "{% endfor %}", ["user"], 'leaves out "<|im_end|>'),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """K-quants need a width of 256. Its template shows tools, which SmolLM2's leaves out."""
    folder, tokenizer = tmp_path_factory.mktemp("chat"), transformers.AutoTokenizer.from_pretrained(SMOLLM)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=2, initializer_range=0.08, tie_word_embeddings=True, **sizes
    )
    network = transformers.LlamaForCausalLM(config).half().float()
    network.model.norm.weight.data *= 2
    network.save_pretrained(folder)
    tokenizer.chat_template = TOOLS + tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def f16(model, tmp_path_factory):
    return llama_cpp.converted(model, tmp_path_factory.mktemp("gguf") / "f16.gguf")


def compared(model, engine, **options):
    lab = nd.Lab(model, **options)
    return lab.diagnose(lab.compare(lab.capture(engine, CHATS, generation=FEW)))


@contextlib.contextmanager
def vllm_server(model, logs, **options):
    with served(parse_spec({"kind": "vllm", "dtype": "float32", **options}), nd.Lab(model).model, logs) as server:
        yield f"openai:url={server['url']}"


def with_template(model, folder, name):
    old, new, *_ = WRONG_TEMPLATES[name]
    own = Path(model, "chat_template.jinja").read_text()
    assert old in own
    (folder / "wrong.jinja").write_text(own.replace(old, new))
    return str(folder / "wrong.jinja")


def assert_names_the_template(finding, name):
    *_, roles, words = WRONG_TEMPLATES[name]
    smallest = json.loads(finding.metrics["smallest_prompt"])
    assert causes_of(finding) == {"chat-template": "confirmed"} and words in finding.causes[0].detail
    assert [turn["role"] for turn in smallest["messages"]] == roles and ("tools" in smallest) == (name == "tools")
    assert any(line.startswith("-") for line in finding.metrics["diff"])
    affected = {"history": " with a history", "tools": " with tools"}.get(name, "")
    assert f"Every conversation{affected} is affected" in finding.summary


# vLLM


def test_stock_vllm_passes_and_says_what_was_covered(model):
    comparison = compared(model, "vllm:dtype=float32")
    nd.assert_rounding(comparison)
    assert {"tools", "a history", "a continued last message"} <= set(comparison.answer("token ids").metrics["covered"])
    assert comparison.answer("end of text").verdict == "identical"
    assert all(comparison.answer("state").metrics["exercised"][name] for name in ("partly cached", "beside", "aborted"))


@pytest.mark.parametrize("name", ["history", slow("bos"), slow("colon"), slow("tools")])
def test_a_wrong_template_in_vllms_server(model, tmp_path, name):
    with vllm_server(model, tmp_path, chat_template=with_template(model, tmp_path, name)) as engine:
        run = logprob_parity(str(tmp_path / "out"), model, engine, texts=CHATS, **FEW)
        assert script_fails(run.report)
    assert list(failing(run.measured[0])) == ["token ids"]
    assert_names_the_template(run.measured[0].finding, name)
    issue = issue_text([run.result], [])
    assert issue.startswith("# vLLM 0.") and "because of another chat template" in issue.partition("\n")[0]
    assert "\n- " in issue and "/tokenize" in issue and "bicycle" not in issue


@pytest.mark.slow
def test_vllm_with_ngram_drafts():
    """A random model would never write what is drafted."""
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
    comparison = compared(SMOLLM, {"kind": "vllm", "dtype": "float32", "speculative_config": drafts})
    state = comparison.answer("state")
    assert comparison.answer("logprobs").verdict == "rounding" and "conditions" not in state.metrics
    assert state.metrics["exercised"]["drafted"]
    if comparison.settings["device"] == "cpu":  # see upstream/README.md
        assert state.verdict == "defect" and "sampled tokens are off" in state.summary


# llama.cpp


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_K_M"])
def test_stock_llama_cpp_passes_but_for_its_own_defaults(model, f16, kind):
    file = llama_cpp.quantized(f16, kind)
    with llama_cpp.serving(file) as engine:
        comparison = compared(model, engine, gguf=file)
    assert failing(comparison) == {"unstated settings": {"defaults": "confirmed"}}
    logprobs = comparison.answer("logprobs")
    assert logprobs.metrics["quantization_cost"] > (comparison.mean_error if kind == "Q4_K_M" else -1)


@pytest.mark.slow
@pytest.mark.parametrize("name", WRONG_TEMPLATES)
def test_a_wrong_template_in_llama_cpp(model, f16, tmp_path, name):
    with llama_cpp.serving(f16, *NEUTRAL, "--chat-template-file", with_template(model, tmp_path, name)) as engine:
        run = logprob_parity(str(tmp_path / "out"), model, engine, texts=CHATS, **FEW)
        assert script_fails(run.report)
    assert list(failing(run.measured[0])) == ["token ids"]
    assert_names_the_template(run.measured[0].finding, name)
    with llama_cpp.serving(f16) as engine:
        assert not script_fails(run.report, engine.partition("url=")[2])


@pytest.mark.slow
def test_another_pre_tokenizer_is_told_from_the_template(model, f16):
    with llama_cpp.serving(f16, *NEUTRAL, "--override-kv", "tokenizer.ggml.pre=str:default") as engine:
        comparison = compared(model, engine)
    assert failing(comparison) == {"token ids": {"text-normalization": "confirmed"}}
    assert "no template is at fault" in comparison.finding.causes[0].detail and comparison.finding.metrics["diff"]


@pytest.mark.slow
def test_a_damaged_tensor_is_blamed_on_the_file_that_has_it(model, f16, tmp_path):
    whole = llama_cpp.quantized(f16, "Q4_K_M")
    file = llama_cpp.damaged(whole, tmp_path / "damaged.gguf", "blk.1.ffn_down.weight")
    with llama_cpp.serving(file, *NEUTRAL) as engine:
        comparison = compared(model, engine, gguf=file)
    assert failing(comparison) == {"GGUF file": {"weights": "confirmed"}}
    assert comparison.finding.metrics["differing_weights"] == ["blk.1.ffn_down.weight"]


@pytest.mark.slow
def test_another_file_than_the_servers_is_no_defect_of_the_server(model, f16):
    with llama_cpp.serving(llama_cpp.quantized(f16, "Q4_K_M")) as engine:
        (finding,) = compared(model, engine, gguf=llama_cpp.quantized(f16, "Q8_0")).findings
    assert finding.is_unjudged and finding.summary.startswith("The server has another file")


@pytest.mark.slow
def test_a_quantized_server_with_another_rotary_base_is_a_defect(model, f16, tmp_path):
    file = llama_cpp.quantized(f16, "Q4_K_M")
    with llama_cpp.serving(file, *NEUTRAL, "--rope-freq-base", "1000000") as engine:
        run = logprob_parity(str(tmp_path), model, engine, texts=CHATS, gguf=file, **FEW)
        assert script_fails(run.report)
    assert failing(run.measured[0])["logprobs"] == {"config": "confirmed"}
    with llama_cpp.serving(file) as engine:
        assert not script_fails(run.report, engine.partition("url=")[2])


@pytest.mark.slow
def test_an_end_token_that_the_server_does_not_know(model, f16, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    with llama_cpp.serving(f16, *NEUTRAL) as engine:
        run = logprob_parity(str(tmp_path / "out"), str(folder), engine, texts=CHATS, **FEW)
        assert script_fails(run.report)
    assert failing(run.measured[0]) == {"end of text": {"special-tokens": "confirmed"}}
    assert run.measured[0].finding.metrics["end_ids"] == [7]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K_M", "Q4_0", "Q4_1", "Q5_K_M", "Q6_K", "IQ4_XS", "IQ3_S", "BF16"])
def test_every_type_of_a_healthy_file_is_within_its_floor(model, f16, kind):
    errors = nd.Lab(model, gguf=llama_cpp.quantized(f16, kind)).reference.cached("gguf_errors").body["tensors"]
    assert max(tensor["ratio"] for tensor in errors) < 2.5


@pytest.mark.slow
def test_llama_cpps_stand_ins_for_drafted_logprobs_are_no_defect(model, f16):
    with llama_cpp.serving(f16, *NEUTRAL, "-md", f16, "--spec-type", "draft-simple", "--spec-draft-p-min", "0") as own:
        comparison = compared(model, own)
    assert not failing(comparison) and comparison.answer("chat logprobs").verdict == "rounding"


@pytest.mark.parametrize("server", [slow("llama.cpp"), slow("vllm")])
def test_what_a_server_may_do_to_a_request_is_no_defect(model, f16, tmp_path, server):
    functions = [{"description": "Adds", "name": "add", "parameters": {}, "strict": True}, {"name": "now"}]
    chats = [{**CHATS[0], "tools": [{"type": "function", "function": function}]} for function in functions]
    chats.append([{"role": "developer", "content": "Be brief."}, *CHATS[0]["messages"]])
    lab = nd.Lab(model)
    with vllm_server(model, tmp_path) if server == "vllm" else llama_cpp.serving(f16, *NEUTRAL) as engine:
        ours, theirs = (lab.capture(own, chats, generation=FEW) for own in (engine, "hf:dtype=float32"))
        assert lab.compare(ours).answer("token ids").verdict == "identical"
        assert lab.compare(ours, theirs).between.answer("token ids").verdict == "identical"


# Without a server


def test_a_local_models_own_system_prompt_stays_out_of_the_issue(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text().replace("named SmolLM", "with the code ZEBRA7731"))
    run = logprob_parity(str(tmp_path / "out"), str(folder), f"hf:dtype=float32,model={model}", texts=CHATS, **FEW)
    assert "ZEBRA7731" in str(run.measured[0].finding) and "ZEBRA" not in issue_text([run.result], [])


def test_a_gguf_file_is_read_and_a_damaged_row_in_it_is_found(model, f16, tmp_path):
    sequences = transformers.AutoTokenizer.from_pretrained(model)(SHORT[:3]).input_ids
    values = generator_faults.logprobs(generator_faults.load(model, "float32"), sequences)

    def judged(file):
        lab = nd.Lab(model, gguf=file)
        return lab.compare(lab.capture(values, SHORT[:3], dtype="float32"))

    assert judged(f16).mean_error < 1e-4 and not failing(judged(f16))
    finding = judged(llama_cpp.damaged(f16, tmp_path / "damaged.gguf", "blk.0.attn_q.weight")).answer("GGUF file")
    assert finding.verdict == "defect" and finding.metrics["differing_weights"] == ["blk.0.attn_q.weight"]


def test_a_tokenizer_class_that_departs_from_the_file_is_blamed(model, tmp_path):
    """GPT2Tokenizer builds its own pre-tokenizer, which lacks the file's step for digits."""
    folder = shutil.copytree(model, tmp_path / "model")
    file = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    steps = tokenizers.pre_tokenizers
    file.pre_tokenizer = steps.Sequence([steps.Punctuation(), steps.ByteLevel(add_prefix_space=False)])
    file.save(str(folder / "tokenizer.json"))
    run = logprob_parity(str(tmp_path / "out"), str(folder), "hf:dtype=float32", texts=CHATS, **FEW)
    assert failing(run.measured[0]) == {"token ids": {"text-normalization": "confirmed"}}
    assert "transformers is at fault" in run.measured[0].finding.causes[0].detail and script_fails(run.report)
