"""Can stored vectors stay, now that queries come from another engine? Everything here is computed from vectors."""

from __future__ import annotations

import math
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
from numdrift.records.wording import cosine, count, excerpt, listing, size

# A vector this far off is wrong in any dtype, however few searches it has spoilt so far.
GROSS = wide_limits("bfloat16").defect * usual_between(USUAL_IN_VECTORS, "bfloat16", "bfloat16")
DOCUMENTS_PER_HIT = 5  # at least, or any index would return the same few documents
UNIT_LENGTH = 0.02  # from 1, which half precision reaches
EXAMPLES = 10
VERDICTS: dict[str, Verdict] = {
    "keep": "rounding",
    "undecided": "inconclusive",
    "normalize": "defect",
    "re-index": "defect",
}


class View(NamedTuple):
    """Some of the queries, and the rows of the documents that they search."""

    queries: np.ndarray
    rows: np.ndarray


class IndexSearch(NamedTuple):
    view: View
    overlap: Overlap


@dataclass(frozen=True, eq=False, repr=False)
class IndexCheck(Measurement):
    """`advice` is "keep", "normalize", "re-index" or "undecided". `table` has a row for each searched index."""

    capture: Capture  # the new engine's vectors for some or all of the documents
    stored: Capture  # for the same documents
    queries: Capture
    views: list[View]
    reference: Reference
    broken: list[int]  # the rows of the whole index whose vectors are NaN, infinite or zero
    documents: int  # in the whole index
    given_queries: int
    top_k: int
    min_overlap: float
    which_side: str = ""  # what the reference says

    keeps_capture = False
    is_in_doubt = False  # its verdict does not rest on the reference

    @property
    def k(self) -> int:
        return max(1, min(self.top_k, min(len(view.rows) for view in self.views) // DOCUMENTS_PER_HIT))

    @property
    def same_width(self) -> bool:
        return self.stored.vectors.shape == self.capture.vectors.shape

    @property
    def is_sampled(self) -> bool:
        return len(self.capture.inputs) < self.documents

    @property
    def hidden_share(self) -> float:
        """Of wrong rows, the share that the random part of the sample, which is the last view, misses 1 time in 20."""
        return 1 - 0.05 ** (1 / max(1, len(self.views[-1].rows)))

    @cached_property
    def searches(self) -> dict[str, IndexSearch]:
        """By index. The view with the most queries counts, unless another surely falls short.

        In the mixed index, every other document is embedded anew.
        """
        if not self.same_width:
            return {}
        stored, fresh = self.stored.vectors, self.capture.vectors
        mixed = np.where(np.arange(len(fresh))[:, None] % 2, fresh, stored)
        found = {}
        for name, index in {"old": stored, "mixed": mixed}.items():
            searches = [
                IndexSearch(
                    view, overlap(self.queries.vectors[view.queries], index[view.rows], fresh[view.rows], self.k)
                )
                for view in self.views
            ]
            short = [search for search in searches if search.overlap.interval[1] < self.min_overlap]
            worst = min(short, key=lambda search: search.overlap.share, default=None)
            found[name] = worst or max(searches, key=lambda search: len(search.view.queries))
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
        """Within rounding the search must not be surely worse. Beyond it, the whole index must surely be as good."""
        if not self.same_width:
            return False
        lows, highs = zip(*(search.overlap.interval for search in self.searches.values()))
        if self.pair.verdict in HEALTHY:
            is_stated = self.pair.same_bits or self.pair.tolerance or self.stored.settings.get("dtype")
            return bool(is_stated) or min(highs) >= self.min_overlap
        return self.might_fit and not self.is_sampled and min(lows) >= self.min_overlap

    @property
    def might_fit(self) -> bool:
        """Whether the difference is small, and no search was surely worse. A sample overstates the overlap."""
        if not self.same_width or self.pair.tolerance or not largest(self.pair.errors) <= GROSS:
            return False
        return min(search.overlap.interval[1] for search in self.searches.values()) >= self.min_overlap

    @cached_property
    def normalized(self) -> IndexCheck:
        capture, stored = (replace(side, vectors=unit(side.vectors)) for side in (self.capture, self.stored))
        return replace(self, capture=capture, stored=stored)

    @cached_property
    def mended(self) -> IndexCheck:
        """As it would be once the broken vectors are embedded anew."""
        is_lost = is_broken(self.stored.vectors)[:, None]
        if not (self.same_width and is_lost.any()) or is_lost.all():
            return self
        vectors = np.where(is_lost, self.capture.vectors, self.stored.vectors)
        return replace(self, stored=replace(self.stored, vectors=vectors))

    @property
    def advice_for_the_sound(self) -> str:
        """For the stored vectors that are not broken."""
        check = self.mended
        if check.fits:
            return "keep"
        stretch = largest(np.abs(norms(self.pair.truth) / norms(self.pair.vectors) - 1))
        if check.normalized.fits and stretch > median(self.normalized.pair.errors):
            return "normalize"
        return "undecided" if check.might_fit and self.is_sampled else "re-index"

    @property
    def advice(self) -> str:
        return "re-index" if self.broken else self.advice_for_the_sound

    @property
    def all_searches(self) -> dict[str, IndexSearch]:
        others = {} if self.mended.fits else self.normalized.searches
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
                hits = [self.capture.inputs[view.rows[side[query, 0]]] for side in (found.expected, found.found)]
                rows.append(
                    [name, *(excerpt(text.text, 120) for text in (self.queries.inputs[view.queries[query]], *hits))]
                )
        return pd.DataFrame(rows, columns=["index", "query", "best hit when fresh", "best hit in this index"])

    def _about_search(self) -> list[str]:
        if not self.same_width:
            old_width, width = (side.vectors.shape[1] for side in (self.stored, self.capture))
            return [f"They have {old_width} dimensions, and the engine's have {width}."]
        old, mixed = (self.searches[name].overlap for name in ("old", "mixed"))
        (low, high), changed = old.interval, int(old.best_changed.sum())
        searched, queries = len(old.kept), "The engine's queries"
        if searched < self.given_queries:
            queries = f"{searched:,} of the {self.given_queries:,} queries"
        return [
            f"{queries} find {old.share:.1%} of a fresh index's top {self.k} in the old one (95% interval"
            f" {low:.1%} to {high:.1%}), and {changed:,} of {count(searched, 'best hit')} change.",
            f"With half of the documents embedded anew they find {mixed.share:.1%}.",
        ]

    def _about_vectors(self) -> list[str]:
        pair = self.pair
        if not self.same_width or pair.broken.all():
            return []
        advice, which = self.advice_for_the_sound, "The other stored vectors" if self.broken else "The stored vectors"
        if self.is_sampled:
            which = f"The {len(pair.errors):,} sampled vectors that were compared"
        if advice == "normalize":
            lengths = norms(pair.truth) / norms(pair.vectors)
            factor = " to ".join(dict.fromkeys(f"{value:.3g}" for value in (lengths.min(), lengths.max())))
            sentences = [f"{which} point the right way, and are {factor} times as long as the engine's."]
            if largest(np.abs(norms(pair.vectors) - 1)) <= UNIT_LENGTH:
                return [*sentences, "Divide each by its length."]
            return [*sentences, "Divide the engine's vectors by their lengths too. Search then ranks by cosine."]
        if pair.same_bits:
            return [f"{which} have the same bits as the engine's."]
        extent = f"by up to {size(largest(pair.errors))} (cosine {cosine(1 - largest(pair.gaps))})"
        if pair.verdict in HEALTHY:
            limit = "your tolerance" if pair.tolerance else f"what is usual for {pair.precision} rounding"
            return [f"{which} differ from the engine's {extent}, which is within {limit}."]
        ending = ", but too little for this search to show it" if advice == "keep" else ""
        sentences = [f"{which} differ from the engine's {extent}, which is more than rounding{ending}."]
        if advice == "re-index" and self.mended.might_fit:
            sentences.append("With more queries, the overlap might prove high enough to keep them.")
        return sentences

    def _opening(self) -> str:
        if self.broken:
            lost = count(len(self.broken), "stored vector is", "stored vectors are")
            what = "Embed those documents again" if self.advice_for_the_sound == "keep" else "Re-index"
            return f"{lost} NaN, infinite or zero (rows, from 0: {listing(self.broken)}). {what}."
        return {
            "keep": "Keep the stored vectors.",
            "normalize": "Normalize the stored vectors.",
            "re-index": "Re-index, since the stored vectors do not fit this engine.",
            "undecided": "A sample of the documents cannot show that the stored vectors may stay.",
        }[self.advice]

    def _about_sample(self) -> list[str]:
        if not self.is_sampled:
            return []
        sentences = [f"This rests on {len(self.capture.inputs):,} of the {self.documents:,} documents."]
        if self.same_width and not self.pair.same_bits:
            sentences.append("In the whole index the overlap may be lower.")
        if self.advice_for_the_sound in ("keep", "normalize"):
            share = math.ceil(10_000 * self.hidden_share) / 100
            sentences.append(
                f"Up to {share:g}% of the rows could be wrong unseen (95% confidence). Raise `most_texts` to compare"
                f" more, or set it to {self.documents} for all."
            )
        if self.advice == "undecided":
            sentences.append(f"Re-index, or set `most_texts` to {self.documents} to search the whole index.")
        return sentences

    def _findings(self) -> list[Finding]:
        advice = self.advice
        sentences = [self._opening(), *self._about_search(), *self._about_vectors(), self.which_side]
        sentences += self._about_sample()
        metrics: dict[str, Any] = {"advice": advice, "top_k": self.k, "min_overlap": self.min_overlap}
        metrics |= {
            "documents": self.documents,
            "embedded": len(self.capture.inputs),
            "queries": len(self.queries.inputs),
            "broken_vectors": len(self.broken),
        }
        for name, (_, found) in self.searches.items():
            prefix = "" if name == "old" else f"{name}_"
            metrics |= {f"{prefix}overlap": found.share, f"{prefix}overlap_interval": list(found.interval)}
            metrics[f"{prefix}best_hits_changed"] = int(found.best_changed.sum())
        metrics |= {"max_error": largest(self.pair.errors), "median_error": median(self.pair.errors)}
        is_identical = advice == "keep" and self.pair.same_bits and not self.is_sampled
        verdict = "identical" if is_identical else VERDICTS[advice]
        return [Finding(self.subject, verdict, " ".join(filter(None, sentences)), None, metrics)]

    @property
    def notes(self) -> list[str]:
        """A result that passes is not described at the end of a run, and here it is the answer."""
        return [f"For {self.subject}: {self.finding.summary}"] if self.advice == "keep" else []


def only_rows(capture: Capture, rows: Any) -> Capture:
    texts = [capture.inputs[row] for row in rows]
    return replace(capture, vectors=capture.vectors[rows], inputs=texts, token_ids=None, schedule=None, path=None)
