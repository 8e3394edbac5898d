"""What an engine's error costs in search, and whether two engines differ from each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from numdrift.inputs.pairs import Pairs
from numdrift.lab import Lab
from numdrift.measure.cost import neighbour_changes, similarity_score
from numdrift.measure.errors import cosine_gap, relative_error
from numdrift.measure.verdict import largest
from numdrift.outputs.embeddings.comparison import Analysis, Comparison
from numdrift.outputs.embeddings.sentences import names_neighbours
from numdrift.outputs.measurement import Measurement
from numdrift.outputs.pairs.vectors import VectorPair
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Input, as_inputs
from numdrift.records.errors import ENGINE_FAILURES, InputError
from numdrift.records.results import Finding, unjudged
from numdrift.records.wording import cosine, count, size


@dataclass(frozen=True, eq=False, repr=False)
class SearchCost(Analysis):
    """A comparison, with how many nearest neighbours change and, given scored pairs, how the Spearman score does."""

    comparison: Comparison
    figures: dict[str, float]
    unscored: str = ""  # why the pairs have no score

    @property
    def warnings(self) -> list[str]:
        return self.comparison.warnings

    def _findings(self) -> list[Finding]:
        figures, (found, *others) = self.figures, self.comparison.findings
        sentences = [found.summary]
        gap = self.comparison.between if isinstance(self.comparison, VectorPair) else self.comparison
        if "nearest_changed" in figures and not names_neighbours(gap):
            sentences.append(
                f"{figures['nearest_changed']} of {figures['neighbour_queries']} nearest neighbours change."
            )
        if "spearman" in figures:
            sentences.append(
                f"The Spearman score goes from {figures['spearman_truth']:.4f} to {figures['spearman']:.4f}."
            )
        if self.unscored:
            others.append(unjudged(f"{self.subject} / pairs", f"It has no Spearman score: {self.unscored}"))
        return [replace(found, summary=" ".join(sentences), metrics=found.metrics | figures), *others]


def search_cost(lab: Lab, comparison: Comparison, pairs: Pairs | None = None, seed: int = 0) -> SearchCost:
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
        return SearchCost(comparison, figures, str(error))
    rows = {text: row for row, text in enumerate(pairs.texts)}
    first, second = [rows[text] for text in pairs.first], [rows[text] for text in pairs.second]
    score, exact = (similarity_score(side[first], side[second], pairs.scores) for side in (vectors, truth))
    return SearchCost(
        comparison, figures | {"spearman": score, "spearman_truth": exact, "spearman_change": score - exact}
    )


def _vectors_of(lab: Lab, capture: Capture, texts: list[Input]) -> np.ndarray:
    if capture.inputs == texts:
        return capture.vectors
    if capture.spec.is_live:
        return lab.bench.capture(capture.spec, texts).vectors
    rows = {text: row for row, text in enumerate(capture.inputs)}
    if not rows.keys() >= set(texts):
        raise InputError("it holds no vectors for the pairs.")
    return capture.vectors[[rows[text] for text in texts]]


def between_two(comparisons: Sequence[Comparison]) -> str:
    """With exactly two engines, the question is usually whether an upgrade changed the vectors."""
    if len(comparisons) != 2 or comparisons[0].is_pair:
        return ""
    first, second = (comparison.vectors for comparison in comparisons)
    names = " and ".join(comparison.subject for comparison in comparisons)
    if first.shape != second.shape:
        return f"{names} return vectors of different widths."
    changed = int(((first != second) & ~(np.isnan(first) & np.isnan(second))).any(1).sum())
    if not changed:
        return f"{names} give the same bits for every text."
    gap, lowest = size(largest(relative_error(first, second))), cosine(1 - largest(cosine_gap(first, second)))
    return f"{names} differ on {changed} of {count(len(first), 'text')}, by up to {gap} (cosine {lowest})."


def pairs_and_engines(results: Sequence[Measurement]) -> tuple[list[Any], list[Any]]:
    """The comparisons of two engines, and what was measured about each engine against the reference."""
    engines = {side.subject: side for result in results for side in result.by_engine}
    return [result for result in results if result.is_pair], list(engines.values())
