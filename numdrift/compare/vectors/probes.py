"""Inputs that provoke known bugs: empty, unusual, very long and lopsided ones."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from numdrift.engines.bench import Bench
from numdrift.engines.connection import Declined
from numdrift.engines.spec import EngineSpec
from numdrift.inputs.texts import read_texts
from numdrift.outputs.scores import bundled_inputs
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Input, are_pairs, as_inputs
from numdrift.records.errors import EngineError
from numdrift.records.files import bundled
from numdrift.records.results import Finding, unjudged
from numdrift.records.sentences import Public, said_by, say

LONGEST_PROBE = 512
LONG_SHARES = (0.3, 0.9, 1.0)  # two near the limit: one to find a cut, and one to confirm it
EMPTY_PAIRS = 4  # of each side: two to find a cause, and two to confirm it
# The words of the query and of the document, as shares of the limit
FITTING_PAIRS = ((0.02, 0.5), (0.5, 0.02))
OVER_LONG_PAIRS = ((0.02, 1.1), (0.03, 1.2), (1.1, 0.02), (1.2, 0.03), (0.6, 0.8), (0.8, 0.6))
OVER_LONG = "over-long"  # probes beyond the model's limit, which no engine has to take
SMALL_BATCH = 6
UNPADDED_LENGTH = 24


def probe_texts() -> list[Input]:
    return as_inputs(read_texts(bundled("data") / "probes.jsonl"))


def prose() -> list[str]:
    """Plain words to build texts of a chosen length from."""
    texts = [text.text for text in bundled_inputs(pairs=False) if text.characters > 600]
    return [word for text in texts for word in text.split() if word.isascii() and word.isalpha()]


def text_of_length(bench: Bench, tokens: int, start: int = 0, pair: bool = False) -> Input:
    """A text or pair of exactly `tokens` tokens, prompt and special ones included, or the shortest possible."""
    words = prose()
    words = (2 * words)[start % len(words) :][:tokens]

    def as_input(text: str) -> Input:
        return Input.of_pair(words[-1], text) if pair else Input.of_text(text)

    cuts = [" ".join(words[:count]) for count in range(1, len(words) + 1)]
    lengths = bench.reference.uncut_lengths([as_input(cut) for cut in cuts])
    index = max(0, int(np.searchsorted(lengths, tokens, "right")) - 1)
    return as_input(cuts[index] + " a" * max(0, tokens - int(lengths[index])))


def equally_long(bench: Bench, pairs: bool) -> list[Input]:
    """A batch that needs no padding."""
    return [text_of_length(bench, UNPADDED_LENGTH, 40 * index, pairs) for index in range(SMALL_BATCH)]


def short_probes(pairs: bool) -> list[Input]:
    if not pairs:
        return probe_texts()
    queries = list(dict.fromkeys(pair.query for pair in bundled_inputs(pairs=True)))
    documents = list(dict.fromkeys(pair.document for pair in bundled_inputs(pairs=True)))
    return [
        *(Input.of_pair(query, "") for query in queries[:EMPTY_PAIRS]),
        *(Input.of_pair("", document) for document in documents[:EMPTY_PAIRS]),
        *(Input.of_pair(queries[number % len(queries)], text.text) for number, text in enumerate(probe_texts())),
    ]


def long_probes(bench: Bench, spec: EngineSpec, pairs: bool) -> list[Input]:
    """Pairs go beyond the model's limit where the engine is expected to truncate."""
    limit = bench.reference.max_length
    room = min(limit, LONGEST_PROBE, spec.engine.length_limit(spec) or limit)
    if not pairs:
        return [text_of_length(bench, int(share * room), 200 * index) for index, share in enumerate(LONG_SHARES)]
    words = 4 * prose()

    def text(share: float, start: int) -> str:
        return " ".join(words[start : start + max(1, int(share * room))])

    cuts = room == limit and (bench.truncate or spec.engine.cuts_long_texts)
    probes = [
        Input.of_pair(text(query, 97 * number), text(document, 97 * number + 300))
        for number, (query, document) in enumerate(FITTING_PAIRS + OVER_LONG_PAIRS if cuts else FITTING_PAIRS)
    ]
    return [probe for probe, length in zip(probes, bench.reference.uncut_lengths(probes)) if cuts or length <= room]


def _probes_by_kind(bench: Bench, spec: EngineSpec, texts: list[Input]) -> dict[str, list[Input]]:
    """Engines tend to take all probes of a kind, or none."""
    kinds: dict[str, list[Input]] = {"empty": [], "unusual": [], "long": [], OVER_LONG: []}
    for probe in short_probes(are_pairs(texts)):
        if probe not in texts:
            kinds["unusual" if all(probe.parts) else "empty"].append(probe)
    if bench.reference.runs and (long := long_probes(bench, spec, are_pairs(texts))):
        for probe, length in zip(long, bench.reference.uncut_lengths(long)):
            kinds[OVER_LONG if length > bench.reference.max_length else "long"].append(probe)
    return {kind: probes for kind, probes in kinds.items() if probes}


def capture_with_probes(bench: Bench, spec: EngineSpec, texts: list[Input]) -> Capture:
    """The user's texts, followed by those probes that the engine takes."""
    kinds = _probes_by_kind(bench, spec, texts)
    probes = [probe for group in kinds.values() for probe in group]
    if bench.reference.runs:
        bench.prepare(spec, equally_long(bench, are_pairs(texts)))
        bench.prepare(spec.changed(dtype="float32"), texts + probes)
    try:
        return replace(bench.capture(spec, texts + probes, with_token_ids=True), probes=len(probes))
    except EngineError:
        engine = bench.engine(spec)
        engine.embed(texts)  # if the user's own texts fail, that is the error to show
    probes = []
    refused: dict[str, Exception] = {}
    for kind, group in kinds.items():
        try:
            engine.embed(group)
            probes += group
        except EngineError as error:
            refused[kind] = error
    return replace(bench.capture(spec, texts + probes, with_token_ids=True), probes=len(probes), refused=refused)


def without_probes(capture: Capture) -> Capture:
    end = len(capture.inputs) - capture.probes
    return replace(
        capture,
        vectors=capture.vectors[:end],
        inputs=capture.inputs[:end],
        token_ids=capture.token_ids and capture.token_ids[:end],
        schedule=None if capture.schedule is None else capture.schedule[capture.schedule[:, 1] < end],
        probes=0,
        path=None,
    )


def refusals(capture: Capture) -> list[Finding]:
    """An engine may decline inputs that the user does not send, and still pass. It may not break down on them."""
    findings = []
    for kind, error in capture.refused.items():
        subject, probes = (
            say("{} / {} probes", capture.spec.subject, Public(kind)),
            say("{} probe inputs", Public(kind)),
        )
        if isinstance(error, Declined) or kind == OVER_LONG:
            said = error.said if isinstance(error, Declined) else said_by(error)
            why = say("The engine does not take numdrift's {}, so they were left out: {}", probes, said)
            findings.append(Finding(subject, "not-run", why))
        else:
            why = say("The engine answered your inputs, but failed on numdrift's {}: {}", probes, said_by(error))
            findings.append(unjudged(subject, why))
    return findings
