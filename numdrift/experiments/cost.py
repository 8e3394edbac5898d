"""What more the comparisons tell: what an error costs in search, and how several engines stand to each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from numdrift.compare.measurement import Measurement
from numdrift.compare.vectors.comparison import Analysis, VectorComparison
from numdrift.compare.vectors.impact import names_neighbours
from numdrift.engines.spec import told_apart
from numdrift.inputs.pairs import Pairs
from numdrift.lab import Lab
from numdrift.measure.errors import cosine_gap, relative_error
from numdrift.measure.retrieval import neighbour_changes, similarity_score
from numdrift.measure.verdict import largest
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Input, as_inputs
from numdrift.records.errors import ENGINE_FAILURES, InputError
from numdrift.records.results import HEALTHY, Finding, unjudged
from numdrift.records.sentences import Sentence, paragraph, said_by, say
from numdrift.records.wording import cosine, count, listing, size


@dataclass(frozen=True, eq=False, repr=False)
class SearchCost(Analysis):
    """A comparison, with how many nearest neighbours change and, given scored pairs, how the Spearman score does."""

    comparison: VectorComparison
    figures: dict[str, float]
    unscored: Sentence | None = None  # why the pairs have no score

    @property
    def warnings(self) -> list[Sentence]:
        return self.comparison.warnings

    def _findings(self) -> list[Finding]:
        figures = self.figures
        own, *others = self.comparison.findings
        sentences = [own.summary]
        if "nearest_changed" in figures and not names_neighbours(self.comparison.between):
            changed, queries = figures["nearest_changed"], figures["neighbour_queries"]
            sentences.append(say("{} of {} nearest neighbours change.", changed, queries))
        if "spearman" in figures:
            expected, found = figures["spearman_truth"], figures["spearman"]
            sentences.append(say("The Spearman score goes from {:.4f} to {:.4f}.", expected, found))
        if self.unscored:
            why = say("It has no Spearman score: {}", self.unscored)
            others.append(unjudged(say("{} / pairs", self.subject), why))
        return [replace(own, summary=paragraph(*sentences), metrics=own.metrics | figures), *others]


def search_cost(lab: Lab, comparison: VectorComparison, pairs: Pairs | None = None, seed: int = 0) -> SearchCost:
    """Search for each text among the others, with the engine's vectors and with the expected ones."""
    figures = neighbour_changes(comparison.vectors, comparison.truth, seed)
    if not pairs:
        return SearchCost(comparison, figures)
    sentences = as_inputs(pairs.texts)
    try:
        vectors = _vectors_of(lab, comparison.capture, sentences)
        against = comparison.against
        truth = _vectors_of(lab, against, sentences) if against else lab.reference.truth(sentences)
    except ENGINE_FAILURES as error:
        return SearchCost(comparison, figures, said_by(error))
    rows = {text: row for row, text in enumerate(pairs.texts)}
    first, second = [rows[text] for text in pairs.first], [rows[text] for text in pairs.second]
    score, exact = (similarity_score(side[first], side[second], pairs.scores) for side in (vectors, truth))
    figures |= {"spearman": score, "spearman_truth": exact, "spearman_change": score - exact}
    return SearchCost(comparison, figures)


def _vectors_of(lab: Lab, capture: Capture, texts: list[Input]) -> np.ndarray:
    if capture.inputs == texts:
        return capture.vectors
    if capture.spec.is_live:
        return lab.bench.capture(capture.spec, texts).vectors
    rows = {text: row for row, text in enumerate(capture.inputs)}
    if not rows.keys() >= set(texts):
        raise InputError(say("it holds no vectors for the pairs."))
    return capture.vectors[[rows[text] for text in texts]]


def between_two(comparisons: Sequence[VectorComparison]) -> Sentence:
    """With exactly two engines, the question is usually whether an upgrade changed the vectors. Else empty."""
    if len(comparisons) != 2 or comparisons[0].is_pair:
        return Sentence()
    first, second = (comparison.vectors for comparison in comparisons)
    one, other = told_apart([comparison.spec for comparison in comparisons])
    names = say("{} and {}", one.capitalized_name, other.name)
    if first.shape != second.shape:
        return say("{} return vectors of different widths.", names)
    differs = (first != second) & ~(np.isnan(first) & np.isnan(second))
    if not differs.any():
        return say("{} give the same bits for every text.", names)
    return say(
        "{names} differ on {changed} of {texts}, by up to {error} (cosine {cosine}).",
        names=names,
        changed=int(differs.any(1).sum()),
        texts=count(len(first), "text"),
        error=size(largest(relative_error(first, second))),
        cosine=cosine(1 - largest(cosine_gap(first, second))),
    )


def wrong_side(diagnoses: Sequence[Analysis]) -> Sentence:
    """People blame the new engine. This says so if their Hugging Face code is what differs from the model's files."""
    wrong: list[Sentence] = []
    right: list[Sentence] = []
    for diagnosis, spec in zip(diagnoses, told_apart([diagnosis.spec for diagnosis in diagnoses])):
        if spec.engine.is_hugging_face and diagnosis.verdict == "defect":
            wrong.append(spec.name)
        if not spec.engine.is_hugging_face and diagnosis.verdict in HEALTHY:
            right.append(spec.name if right else spec.capitalized_name)
    if not (wrong and right and diagnoses[0].reference.model.declares_pooling):
        return Sentence()
    return say(
        "{} follows the model's declared configuration and the Hugging Face side ({}) does not: fix that side.",
        listing(right),
        listing(wrong),
    )


def pairs_and_engines(results: Sequence[Measurement]) -> tuple[list[Any], list[Any]]:
    """The comparisons of two engines, and what was measured about each engine against the reference."""
    engines = {side.subject: side for result in results for side in result.by_engine}
    return [result for result in results if result.is_pair], list(engines.values())
