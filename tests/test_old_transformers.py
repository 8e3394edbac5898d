"""The refusals that guard the reference on an old transformers. The pinned one poses as 4.51 here; see .ci/oldest."""

import pytest
import transformers
from packaging.version import Version

from numdrift.protocol.channel import Refusal
from numdrift.workers.huggingface import old_releases


@pytest.fixture
def old(monkeypatch):
    monkeypatch.setattr(old_releases, "INSTALLED", Version("4.51.1"))
    monkeypatch.setattr(old_releases, "IS_OLD", True)
    monkeypatch.setattr(old_releases, "HAS_MASK_PER_LAYER_TYPE", False)


def test_an_unknown_field_is_refused_only_if_a_newer_release_saved_it(old):
    config = transformers.BertConfig(new_scale=2.0)
    with pytest.raises(Refusal, match=r"ignores `new_scale`.*saved by 4\.57\.0.*`python=`"):
        old_releases.check_config(config, "4.57.0")
    old_releases.check_config(config, "4.40.0.dev0")
    old_releases.check_config(transformers.BertConfig(gradient_checkpointing=False, unsloth_version="1"), "4.57.0")


def test_layer_types_are_refused_even_if_the_old_release_saved_them_again(old):
    config = transformers.BertConfig(layer_types=["sliding_attention", "full_attention"], num_hidden_layers=2)
    with pytest.raises(Refusal, match="ignores `layer_types`"):
        old_releases.check_config(config, "4.51.1")


def test_qwens_window_is_refused_when_on_and_removed_when_off(old):
    with pytest.raises(Refusal, match="sliding window"):
        old_releases.check_config(transformers.Qwen2Config(use_sliding_window=True), None)
    config = transformers.Qwen2Config(use_sliding_window=False)
    config.sliding_window = 16
    old_releases.check_config(config, None)
    assert config.sliding_window is None


def test_a_bidirectional_model_that_ran_causally_is_refused(old):
    config = transformers.LlamaConfig(is_causal=False)
    old_releases.check_attention(config, is_causal=False)
    with pytest.raises(Refusal, match="ignores `is_causal`"):
        old_releases.check_attention(config, is_causal=True)


def test_a_failure_names_the_release_only_on_an_old_one(request):
    with pytest.raises(KeyError), old_releases.failures_explained():
        raise KeyError("rope_type")
    request.getfixturevalue("old")
    with pytest.raises(Refusal, match=r"4\.51\.1 may be too old.*rope_type"), old_releases.failures_explained():
        raise KeyError("rope_type")
