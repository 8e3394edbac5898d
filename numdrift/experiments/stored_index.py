"""Can stored vectors stay, now that queries come from another engine? Everything here is computed from vectors."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from numdrift.engines.reference import NoReference, Reference
from numdrift.measure.errors import is_broken, norms, unit
from numdrift.measure.retrieval import Overlap, overlap
from numdrift.measure.scale import USUAL_IN_VECTORS, usual_between, wide_limits
from numdrift.measure.verdict import largest, median
from numdrift.outputs.measurement import Measurement
from numdrift.outputs.pairs.vectors import VectorPair, compare_engines
from numdrift.protocol.capture import Capture
from numdrift.records.results import HEALTHY, Finding, Verdict
from numdrift.records.wording import cosine, count, excerpt, size

# A vector this far off is wrong in any dtype, however few searches it has spoilt so far.
GROSS = wide_limits("bfloat16").defect * usual_between(USUAL_IN_VECTORS, "bfloat16", "bfloat16")
DOCUMENTS_PER_HIT = 5  # at least, or any index would return the same few documents
UNIT_LENGTH = 0.02  # from 1, which half precision reaches
EXAMPLES = 10


class View(NamedTuple):
    """Some of the queries, and the rows of the documents that they search."""

    queries: np.ndarray
    rows: np.ndarray


class Search(NamedTuple):
    view: View
    overlap: Overlap


@dataclass(frozen=True, eq=False, repr=False)
class IndexCheck(Measurement):
    """`advice` is "keep", "normalize" or "re-index". `table` has a row for each index that was searched."""

    capture: Capture  # the new engine's vectors for some or all of the documents
    stored: Capture  # for the same documents
    queries: Capture
    views: list[View]
    reference: Reference
    documents: int  # in the whole index
    broken: int  # of its vectors
    top_k: int
    min_overlap: float
    which_side: str = ""  # what the reference says

    keeps_capture = False

    @property
    def k(self) -> int:
        return max(1, min(self.top_k, min(len(view.rows) for view in self.views) // DOCUMENTS_PER_HIT))

    @property
    def same_width(self) -> bool:
        return self.stored.vectors.shape == self.capture.vectors.shape

    @cached_property
    def searches(self) -> dict[str, Search]:
        """By index, in the view where it does worse. In the mixed index, every other document is embedded anew."""
        if not self.same_width:
            return {}
        stored, fresh = self.stored.vectors, self.capture.vectors
        mixed = np.where(np.arange(len(fresh))[:, None] % 2, fresh, stored)
        found = {}
        for name, index in {"old": stored, "mixed": mixed}.items():
            searches = [
                Search(view, overlap(self.queries.vectors[view.queries], index[view.rows], fresh[view.rows], self.k))
                for view in self.views
            ]
            found[name] = min(searches, key=lambda search: search.overlap.share)
        return found

    @cached_property
    def pair(self) -> VectorPair:
        """The vectors themselves, without the broken ones. Stored ones of unknown dtype may be as coarse as any."""
        rows = np.flatnonzero(~is_broken(self.stored.vectors)).tolist() or [0]
        one, other = (only_rows(side, rows) for side in (self.capture, self.stored))
        reference = NoReference(self.reference.model, self.reference.recipe)
        pair = compare_engines(reference, one, other)
        if pair.verdict in HEALTHY or other.settings.get("dtype"):
            return pair
        return compare_engines(reference, one, replace(other, settings={**other.settings, "dtype": "bfloat16"}))

    @cached_property
    def fits(self) -> bool:
        """Within rounding the search must not be surely worse. Beyond it, the search must surely be as good."""
        if not self.same_width:
            return False
        lows, highs = zip(*(search.overlap.interval for search in self.searches.values()))
        if self.pair.verdict in HEALTHY:
            is_stated = self.pair.same_bits or self.pair.tolerance or self.stored.settings.get("dtype")
            return bool(is_stated and not self.broken) or min(highs) >= self.min_overlap
        return not self.pair.tolerance and largest(self.pair.errors) <= GROSS and min(lows) >= self.min_overlap

    @cached_property
    def normalized(self) -> IndexCheck:
        capture, stored = (replace(side, vectors=unit(side.vectors)) for side in (self.capture, self.stored))
        return replace(self, capture=capture, stored=stored)

    @property
    def advice(self) -> str:
        if self.fits:
            return "keep"
        stretch = largest(np.abs(norms(self.pair.truth) / norms(self.pair.vectors) - 1))
        return "normalize" if self.normalized.fits and stretch > median(self.normalized.pair.errors) else "re-index"

    @property
    def all_searches(self) -> dict[str, Search]:
        others = {} if self.fits else self.normalized.searches
        return self.searches | {f"{name}, normalized": search for name, search in others.items()}

    @property
    def table(self) -> pd.DataFrame:
        rows = {
            name: (found.share, *found.interval, int(found.best_changed.sum()), len(view.queries), len(view.rows))
            for name, (view, found) in self.all_searches.items()
        }
        columns = ["overlap", "low", "high", "best_hits_changed", "queries", "documents"]
        return pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis("index")

    @property
    def examples(self) -> pd.DataFrame:
        """Queries whose best hit changes, those first that keep the fewest of their other hits."""
        rows = []
        for name, (view, found) in self.searches.items():
            changed = sorted(np.flatnonzero(found.best_changed), key=lambda query: found.kept[query].sum())
            for query in changed[:EXAMPLES]:
                hits = [self.capture.texts[view.rows[side[query, 0]]] for side in (found.expected, found.found)]
                rows.append([name, *(excerpt(text, 120) for text in (self.queries.texts[view.queries[query]], *hits))])
        return pd.DataFrame(rows, columns=["index", "query", "best hit when fresh", "best hit in this index"])

    def _about_search(self) -> list[str]:
        if not self.same_width:
            old_width, width = (side.vectors.shape[1] for side in (self.stored, self.capture))
            return [f"They have {old_width} dimensions, and the engine's have {width}."]
        old, mixed = (self.searches[name].overlap for name in ("old", "mixed"))
        (low, high), changed = old.interval, int(old.best_changed.sum())
        return [
            f"The engine's queries find {old.share:.1%} of a fresh index's top {self.k} in the old one (95% interval"
            f" {low:.1%} to {high:.1%}), and {changed:,} of {count(len(old.kept), 'best hit')} change.",
            f"With half of the documents embedded anew they find {mixed.share:.1%}.",
        ]

    def _about_vectors(self) -> list[str]:
        pair = self.pair
        if not self.same_width or pair.broken.all():
            return []
        if self.advice == "normalize":
            lengths = norms(pair.truth) / norms(pair.vectors)
            factor = " to ".join(dict.fromkeys(f"{value:.3g}" for value in (lengths.min(), lengths.max())))
            sentences = [f"The stored vectors point the right way, and are {factor} times as long as the engine's."]
            if largest(np.abs(norms(pair.vectors) - 1)) <= UNIT_LENGTH:
                return [*sentences, "Divide each by its length."]
            return [*sentences, "Divide the engine's vectors by their lengths too. Search then ranks by cosine."]
        if pair.same_bits:
            return ["The stored vectors have the same bits as the engine's."]
        extent = f"by up to {size(largest(pair.errors))} (cosine {cosine(1 - largest(pair.gaps))})"
        if pair.verdict in HEALTHY:
            limit = "your tolerance" if pair.tolerance else f"what is usual for {pair.precision} rounding"
            return [f"The stored vectors differ from the engine's {extent}, which is within {limit}."]
        ending = ", but too little for this search to show it" if self.fits else ""
        sentences = [f"The stored vectors differ from the engine's {extent}, which is more than rounding{ending}."]
        if not self.fits and largest(pair.errors) <= GROSS and self.table["high"].iloc[:2].min() >= self.min_overlap:
            sentences.append("With more queries, the overlap might prove high enough to keep them.")
        return sentences

    def _findings(self) -> list[Finding]:
        advice = self.advice
        start = {
            "keep": "Keep the stored vectors.",
            "normalize": "Normalize the stored vectors.",
            "re-index": "Re-index, since the stored vectors do not fit this engine.",
        }
        sentences = [start[advice], *self._about_search(), *self._about_vectors(), self.which_side]
        if self.broken:
            sentences.append(f"{count(self.broken, 'stored vector is', 'stored vectors are')} NaN, infinite or zero.")
        if len(self.capture.texts) < self.documents:
            sentences.append(f"This rests on {len(self.capture.texts):,} of the {self.documents:,} documents.")
            sentences += ["In the whole index the overlap may be lower still."] * (advice == "re-index")
        metrics: dict[str, Any] = {"advice": advice, "top_k": self.k, "min_overlap": self.min_overlap}
        metrics |= {
            "documents": self.documents,
            "embedded": len(self.capture.texts),
            "queries": len(self.queries.texts),
        }
        for name, (_, found) in self.searches.items():
            prefix = "" if name == "old" else f"{name}_"
            metrics |= {f"{prefix}overlap": found.share, f"{prefix}overlap_interval": list(found.interval)}
            metrics[f"{prefix}best_hits_changed"] = int(found.best_changed.sum())
        metrics |= {"max_error": largest(self.pair.errors), "median_error": median(self.pair.errors)}
        verdict: Verdict = "defect" if not self.fits else "identical" if self.pair.same_bits else "rounding"
        return [Finding(self.subject, verdict, " ".join(filter(None, sentences)), None, metrics)]

    @property
    def notes(self) -> list[str]:
        """A result that passes is not described at the end of a run, and here it is the answer."""
        return [f"For {self.subject}: {self.finding.summary}"] * self.fits

    @property
    def warnings(self) -> list[str]:
        return [f"Embed the documents again whose stored vectors are broken ({self.broken:,})."] * bool(self.broken)


def only_rows(capture: Capture, rows: Any) -> Capture:
    texts = [capture.texts[row] for row in rows]
    return replace(capture, vectors=capture.vectors[rows], texts=texts, token_ids=None, schedule=None, path=None)
