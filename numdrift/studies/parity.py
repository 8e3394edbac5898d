"""01_embedding_parity: how far is each engine from the truth, by batch position and dtype?"""

from __future__ import annotations

import itertools

import numpy as np
import pandas as pd

from numdrift.inputs.pairs import Pairs, read_pairs
from numdrift.inputs.parameters import EmbeddingParameters, Text
from numdrift.measure.cost import neighbour_changes, similarity_score
from numdrift.measure.errors import cosine_gap, is_broken, relative_error
from numdrift.measure.verdict import largest
from numdrift.records.results import Finding
from numdrift.records.spec import EngineSpec
from numdrift.records.wording import cosine, count, excerpt, progress, size
from numdrift.studies.embedding import EmbeddingStudy
from numdrift.studies.judging import Measured, compare, finding_of
from numdrift.studies.study import ENGINE_FAILURES, table_of

TRUTH = "truth"
PER_TEXT = ("subject", "row", "tokens", "step", "offset", "cosine", "error", "floor", "noise_ratio", "broken")


class ParityParameters(EmbeddingParameters):
    pairs: Text = ""


class Parity(EmbeddingStudy[ParityParameters]):
    name = "embedding_parity"
    default_kinds = ("vllm", "hf", "st")

    def __init__(self, parameters: ParityParameters) -> None:
        self.pairs = read_pairs(parameters.pairs) if parameters.pairs else None
        super().__init__(parameters)
        if self.pairs:
            self.result.notes += self.pairs.notes
            self.result.notes += self.lab.check(self.specs, self.pairs.texts, "pairs' sentences")
        self.measured: list[Measured] = []

    def measure(self) -> pd.DataFrame:
        """Run the truth, then each engine with its floor. Returns a row per engine and text."""
        self.start_over()
        self.measured = []
        progress(f"reference: embedding {count(len(self.texts), 'text')} in float64")
        truth = self.lab.reference.truth(self.texts)
        for spec in self.specs:
            try:
                capture = self.lab.capture(spec, self.texts)
                # Asked for before the floor, which on a GPU needs the engine's memory.
                pair_vectors = self._embed_pairs(spec)
                comparison = compare(self.lab.reference, spec, capture)
            except ENGINE_FAILURES as error:
                self.record_failure(spec, error)
                continue
            finding = finding_of(spec.subject, capture, comparison)
            finding.metrics.update(neighbour_changes(capture.vectors, truth, self.parameters.seed))
            if self.pairs and pair_vectors is not None:
                finding.metrics.update(self._score_change(self.pairs, pair_vectors))
            finding.summary += _cost_sentence(finding)
            self.measured.append(Measured(spec, capture, comparison, finding))
            self.record_engine(spec, capture)
            self.record_measured(self.measured[-1])
        if len(self.measured) == 2:
            self.note(_between(*self.measured))
            self.save()
        return self.per_text()

    def _embed_pairs(self, spec: EngineSpec) -> np.ndarray | None:
        if not self.pairs:
            return None
        if spec.is_live:
            try:
                return self.lab.capture(spec, self.pairs.texts).vectors
            except ENGINE_FAILURES as error:
                self.result.notes.append(f"{spec.subject} has no Spearman score: {error}")
                return None
        rows = {text: row for row, text in enumerate(self.texts)}
        if not rows.keys() >= set(self.pairs.texts):
            self.result.notes.append(f"{spec.subject} has no Spearman score: it holds no vectors for the pairs.")
            return None
        return self.lab.capture(spec, self.texts).vectors[[rows[text] for text in self.pairs.texts]]

    def _score_change(self, pairs: Pairs, vectors: np.ndarray) -> dict[str, float]:
        rows = {text: row for row, text in enumerate(pairs.texts)}
        first, second = [rows[text] for text in pairs.first], [rows[text] for text in pairs.second]
        truth = self.lab.reference.truth(pairs.texts)
        score, exact = (similarity_score(v[first], v[second], pairs.scores) for v in (vectors, truth))
        return {"spearman": score, "spearman_truth": exact, "spearman_change": score - exact}

    def per_text(self) -> pd.DataFrame:
        lengths = self.lab.reference.lengths(self.texts)
        frames = []
        for engine in self.measured:
            capture, comparison = engine.capture, engine.comparison
            place = (capture.per_text("step"), capture.per_text("offset"))
            distance = (1 - comparison.gaps, comparison.errors, comparison.floor, comparison.ratios, comparison.broken)
            columns = (engine.spec.subject, np.arange(len(lengths)), lengths, *place, *distance)
            frames.append(pd.DataFrame(dict(zip(PER_TEXT, columns))))
        return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=PER_TEXT)

    def worst_texts(self, number: int = 10) -> pd.DataFrame:
        worst = self.per_text().sort_values(["broken", "noise_ratio"], ascending=False, kind="stable").head(number)
        return worst.assign(text=[excerpt(self.texts[row]) for row in worst["row"]]).reset_index(drop=True)

    def agreement(self) -> pd.DataFrame:
        """1 − cosine of the worst text, for each pair of engines. NaN where they cannot be compared."""
        vectors = {TRUTH: self.lab.reference.truth(self.texts)}
        vectors |= {engine.spec.subject: engine.capture.vectors for engine in self.measured}
        table = pd.DataFrame(np.nan, index=list(vectors), columns=list(vectors))
        for (one, first), (other, second) in itertools.combinations_with_replacement(vectors.items(), 2):
            if first.shape == second.shape and not (is_broken(first) | is_broken(second)).any():
                table.loc[one, other] = table.loc[other, one] = largest(cosine_gap(first, second))
        return table

    def costs(self) -> pd.DataFrame:
        scores = ("spearman", "spearman_change") if self.pairs else ()
        return table_of(self.result.findings, "noise_ratio", "nearest_changed", "neighbours_kept", *scores)

    def settings(self) -> pd.DataFrame:
        return pd.DataFrame({engine.spec.subject: engine.capture.settings for engine in self.measured}).T


def _between(one: Measured, other: Measured) -> str:
    """With two engines, the question is usually whether an upgrade changed the vectors."""
    first, second = one.capture.vectors, other.capture.vectors
    names = f"{one.spec.subject} and {other.spec.subject}"
    if first.shape != second.shape:
        return f"{names} return vectors of different widths."
    changed = int(((first != second) & ~(np.isnan(first) & np.isnan(second))).any(1).sum())
    if not changed:
        return f"{names} give the same bits for every text."
    gap, lowest = size(largest(relative_error(first, second))), cosine(1 - largest(cosine_gap(first, second)))
    return f"{names} differ on {changed} of {count(len(first), 'text')}, by up to {gap} (cosine {lowest})."


def _cost_sentence(finding: Finding) -> str:
    metrics, costs = finding.metrics, []
    if "nearest_changed" in metrics:
        costs.append(f"{metrics['nearest_changed']} of {metrics['neighbour_queries']} nearest neighbours change")
    if "spearman" in metrics:
        costs.append(f"Spearman goes from {metrics['spearman_truth']:.4f} to {metrics['spearman']:.4f}")
    return f" Cost: {'; '.join(costs)}." if costs else ""
