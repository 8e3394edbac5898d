"""vLLM as a reranker or classifier."""

from __future__ import annotations

from typing import Any

import numpy as np

from numdrift.protocol.channel import Refusal
from numdrift.protocol.inputs import Input, are_pairs, as_given


def scoring_arguments(source: dict[str, Any], recipe: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """What makes vLLM read a language model as a reranker. It does not find that in the model's files."""
    if not recipe["score_tokens"] or "classifier_from_token" in options.get("hf_overrides", {}):
        return {}
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(source["name"], revision=source["revision"])
    tokens = tokenizer.convert_ids_to_tokens(recipe["score_tokens"][::-1])
    method = "from_2_way_softmax" if len(tokens) == 2 else "no_post_processing"
    overrides = {"classifier_from_token": tokens, "method": method, **options.get("hf_overrides", {})}
    return {"convert": "classify", "hf_overrides": overrides}


def scored(
    llm: Any, texts: list[Input], labels: int, is_templated: bool, truncation: dict[str, Any]
) -> tuple[np.ndarray, list]:
    """The scores, and the token ids."""
    if not are_pairs(texts):
        outputs = llm.classify(as_given(texts), use_tqdm=False, **truncation)
        scores = [output.outputs.probs for output in outputs]
    elif labels > 1:
        raise Refusal("vLLM scores pairs only for a model with one label. Use `hf` or `st`, or give single texts.")
    else:
        queries, documents = [text.query for text in texts], [text.document for text in texts]
        # It applies a template to pairs only when it is handed one, as its documentation tells users to do.
        template = {"chat_template": llm.get_tokenizer().chat_template} if is_templated else {}
        outputs = llm.score(queries, documents, use_tqdm=False, **template, **truncation)
        scores = [[output.outputs.score] for output in outputs]
    return np.array(scores, np.float32), [np.array(output.prompt_token_ids, np.int32) for output in outputs]
