"""A checkpoint has every tensor that its model needs, and no other but those of no use, or it is refused.

transformers makes up a missing tensor, drops one that it has no place for, and computes another model than was saved.
"""

from __future__ import annotations

import re
from typing import Any

import transformers

from numdrift.protocol.channel import Refusal
from numdrift.protocol.recipe import ModelSource
from numdrift.workers.huggingface import loading
from numdrift.workers.huggingface.head import head_tensors

SCORING_HEADS = ("classifier.", "score.", "qa_outputs.", "v_head.")
OF_NO_USE = {
    "constants that older releases saved": (
        r"(position_ids|token_type_ids|inv_freq|(cos|sin)_cached|masked_bias|causal_mask|\.(attn|attention)\.bias"
        r"|embed_positions|_float_tensor|_extra_state)$"
    ),
    "scales for an engine that quantizes attention or its KV cache": (
        r"\.(([qkv]|kv|prob)_(scale|zero_point)|([qkv]_proj\.|prob_)output_scale)$"
    ),
    "layers that draft further tokens": r"(^|\.)(mtp|nextn|medusa)",
    "towers that text never reaches": (
        r"(^|\.)(vis(ion|ual)|image|video|audio|speech|embed_(vision|audio)|(multi_modal|mm)_projector)[._]"
    ),
    "BERT's pooler, where the class does without": r"(^|\.)pooler\.",
}
# Beside a network, these serve only to train it or to generate.
OTHER_HEADS = (
    r"(cls|m?lm_head|head|decoder|embed_out|pred_layer|vocab_\w+|(\w+_)?predictions|sop_classifier|value_head)\."
)
NEUTRAL_AS_ZEROS = ("bias", "zero_point")


def missing_in_body(model: Any) -> list[str]:
    head = head_tensors(model)
    return [name for name in model.missing_tensors if not name.startswith("pooler.") and name not in head]


def check_tensors(model: Any, source: ModelSource, if_missing: str) -> list[str]:
    """Returns those that the language head lacks, since an embedder needs none."""
    refuse_missing(missing_in_body(model), source, if_missing)
    _refuse_unused(model, source)
    return [name for name in head_tensors(model) if name in model.missing_tensors]


def refuse_missing(names: list[str], source: ModelSource, consequence: str) -> None:
    if names:
        raise Refusal(
            f"the checkpoint of {source.name} lacks {len(names)} tensors, among them {names[0]}, so {consequence}"
        )


def _refuse_unused(model: Any, source: ModelSource) -> None:
    unused = [name for name in model.unused_tensors if not _is_of_no_use(name, model, source)]
    if not unused:
        return
    has_own_code = getattr(model.config, "auto_map", None) and not source.trust_remote_code
    remedy = (
        "If you trust the model's own code, set `-p trust_remote_code true`."
        if has_own_code
        else "Correct config.json, or remove the tensors if they are left over."
    )
    raise Refusal(
        f"transformers' {type(model).__name__} has no place for {len(unused)} of the tensors of {source.name}, among "
        f"them {unused[0]}, so it would compute another model than the one that was saved. {remedy}"
    )


def _is_of_no_use(name: str, model: Any, source: ModelSource) -> bool:
    return (
        any(re.search(pattern, name) for pattern in OF_NO_USE.values())
        or _is_other_head(name, model, source)
        or _is_draft_layer(name, model.config.get_text_config())
        or (name.endswith(NEUTRAL_AS_ZEROS) and _is_zeros(name, source))
    )


def _is_other_head(name: str, model: Any, source: ModelSource) -> bool:
    own = {model.base_model_prefix, *dict(model.named_children()), *dict(model.base_model.named_children())}
    if name.partition(".")[0] in own:
        return False
    saved_as = str((model.config.architectures or [""])[0])
    was_saved_with_a_head = model.base_model is model and saved_as != type(model).__name__
    return (
        source.pools  # its files spell out all that follows the network
        or (was_saved_with_a_head and hasattr(transformers, saved_as))
        or bool(re.match(OTHER_HEADS, name))
        or (name.startswith(SCORING_HEADS) and not source.classifies)
    )


def _is_draft_layer(name: str, config: Any) -> bool:
    """Layers for multi-token prediction are numbered on from the model's own."""
    layer, drafts = re.search(r"(?:^|\.)layers\.(\d+)\.", name), getattr(config, "num_nextn_predict_layers", 0)
    return bool(layer and drafts and 0 <= int(layer[1]) - config.num_hidden_layers < drafts)


def _is_zeros(name: str, source: ModelSource) -> bool:
    found = loading.stored_tensors(source, re.escape(name) + "$").values()
    return bool(found) and not any(tensor.float().any() for tensor in found)
