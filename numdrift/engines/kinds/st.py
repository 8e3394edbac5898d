"""Engine `st`: sentence-transformers in a worker process."""

from __future__ import annotations

from numdrift.engines.kinds.hf import HuggingFaceLibrary
from numdrift.records.sentences import say

SCRIPT = """
{% macro imports() %}
{% if template == "embeddings" and not needs_modules %}
from sentence_transformers import SentenceTransformer
{% endif %}
{% endmacro %}

{% macro embeddings() %}
    options = {'dtype': {{ settings.dtype | py }}, 'attn_implementation': {{ settings.attn_implementation | py }}}
    model = SentenceTransformer({{ parts.engine_hub() }}, device={{ settings.device | py }}, model_kwargs=options)
    model.max_seq_length = {{ settings.max_length | py }}
    model.tokenizer.padding_side = {{ settings.padding_side | py }}
    model.tokenizer.pad_token = model.tokenizer.pad_token or model.tokenizer.eos_token
    asked = {'batch_size': {{ settings.batch_size | py }}, 'normalize_embeddings': {{ settings.normalize | py }}}
    return model.encode(TEXTS, prompt={{ engine_prompt | py }}, **asked).tolist()
{% endmacro %}

{% macro scores() %}
{{ parts.scores_by_transformers() }}
{%- endmacro %}
"""


class SentenceTransformers(HuggingFaceLibrary):
    kind = "st"
    name = say("sentence-transformers")
    rank = 3
    colour = "#009E73"
    package = "sentence-transformers"
    advice = {
        "prompt": say("check `prompt` and `prompt_name`"),
        "truncation": say("set `max_seq_length`"),
        "score-activation": say("check `activation_fn`"),
    }

    outputs = ("embeddings", "scores")
    is_yardstick = True
    script = SCRIPT


SENTENCE_TRANSFORMERS = SentenceTransformers()
