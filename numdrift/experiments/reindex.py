"""Must I re-index? Gathers the vectors that answer it, without embedding a large index again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from numdrift.compare.pair import as_other_side, which_side
from numdrift.compare.vectors.judging import compare_engines
from numdrift.engines.spec import EngineSpec, labelled_spec
from numdrift.experiments.control import Control, marked, number_caught
from numdrift.experiments.stored_index import IndexCheck, IndexView, only_rows
from numdrift.inputs.texts import as_texts, check_sides
from numdrift.lab import AnyEngine, Lab
from numdrift.measure.errors import is_broken, norms
from numdrift.measure.retrieval import nearest
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Given, Input, are_pairs, as_inputs
from numdrift.records.errors import EngineError, InputError
from numdrift.records.progress import progress
from numdrift.records.sentences import Sentence, paragraph, said_by, say
from numdrift.records.wording import count

NEEDS_LIVE_ENGINE = say("The new engine must embed the queries, so it cannot be saved vectors. Name the engine itself.")
MOST_QUERIES = 1000
MOST_TEXTS = 4000  # that are embedded anew, by default
JUDGED_TEXTS = 24  # that the reference runs, to tell which side is wrong
CANDIDATES_PER_HIT = 2


def check_index(
    lab: Lab,
    engine: AnyEngine,
    documents: Sequence[Given],
    stored: AnyEngine | Capture,
    queries: Sequence[Given],
    *,
    top_k: int = 10,
    min_overlap: float = 0.95,
    most_texts: int = MOST_TEXTS,
    query_prompt: str = "",
    seed: int = 0,
) -> IndexCheck:
    """Search the `stored` vectors of `documents` with `engine`'s vectors of `queries`, by inner product.

    `stored` is a spec, an array or a capture. At most `most_texts` documents are embedded anew.
    """
    spec, random = lab.engine(engine), np.random.default_rng(seed)
    if not spec.is_live:
        raise InputError(NEEDS_LIVE_ENGINE)
    corpus, questions = as_texts(documents, "documents"), as_texts(queries, "queries")
    if are_pairs(questions):
        questions = as_inputs(pair.parts[0] for pair in questions)
    check_sides(lab.model, corpus, "documents")
    check_sides(lab.model, questions, "queries")
    if len(corpus) < 2:
        raise InputError("A search needs at least two documents. Give more.")
    sample = np.sort(random.permutation(len(corpus))[:most_texts])
    old = _stored(lab, stored, corpus, sample)
    rows_in_corpus = np.arange(len(corpus)) if len(old.inputs) == len(corpus) else sample
    asked = [questions[row] for row in np.sort(random.permutation(len(questions))[:MOST_QUERIES])]
    for_queries = spec
    if query_prompt and spec.function:  # which has no settings
        asked = [query.with_prefix(query_prompt) for query in asked]
    elif query_prompt:
        for_queries = replace(spec, options={**spec.options, "prompt": query_prompt})
    found = _embedded(lab, for_queries, asked, "query", "queries")
    rows, views = _choose(old.vectors, found.vectors, top_k, most_texts, random)
    fresh = _embedded(lab, spec, [old.inputs[row] for row in rows], "document", "documents")
    check = IndexCheck(
        capture=fresh,
        stored=only_rows(old, rows),
        queries=found,
        views=views,
        reference=lab.reference,
        broken=rows_in_corpus[is_broken(old.vectors)].tolist(),
        documents=len(corpus),
        given_queries=len(questions),
        top_k=top_k,
        min_overlap=min_overlap,
    )
    return replace(check, which_side=_which_side(check)) if check.advice_for_unbroken == "re-index" else check


def _stored(lab: Lab, stored: AnyEngine | Capture, documents: list[Input], sample: np.ndarray) -> Capture:
    """It may come from another model: that is one reason to ask. An old engine embeds only the `sample`."""
    if isinstance(stored, Capture):
        if stored.inputs != documents:
            raise InputError("The stored vectors were captured on other texts. Give the same documents.")
        return stored if stored.spec else replace(stored, spec=labelled_spec("file", "the stored vectors"))
    spec = lab.engine(stored)
    with as_other_side():
        return lab.bench.capture(spec, [documents[row] for row in sample] if spec.is_live else documents)


def _embedded(lab: Lab, spec: EngineSpec, texts: list[Input], noun: str, plural: str) -> Capture:
    if spec.engine.refuses_long_texts:
        lab.bench.check([spec], texts, plural)
    progress(f"{spec.name}: embedding {count(len(texts), noun, plural)}")
    capture = replace(lab.bench.engine(spec).embed(texts), origin=lab.bench.origin(spec), spec=spec)
    if broken := int(is_broken(capture.vectors).sum()):
        raise EngineError(
            say(
                "the engine gives NaN, infinite or zero vectors for {}. Run `triage` first.",
                count(broken, noun, plural),
            )
        )
    return capture


def _choose(
    stored: np.ndarray, queries: np.ndarray, top_k: int, most: int, random: np.random.Generator
) -> tuple[np.ndarray, list[IndexView]]:
    """The documents to embed anew, and how they are searched.

    Of a large index, half are the old index's best hits, which have the near ties that decide real searches. The
    others are drawn at random, since the old index cannot show the documents that it has lost. The longest and the
    shortest stored vectors are among them, as lengths are known for the whole index.
    """
    every = np.arange(len(queries))
    if len(stored) <= most or stored.shape[1] != queries.shape[1]:
        rows = np.arange(min(len(stored), most))
        return rows, [IndexView(every, rows)]
    lengths = np.where(is_broken(stored), np.nan, norms(stored))
    extremes = [] if np.isnan(lengths).all() else [np.nanargmin(lengths), np.nanargmax(lengths)]
    sample = random.permutation(len(stored))[: most // 2]
    order = random.permutation(every)
    hits, _ = nearest(queries[order], stored, CANDIDATES_PER_HIT * top_k, by_cosine=False)
    chosen = {*sample, *extremes}
    searched: list[int] = []
    for query, best in zip(order, hits):  # queries share hits, so more fit than their number suggests
        if searched and len(chosen.union(best)) > most:
            break
        chosen.update(best)
        searched.append(query)
    rows = np.array(sorted(chosen))
    with_best_hits = IndexView(np.array(searched), np.arange(len(rows)))
    at_random = IndexView(every, np.flatnonzero(np.isin(rows, sample)))
    return rows, [with_best_hits, at_random]


def _which_side(check: IndexCheck) -> Sentence | None:
    """A new index is wasted if it is the new engine that is wrong."""
    model = check.reference.model.source.name
    if not (check.reference.runs and check.same_width and check.stored.origin.get("model", model) == model):
        return None
    worst = np.sort(np.argsort(-np.nan_to_num(check.pair.errors), kind="stable")[:JUDGED_TEXTS])
    assert check.pair.against
    fresh, stored = only_rows(check.pair.capture, worst), only_rows(check.pair.against, worst)
    progress(f"reference: judging both sides on {count(len(worst), 'document')}")
    try:
        verdicts = compare_engines(check.reference, fresh, stored).side_verdicts
    except InputError as error:  # the advice stands without it
        return say("Which side is wrong is not known. {}", said_by(error))
    which = which_side("defect", [fresh, stored], verdicts)
    if verdicts[0] == "defect":
        return paragraph(which, say("Run `triage` on the engine before you re-index."))
    return which


def reindex_control(check: IndexCheck, seed: int = 0) -> Control:
    """Rotate the stored vectors, which keeps all their similarities, and then stretch them."""
    random, vectors = np.random.default_rng(seed), check.stored.vectors
    rows, width = vectors.shape
    rotation, _ = np.linalg.qr(random.normal(size=(width, width)))
    rotated = _with_planted_index(check, "rotated", vectors @ rotation)
    stretched = _with_planted_index(check, "stretched", vectors * random.uniform(0.5, 2, (rows, 1)))
    findings = [
        marked(rotated.finding, rotated.advice == "re-index"),
        marked(stretched.finding, stretched.advice == "normalize"),
    ]
    outcome = say("{} of the {} planted indexes got the right advice.", number_caught(findings), len(findings))
    return Control(outcome, findings, [rotated, stretched])


def _with_planted_index(check: IndexCheck, name: str, vectors: np.ndarray) -> IndexCheck:
    capture = replace(check.capture, spec=check.spec.labelled(f"planted control: {name} index"))
    return replace(check, capture=capture, stored=replace(check.stored, vectors=vectors), which_side=None, broken=[])
