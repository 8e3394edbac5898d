"""Must I re-index? Gathers the vectors that answer it, without embedding a large index again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from numdrift.engines.given import given_vectors
from numdrift.experiments.control import Control, marked
from numdrift.experiments.stored_index import IndexCheck, View, only_rows
from numdrift.inputs.sides import check_sides
from numdrift.inputs.texts import as_texts
from numdrift.lab import Lab
from numdrift.measure.errors import is_broken, norms
from numdrift.measure.similarity import nearest
from numdrift.outputs.pairs.sides import as_other_side, which_side
from numdrift.outputs.pairs.vectors import compare_engines
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Given, Input, are_pairs, as_inputs
from numdrift.records.errors import EngineError, InputError
from numdrift.records.spec import EngineSpec
from numdrift.records.wording import count, progress

NEEDS_LIVE_ENGINE = "The new engine must embed the queries, so it cannot be saved vectors. Name the engine itself."
MOST_QUERIES, MOST_TEXTS, JUDGED_TEXTS = 1000, 4000, 24
CANDIDATES_PER_HIT = 2


def check_index(
    lab: Lab,
    engine: Any,
    documents: Sequence[Given],
    stored: Any,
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
        questions = as_inputs(pair.strings[0] for pair in questions)
    check_sides(lab.model, corpus, "documents")
    check_sides(lab.model, questions, "queries")
    if len(corpus) < 2:
        raise InputError("A search needs at least two documents. Give more.")
    sample = np.sort(random.permutation(len(corpus))[:most_texts])
    old = _stored(lab, stored, corpus, sample)
    numbers = np.arange(len(corpus)) if len(old.inputs) == len(corpus) else sample  # of its rows
    asked = [questions[row] for row in np.sort(random.permutation(len(questions))[:MOST_QUERIES])]
    if query_prompt and spec.function:
        asked, query_prompt = [query_prompt + query for query in asked], ""
    for_queries = replace(spec, options={**spec.options, "prompt": query_prompt}) if query_prompt else spec
    found = _embedded(lab, for_queries, asked, "query", "queries")
    rows, views = _choose(old.vectors, found.vectors, top_k, most_texts, random)
    fresh = _embedded(lab, spec, [old.inputs[row] for row in rows], "document", "documents")
    broken = numbers[is_broken(old.vectors)].tolist()
    check = IndexCheck(
        fresh,
        only_rows(old, rows),
        found,
        views,
        lab.reference,
        broken,
        len(documents),
        len(queries),
        top_k,
        min_overlap,
    )
    return replace(check, which_side=_which_side(check)) if check.advice_for_the_sound == "re-index" else check


def _stored(lab: Lab, stored: Any, documents: list[Input], sample: np.ndarray) -> Capture:
    """It may come from another model: that is one reason to ask. An old engine embeds only the `sample`."""
    if isinstance(stored, Capture):
        if stored.inputs != documents:
            raise InputError("The stored vectors were captured on other texts. Give the same documents.")
        return stored if stored.spec else replace(stored, spec=EngineSpec("file", {}, "the stored vectors"))
    spec = lab.engine(stored)
    if spec.kind == "array":
        return replace(given_vectors(spec, stored, documents), spec=spec)
    with as_other_side():
        return lab.bench.capture(spec, [documents[row] for row in sample] if spec.is_live else documents)


def _embedded(lab: Lab, spec: EngineSpec, texts: list[Input], noun: str, plural: str) -> Capture:
    if spec.kind == "vllm":
        lab.bench.check([spec], texts, plural)
    progress(f"{spec.subject}: embedding {count(len(texts), noun, plural)}")
    capture = replace(lab.bench.engine(spec).embed(texts), origin=lab.bench.origin(spec), spec=spec)
    if broken := int(is_broken(capture.vectors).sum()):
        raise EngineError(
            f"the engine gives NaN, infinite or zero vectors for {count(broken, noun, plural)}. Run `triage` first."
        )
    return capture


def _choose(
    stored: np.ndarray, queries: np.ndarray, top_k: int, most: int, random: np.random.Generator
) -> tuple[np.ndarray, list[View]]:
    """The documents to embed anew, and how they are searched.

    Of a large index, half are the old index's best hits, which have the near ties that decide real searches. The
    others are drawn at random, since the old index cannot show the documents that it has lost. The longest and the
    shortest stored vectors are among them, as lengths are known for the whole index.
    """
    every = np.arange(len(queries))
    if len(stored) <= most or stored.shape[1] != queries.shape[1]:
        rows = np.arange(min(len(stored), most))
        return rows, [View(every, rows)]
    lengths = np.where(is_broken(stored), np.nan, norms(stored))
    extremes = [] if np.isnan(lengths).all() else [np.nanargmin(lengths), np.nanargmax(lengths)]
    sample, order = random.permutation(len(stored))[: most // 2], random.permutation(every)
    hits, _ = nearest(queries[order], stored, CANDIDATES_PER_HIT * top_k, by_cosine=False)
    chosen, searched = {*sample, *extremes}, list[int]()
    for query, best in zip(order, hits):  # queries share hits, so more fit than their number suggests
        if searched and len(chosen.union(best)) > most:
            break
        chosen.update(best)
        searched.append(query)
    rows = np.array(sorted(chosen))
    return rows, [View(np.array(searched), np.arange(len(rows))), View(every, np.flatnonzero(np.isin(rows, sample)))]


def _which_side(check: IndexCheck) -> str:
    """A new index is wasted if it is the new engine that is wrong."""
    made_by = check.stored.origin.get("model", check.reference.model.source.name)
    if check.reference.runs and check.same_width and made_by == check.reference.model.source.name:
        rows = np.sort(np.argsort(-np.nan_to_num(check.pair.errors), kind="stable")[:JUDGED_TEXTS])
        captures = [only_rows(side, rows) for side in (check.pair.capture, check.pair.against)]
        progress(f"reference: judging both sides on {count(len(rows), 'document')}")
        try:
            verdicts = compare_engines(check.reference, captures[0], captures[1]).side_verdicts
        except InputError as error:  # the advice stands without it
            return f"Which side is wrong is not known. {error}"
        first = " Run `triage` on the engine before you re-index." if verdicts[0] == "defect" else ""
        return which_side("defect", captures, verdicts) + first
    return ""


def reindex_control(check: IndexCheck, seed: int = 0) -> Control:
    """Rotate the stored vectors, which keeps all their similarities, and then stretch them."""
    random, vectors, findings, values = np.random.default_rng(seed), check.stored.vectors, [], []
    rotation, _ = np.linalg.qr(random.normal(size=(vectors.shape[1],) * 2))
    stretched = vectors * random.uniform(0.5, 2, (len(vectors), 1))
    for name, planted, advice in (("rotated", vectors @ rotation, "re-index"), ("stretched", stretched, "normalize")):
        engine = replace(check.capture, spec=replace(check.spec, subject=f"planted control: {name} index"))
        values.append(
            replace(check, capture=engine, stored=replace(check.stored, vectors=planted), which_side="", broken=[])
        )
        findings.append(marked(values[-1].finding, values[-1].advice == advice))
    caught = sum(finding.metrics["caught"] for finding in findings)
    return Control(f"{caught} of the {len(findings)} planted indexes got the right advice.", findings, list(values))
