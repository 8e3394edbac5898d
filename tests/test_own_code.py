"""A slip in a hand-written port is placed at its line, and its cause is proven."""

import zipfile

import mutations
import pytest
import tiny_checkpoints
import torch
import transformers
from port_scorecard import HEADS, TEXTS
from support import causes_of

import numdrift as nd
from numdrift import experiments
from numdrift.cli import main

pytestmark = pytest.mark.engine
CORE = "layers.0.attention.core"


@pytest.fixture(scope="module")
def labs(tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("ports"), {}
    for port, name in mutations.PORTS.items():
        checkpoint = tiny_checkpoints.save(name, folder / port, **({} if port == "gpt2" else HEADS))[1]
        found[port] = nd.Lab(checkpoint), checkpoint
    return found


def slipped(labs, folder, port, old, new, dtype=torch.float32):
    """The lab, the module, and the place of the slip."""
    (lab, checkpoint), source = labs[port], mutations.source_of(port)
    assert source.count(old) == 1
    line = source[: source.index(old)].count("\n") + 1
    slip = mutations.Slip(port, line, "", old, new, source.replace(old, new), ())
    return lab, mutations.built(slip, checkpoint, dtype, folder), f"{port}.py:{line}"


def diagnosed(lab, module):
    return lab.diagnose(lab.compare(lab.capture(module, TEXTS, dtype="float32")))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("port", mutations.PORTS)
def test_a_right_port_is_lined_up_and_passes(labs, tmp_path, port, dtype):
    lab, checkpoint = labs[port]
    trace = experiments.trace_layers(lab, mutations.built(port, checkpoint, dtype, tmp_path), TEXTS[:1])
    assert trace.verdict == "rounding", trace.finding
    assert {"embeddings", "layers.1.attention.core", "final_norm", "head"} <= {stage.name for stage in trace.stages}


@pytest.mark.parametrize(
    ("old", "new", "where", "cause"),
    [
        ("repeat_interleave(self.n_rep, dim=2)", "repeat(1, 1, self.n_rep, 1, 1)", CORE, "wiring"),
        ("return h + self.feed_forward", "return x + self.feed_forward", "layers.0.output", "wiring"),
        ("(tokens[:, input_pos])", "(tokens[:, input_pos]) * 8", "embeddings", "scale"),
        ("y.transpose(1, 2).reshape", "y.reshape", CORE, "wiring"),
        (".mean(-1, keepdim=True)", ".mean(1, keepdim=True)", "layers.0.attention.norm", "wiring"),
        ("attn_mask=mask)", "attn_mask=mask, scale=-96)", CORE, "scale"),
        ("F.silu(", "F.gelu(", "layers.0.mlp.activation", "activation"),
        ("attn_mask=mask)", "attn_mask=mask, scale=0.2)", CORE, "scale"),
        ("self.freqs_cis[input_pos]", "self.freqs_cis[input_pos - int(len(input_pos) == 1)]", CORE, "position-ids"),
    ],
    ids=["heads", "residual", "embeddings", "transpose", "axis", "sharp scale", "activation", "scale", "decoding"],
)
def test_a_slip_has_its_stage_line_and_cause(labs, tmp_path, old, new, where, cause):
    lab, module, place = slipped(labs, tmp_path, "llama", old, new)
    finding = diagnosed(lab, module).finding
    assert (finding.verdict, finding.where, causes_of(finding)) == ("defect", where, {cause: "confirmed"}), finding
    assert len(finding.causes) == 1
    assert place in finding.metrics["source"] and len(finding.metrics["source"]) <= 8


def test_a_slip_that_depends_on_each_texts_length(labs, tmp_path):
    lab, module, place = slipped(labs, tmp_path, "gpt2", "y.transpose(1, 2).contiguous()", "y.contiguous()")
    finding = diagnosed(lab, module).finding
    assert place in finding.metrics["source"] and causes_of(finding) == {"wiring": "confirmed"}, finding


def test_a_slip_that_gives_nan_needs_held_out_texts_too(labs, tmp_path):
    lab, module, place = slipped(labs, tmp_path, "llama", ".pow(2)", ".pow(3)")
    finding = diagnosed(lab, module).finding
    assert place in finding.metrics["source"] and causes_of(finding) == {"wiring": "confirmed"}, finding
    alone = lab.diagnose(lab.compare(lab.capture(module, TEXTS[:2], dtype="float32"))).finding
    assert causes_of(alone) == {"wiring": "suspected"}, alone


def test_lost_layers_are_not_taken_for_large_embeddings(labs, tmp_path):
    old, new = "self.blocks(self.embed(input_ids))", "self.embed(input_ids)"
    lab, module, _ = slipped(labs, tmp_path, "mixtral", old, new, torch.bfloat16)
    finding = lab.diagnose(lab.compare(lab.capture(module, TEXTS, dtype="bfloat16"))).finding
    assert causes_of(finding) == {"missing-module": "confirmed"}, finding


def test_dropout_is_named(labs, tmp_path):
    lab, module, place = slipped(labs, tmp_path, "llama", "attn_mask=mask)", "attn_mask=mask, dropout_p=0.2)")
    finding = diagnosed(lab, module).finding
    assert place in finding.metrics["source"] and "`eval()`" in finding.summary, finding


@pytest.mark.parametrize("fault", ["every norm", "two norms"])
def test_slips_in_the_norms_of_a_gemma(tmp_path, fault):
    checkpoint = tiny_checkpoints.save("Gemma 3", tmp_path)[1]
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    for name, weight in model.named_parameters():
        if fault == "every norm" and "norm" in name:
            weight.data = weight.data - 1
    for layer in model.model.layers if fault == "two norms" else ():
        one, other = layer.post_attention_layernorm, layer.pre_feedforward_layernorm
        one.weight, other.weight = other.weight, one.weight
    finding = diagnosed(nd.Lab(checkpoint), model).finding
    assert finding.where == "layers.0.attention." + ("norm" if fault == "every norm" else "post_norm")
    assert list(causes_of(finding).values()) == ["confirmed"], finding


@pytest.mark.parametrize("fault", [None, "mask", "pooling", "one at a time"])
def test_a_function_is_traced_in_its_batch(models, fault):
    folder = models.embedder("bert")
    model, tokenizer = (
        transformers.AutoModel.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )

    @torch.no_grad()
    def encode(texts):
        if fault == "one at a time" and len(texts) > 1:
            return torch.cat([encode([text]) for text in texts])
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        mask = batch["attention_mask"]
        states = model(batch["input_ids"], None if fault == "mask" else mask).last_hidden_state
        pooled = states.mean(1) if fault == "pooling" else (states * mask[..., None]).sum(1) / mask.sum(1, True)
        return torch.nn.functional.normalize(pooled)

    texts = ["The tide comes in twice a day, and the boats rise with it.", "The tide goes out again at noon."]
    trace = experiments.trace_layers(nd.Lab(folder), encode, texts)
    expected = {"mask": ("defect", CORE), "pooling": ("inconclusive", None)}.get(fault, ("rounding", None))
    assert (trace.verdict, trace.finding.where) == expected, trace.finding


def test_a_fault_without_a_formula_is_described_and_gets_no_cause(labs, tmp_path):
    noisy = "self.w2(F.silu(self.w1(x)) * self.w3(x)) + (torch.arange(x.size(-1)) < 8) * torch.randn_like(x)"
    lab, module, place = slipped(labs, tmp_path, "llama", "self.w2(F.silu(self.w1(x)) * self.w3(x))", noisy)
    finding = diagnosed(lab, module).finding
    assert place in finding.metrics["source"] and "channels 0 to 7 of" in finding.summary, finding
    assert "confirmed" not in causes_of(finding).values()


def test_a_factor_that_is_moved_past_a_product_is_no_fault(labs, tmp_path):
    moved = "F.silu(self.w1(x)) * (F.linear(x, 1.25 * self.w3.weight)) / 1.25"
    lab, module, _ = slipped(labs, tmp_path, "llama", "F.silu(self.w1(x)) * self.w3(x)", moved)
    trace = experiments.trace_layers(lab, module, TEXTS[:1])
    assert trace.verdict == "rounding", trace.finding


def test_own_code_is_shown_to_its_owner_and_not_shared(labs, tmp_path):
    lab, module, place = slipped(
        labs, tmp_path, "llama", "F.silu(self.w1(x))", "F.gelu(self.w1(x), approximate='none')"
    )
    nd.Report(out := tmp_path / "report").add(diagnosed(lab, module))
    assert place in (out / "index.html").read_text() and "self.w1(x)" in (out / "index.html").read_text()
    assert main(["share", str(out)]) == 0
    with zipfile.ZipFile(next(out.glob("*.zip"))) as shared:
        public = [(out / "issue.md").read_bytes(), *map(shared.read, shared.namelist())]
    assert not any(secret in text for text in public for secret in (b"self.w1", b"llama.py"))
