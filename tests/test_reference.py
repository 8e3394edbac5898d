"""The reference against sentence-transformers, which shares none of its pooling or tokenizing code."""

import numpy as np
import pytest
from support import SHORT, NotebookRun, parity

from numdrift import InputError, Lab
from numdrift.engines import pool
from numdrift.measure.errors import relative_error
from numdrift.protocol.recipe import POOLING_MODES, ModelSource

pytestmark = pytest.mark.engine


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *[("bert", {"pooling": mode, "normalize": False}) for mode in POOLING_MODES],
        ("bert", {"pooling": ("cls", "mean"), "dense": 24}),
        ("bert", {"include_prompt": False, "default_prompt": "query"}),
        ("llama", {"pooling": "lasttoken", "dense": 24, "default_prompt": "query"}),
        ("llama", {"pooling": "weightedmean", "include_prompt": False, "default_prompt": "query"}),
        ("llama", None),
    ],
    ids=str,
)
def test_hf_and_st_are_rounding_in_every_layout(models, out, family, layout):
    model = models.bare(family) if layout is None else models.embedder(family, **layout)
    run = parity(out, model, SHORT, "hf:dtype=float32", "st:dtype=float32")
    assert [finding.verdict for finding in run.result.findings] == ["rounding"] * 2, run.report


def test_the_truth_holds_no_float32_step(models):
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    from numdrift.workers.huggingface.network import Network

    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if not func.is_view:  # of the weights as they are stored
                seen.add(getattr(result, "dtype", None))
            return result

    network = Network(ModelSource(models.bare("llama")))
    with network.running("float64", "cpu") as model, Watch():
        model(input_ids=torch.arange(9)[None])
        frequencies = model.rotary_emb.inv_freq.numpy()
    assert torch.float64 in seen and torch.float32 not in seen
    assert frequencies == pytest.approx(10000.0 ** -(np.arange(16) / 16), rel=1e-14)


def test_widening_one_layer_at_a_time_gives_the_same_truth(models, monkeypatch, tmp_path):
    whole = Lab(models.bare("llama"), "embeddings").reference.truth(SHORT)
    pool.close()
    monkeypatch.setenv("NUMDRIFT_REFERENCE_GB", "0")
    monkeypatch.setenv("NUMDRIFT_CACHE", str(tmp_path))
    streamed = Lab(models.bare("llama"), "embeddings").reference.truth(SHORT)
    pool.close()
    assert relative_error(streamed, whole).max() < 1e-14


@pytest.mark.slow
def test_the_emulated_tf32_floors_lie_between_float32_and_bfloat16(models):
    reference = Lab(models.embedder("bert")).reference
    precisions = ("float32", "tf32-attention", "tf32", "bfloat16")
    exact, attention, tf32, coarse = (np.median(reference.floor(SHORT, name)) for name in precisions)
    assert 10 * exact < attention < tf32 and 100 * exact < tf32 < coarse / 2


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"model_type": "unheard-of"}', "does not support the architecture"),
        ('{"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}', "trust_remote_code true"),
    ],
)
def test_models_that_cannot_be_loaded(tmp_path, out, config, message):
    (tmp_path / "config.json").write_text(config)
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match=message):
        NotebookRun("embedding_parity", out=out, model=str(tmp_path), texts=SHORT, engines="hf")
    assert not (tmp_path / "ran").exists()
