"""The truth and the floors on the architectures that users serve. The workers run in this process, to save starts."""

import numpy as np
import pytest
import tiny_checkpoints
import torch
from support import BUNDLED, parity
from torch.utils._python_dispatch import TorchDispatchMode

from numdrift.compare.vectors.comparison import VectorComparison
from numdrift.inputs.model import read_model
from numdrift.measure.errors import relative_error
from numdrift.measure.floor import floor_by_length
from numdrift.measure.logprobs import logprob_limits, logprob_ratio
from numdrift.measure.verdict import judge
from numdrift.protocol.inputs import as_inputs
from numdrift.workers.huggingface import generating, plain, reference

pytestmark = pytest.mark.engine
TEXTS = as_inputs([text for text in BUNDLED if len(text.encode()) < 70][:12])


class Dtypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.of_arithmetic = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and func.overloadpacket.__name__ not in ("detach", "_to_copy"):
            self.of_arithmetic.add(result.dtype)
        return result


class Loaded:
    def __init__(self, folder):
        self.model = read_model(folder)
        self.model = self.model.through_head() if self.model.is_generator else self.model
        self.worker = reference.Worker()
        self.worker.load(vars(self.model.source))
        self.ids = [list(self.worker.tokenizing.ids(self.model.recipe, text)) for text in TEXTS]

    def vectors(self, precision):
        reply = self.worker.embed([vars(self.model.recipe)], [(0, text) for text in TEXTS], precision, "cpu", False)
        return reply.arrays["values"].reshape(len(TEXTS), -1)

    def logprobs(self, precision):
        sequences = [{"ids": ids, "start": 1, "temperature": 1.0} for ids in self.ids]
        tokens = [(row, at, token) for row, ids in enumerate(self.ids) for at, token in enumerate(ids) if at > 0]
        wanted = np.transpose(tokens).tolist()
        return self.worker.score(
            sequences, [{"recipe": {}, "wanted": wanted, "precision": precision}], "cpu", False
        ).arrays["0"]

    def verdict_on_transformers(self, dtype):
        options = {"dtype": dtype, "device": "cpu"}
        if self.model.is_generator:
            truth = self.logprobs("float64")
            scores = np.concatenate(generating.TransformersGenerator(self.model.source, options).score(self.ids))
            return judge(logprob_ratio(abs(scores - truth), abs(self.logprobs(dtype) - truth)), logprob_limits(dtype))
        truth, lengths = self.vectors("float64"), np.array([len(ids) for ids in self.ids])
        floor = floor_by_length(relative_error(self.vectors(dtype), truth), lengths, dtype)
        vectors = plain.TransformersEngine(self.model.source, self.model.recipe, options).embed(TEXTS).vectors
        measured = {"vectors": vectors, "truth": truth, "floor": floor, "precision": dtype}
        return VectorComparison(capture=None, reference=None, **measured).gap_verdict


@pytest.mark.parametrize("name", tiny_checkpoints.ALL)
def test_the_truth_is_the_same_from_either_checkpoint_and_transformers_is_rounding(name, tmp_path):
    published, wide = map(Loaded, tiny_checkpoints.save(name, tmp_path))
    assert published.model.is_generator == (name in tiny_checkpoints.GENERATORS)
    truth = published.vectors("float64")
    assert relative_error(truth, wide.vectors("float64")).max() < 1e-13
    with published.worker.network.running("float64", "cpu") as network, Dtypes() as seen:
        network(input_ids=torch.tensor(published.ids[:1]))
    assert {dtype for dtype in seen.of_arithmetic if dtype.is_floating_point} == {torch.float64}
    in_float32 = "defect" if "ALiBi" in name else "rounding"  # transformers computes that in bfloat16 in every dtype
    assert [published.verdict_on_transformers(dtype) for dtype in ("float32", "bfloat16")] == [in_float32, "rounding"]


def test_gemmas_embedding_scale_is_exact_in_the_truth_and_rounded_once_in_a_floor(tmp_path):
    network = Loaded(tiny_checkpoints.save("Gemma 3", tmp_path)[0]).worker.network
    root = torch.tensor(tiny_checkpoints.COMMON["hidden_size"], dtype=torch.float64).sqrt()
    for precision in ("float64", "float32", "float16", "bfloat16"):
        with network.running(precision, "cpu") as model:
            assert model.embed_tokens.embed_scale == root.to(getattr(torch, precision))


def test_another_expert_at_a_near_tie_is_rounding_and_a_wrong_router_is_not(tmp_path, out):
    """Eager attention rounds differently from the reference's, and so breaks some ties the other way."""
    import transformers

    model, other = tiny_checkpoints.save("Qwen3-MoE", tmp_path, seed=1)
    config = transformers.AutoConfig.from_pretrained(other)
    config.norm_topk_prob = False
    config.save_pretrained(other)
    engines = ["hf:dtype=bfloat16,attn_implementation=eager", f"hf:dtype=bfloat16,model={other}"]
    texts = [text for text in BUNDLED if len(text.encode()) < 200]
    run = parity(out, model, texts, *engines)
    assert [finding.verdict for finding in run.result.findings] == ["rounding", "defect"]
    errors = run.measured[0].comparison.errors
    assert errors.max() > 5 * np.median(errors)
