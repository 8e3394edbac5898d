"""Inputs that provoke known bugs of rerankers and classifiers: empty, very long and lopsided ones."""

from __future__ import annotations

from numdrift.engines.bench import Bench
from numdrift.outputs.embeddings.probing import LONGEST_PROBE, long_probes, probe_texts, prose
from numdrift.outputs.scores.floor import bundled_inputs
from numdrift.protocol.inputs import Input
from numdrift.records.spec import EngineSpec

EMPTY = 4  # of each side: two to find a cause, and two to confirm it
# The words of the query and of the document, as shares of the limit
FITTING = ((0.02, 0.5), (0.5, 0.02))
TOO_LONG = ((0.02, 1.1), (0.03, 1.2), (1.1, 0.02), (1.2, 0.03), (0.6, 0.8), (0.8, 0.6))


def short_probes(pairs: bool) -> list[Input]:
    if not pairs:
        return probe_texts()
    queries, documents = (list(dict.fromkeys(side)) for side in zip(*(pair.strings for pair in bundled_inputs(True))))
    empty = [Input.of_pair(query, "") for query in queries[:EMPTY]] + [
        Input.of_pair("", document) for document in documents[:EMPTY]
    ]
    return empty + [
        Input.of_pair(queries[number % len(queries)], text.text) for number, text in enumerate(probe_texts())
    ]


def lopsided_probes(bench: Bench, spec: EngineSpec, pairs: bool) -> list[Input]:
    """Beyond the model's limit only where the engine is expected to truncate."""
    if not pairs:
        return long_probes(bench, spec)
    own, limit = spec.get("max_model_len"), bench.reference.max_length
    room = min(limit, LONGEST_PROBE, own if isinstance(own, int) and own > 0 else limit)
    cuts = room == limit and (bench.truncate or spec.kind not in ("vllm", "openai"))
    words = 4 * prose()

    def text(share: float, start: int) -> str:
        return " ".join(words[start : start + max(1, int(share * room))])

    shares = FITTING + TOO_LONG * cuts
    probes = [
        Input.of_pair(text(first, 97 * n), text(second, 97 * n + 300)) for n, (first, second) in enumerate(shares)
    ]
    return [probe for probe, length in zip(probes, bench.reference.uncut_lengths(probes)) if cuts or length <= room]
