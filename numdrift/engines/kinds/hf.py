"""Engine `hf`: plain transformers in a worker process."""

from __future__ import annotations

from numdrift.engines.engine import Settings, Switch, as_set
from numdrift.engines.keys import COUNT, DTYPES, LOCAL_KEYS, TEXT, TRUE_OR_FALSE, dtype_key, one_of
from numdrift.engines.kinds import script_beside
from numdrift.engines.local import WorkerEngine
from numdrift.protocol.recipe import POOLING_MODES
from numdrift.records.sentences import Sentence, say


class HuggingFaceLibrary(WorkerEngine):
    """What transformers and sentence-transformers have in common."""

    is_hugging_face = True
    worker = "huggingface.engine"
    keys = LOCAL_KEYS | {
        "dtype": dtype_key("auto", "float64"),
        "batch_size": COUNT,
        "device": TEXT,
        "attn_implementation": TEXT,
        "max_length": COUNT,
        "padding_side": one_of(("left", "right")),
        "normalize": TRUE_OR_FALSE,
    }
    running_keys = ("batch_size", "device", "attn_implementation")
    switches = (
        Switch("attention_backend", "attn_implementation", as_set("eager", "sdpa"), has_plainest=False),
        Switch("dtype", "dtype", as_set(*DTYPES)),
        Switch("max_num_seqs", "batch_size", as_set(1, 64)),
    )


class Transformers(HuggingFaceLibrary):
    kind = "hf"
    name = say("transformers")
    rank = 2
    colour = "#E69F00"
    package = "transformers"
    advice = {
        "special-tokens": say("check `add_special_tokens`, `add_bos_token` and `add_eos_token`"),
        "truncation": say("set the tokenizer's `max_length` and `truncation_side`"),
        "logprob-mode": say("choose between `logits` and `scores`"),
    }
    decoding_advice = say("check the KV cache and the position ids, which decoding handles by itself")

    keys = HuggingFaceLibrary.keys | {"pooling": one_of(POOLING_MODES), "adapter": TEXT}
    outputs = ("embeddings", "scores", "logprobs", "filters")
    can_trace = True
    script = script_beside(__file__)

    def logprob_convention(self, stated: str, settings: Settings) -> str:
        """`generate` has no tempered logprobs, so numdrift itself has read the raw ones."""
        return "raw" if stated == "tempered" else stated

    def filter_name(self, path: str) -> Sentence:
        return say("the filter made of `TopKLogitsWarper` and `TopPLogitsWarper`")


TRANSFORMERS = Transformers()
