"""Can stored vectors stay, now that queries come from another engine? Everything here is computed from vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from numdrift.compare.measurement import Measurement
from numdrift.compare.vectors.comparison import VectorComparison
from numdrift.compare.vectors.judging import compare_engines
from numdrift.engines.reference import NoReference, Reference
from numdrift.measure.errors import is_broken, norms, unit
from numdrift.measure.retrieval import Overlap, overlap
from numdrift.measure.scale import USUAL_IN_VECTORS, usual_between, wide_limits
from numdrift.measure.verdict import largest, median
from numdrift.protocol.capture import Capture
from numdrift.records.results import HEALTHY, Finding, Verdict
from numdrift.records.sentences import Public, Sentence, paragraph, say
from numdrift.records.wording import cosine, count, excerpt, listing, size

# A vector this far off is wrong in any dtype, however few searches it has spoilt so far.
GROSS = wide_limits("bfloat16").defect * usual_between(USUAL_IN_VECTORS, "bfloat16", "bfloat16")
DOCUMENTS_PER_HIT = 5  # at least, or any index would return the same few documents
UNIT_LENGTH = 0.02  # how far from 1 the length of a normalized vector may be, in half precision
EXAMPLES = 10
VERDICTS: dict[str, Verdict] = {
    "keep": "rounding",
    "undecided": "inconclusive",
    "normalize": "defect",
    "re-index": "defect",
}
ADVICE_IN_WORDS = {
    "keep": say("Keep the stored vectors."),
    "undecided": say("A sample of the documents cannot show that the stored vectors may stay."),
    "normalize": say("Normalize the stored vectors."),
    "re-index": say("Re-index, since the stored vectors do not fit this engine."),
}


class IndexView(NamedTuple):
    """Some of the queries, and the rows of the documents that they search."""

    queries: np.ndarray
    rows: np.ndarray


class IndexSearch(NamedTuple):
    view: IndexView
    overlap: Overlap


@dataclass(frozen=True, eq=False, repr=False)
class IndexCheck(Measurement):
    """`advice` is "keep", "normalize", "re-index" or "undecided". `table` has a row for each searched index."""

    capture: Capture  # the new engine's vectors for some or all of the documents
    stored: Capture  # for the same documents
    queries: Capture
    views: list[IndexView]
    reference: Reference
    broken: list[int]  # the rows of the whole index whose vectors are NaN, infinite or zero
    documents: int  # in the whole index
    given_queries: int
    top_k: int
    min_overlap: float
    which_side: Sentence | None = None  # what the reference says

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
        """The largest share of wrong rows that the random sample (the last view) could miss, at 95% confidence."""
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
    def pair(self) -> VectorComparison:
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
        """Whether the stored vectors may stay as they are.

        Vectors within rounding error may, unless their dtype is a guess and a search is surely worse. Others may only
        if a search of the whole index is surely good enough.
        """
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
        if not self.same_width or self.pair.tolerance or not self.pair.max_error <= GROSS:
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
    def advice_for_unbroken(self) -> str:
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
        return "re-index" if self.broken else self.advice_for_unbroken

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
                asked = self.queries.inputs[view.queries[query]]
                rows.append([name, *(excerpt(each.text, 120) for each in (asked, *hits))])
        return pd.DataFrame(rows, columns=["index", "query", "best hit when fresh", "best hit in this index"])

    def _about_search(self) -> Sentence:
        if not self.same_width:
            old_width, width = (side.vectors.shape[1] for side in (self.stored, self.capture))
            return say("They have {} dimensions, and the engine's have {}.", old_width, width)
        old, mixed = (self.searches[name].overlap for name in ("old", "mixed"))
        searched = len(old.kept)
        queries = say("The engine's queries")
        if searched < self.given_queries:
            queries = say("{:,} of the {:,} queries", searched, self.given_queries)
        return say(
            "{queries} find {share:.1%} of a fresh index's top {k} in the old one (95% interval {low:.1%} to"
            " {high:.1%}), and {changed:,} of {hits} change. With half of the documents embedded anew they find"
            " {mixed:.1%}.",
            queries=queries,
            share=old.share,
            k=self.k,
            low=old.interval[0],
            high=old.interval[1],
            changed=int(old.best_changed.sum()),
            hits=count(searched, "best hit"),
            mixed=mixed.share,
        )

    def _about_vectors(self) -> Sentence | None:
        pair, advice = self.pair, self.advice_for_unbroken
        if not self.same_width or pair.broken.all():
            return None
        if self.is_sampled:
            vectors = say("The {:,} sampled vectors that were compared", len(pair.errors))
        elif self.broken:
            vectors = say("The other stored vectors")
        else:
            vectors = say("The stored vectors")
        if advice == "normalize":
            return self._about_lengths(vectors)
        if pair.same_bits:
            return say("{} have the same bits as the engine's.", vectors)
        error, lowest = size(pair.max_error), cosine(1 - largest(pair.gaps))
        differ = say("{} differ from the engine's by up to {} (cosine {})", vectors, error, lowest)
        if pair.verdict in HEALTHY and pair.tolerance:
            return say("{}, which is within your tolerance.", differ)
        if pair.verdict in HEALTHY:
            return say("{}, which is within what is usual for {} rounding.", differ, Public(pair.precision))
        if advice == "keep":
            return say("{}, which is more than rounding, but too little for this search to show it.", differ)
        said = say("{}, which is more than rounding.", differ)
        if advice == "re-index" and self.mended.might_fit:
            return paragraph(said, say("With more queries, the overlap might prove high enough to keep them."))
        return said

    def _about_lengths(self, vectors: Sentence) -> Sentence:
        stored, fresh = norms(self.pair.truth), norms(self.pair.vectors)
        factors = stored / fresh
        extent = say(" to ").join(dict.fromkeys(say("{:.3g}", factor) for factor in (factors.min(), factors.max())))
        said = say("{} point the right way, and are {} times as long as the engine's.", vectors, extent)
        if largest(np.abs(fresh - 1)) <= UNIT_LENGTH:
            return paragraph(said, say("Divide each by its length."))
        return paragraph(said, say("Divide the engine's vectors by their lengths too. Search then ranks by cosine."))

    def _opening(self) -> Sentence:
        if not self.broken:
            return ADVICE_IN_WORDS[self.advice]
        lost = count(len(self.broken), "stored vector is", "stored vectors are")
        advice = say("Embed those documents again.") if self.advice_for_unbroken == "keep" else say("Re-index.")
        return say("{} NaN, infinite or zero (rows, from 0: {}). {}", lost, listing(self.broken), advice)

    def _about_sample(self) -> Sentence | None:
        if not self.is_sampled:
            return None
        sentences = [say("This rests on {:,} of the {:,} documents.", len(self.capture.inputs), self.documents)]
        if self.same_width and not self.pair.same_bits:
            sentences.append(say("In the whole index the overlap may be lower."))
        if self.advice_for_unbroken in ("keep", "normalize"):
            sentences.append(
                say(
                    "Up to {:g}% of the rows could be wrong unseen (95% confidence). Raise `most_texts` to compare"
                    " more, or set it to {} for all.",
                    math.ceil(10_000 * self.hidden_share) / 100,
                    self.documents,
                )
            )
        if self.advice == "undecided":
            sentences.append(say("Re-index, or set `most_texts` to {} to search the whole index.", self.documents))
        return paragraph(*sentences)

    def _findings(self) -> list[Finding]:
        advice = self.advice
        summary = paragraph(
            self._opening(), self._about_search(), self._about_vectors(), self.which_side, self._about_sample()
        )
        metrics: dict[str, Any] = {
            "advice": advice,
            "top_k": self.k,
            "min_overlap": self.min_overlap,
            "documents": self.documents,
            "embedded": len(self.capture.inputs),
            "queries": len(self.queries.inputs),
            "broken_vectors": len(self.broken),
        }
        for name, (_, found) in self.searches.items():
            prefix = "" if name == "old" else f"{name}_"
            metrics |= {f"{prefix}overlap": found.share, f"{prefix}overlap_interval": list(found.interval)}
            metrics[f"{prefix}best_hits_changed"] = int(found.best_changed.sum())
        metrics |= {"max_error": self.pair.max_error, "median_error": median(self.pair.errors)}
        is_identical = advice == "keep" and self.pair.same_bits and not self.is_sampled
        verdict = "identical" if is_identical else VERDICTS[advice]
        return [Finding(self.subject, verdict, summary, None, metrics)]

    @property
    def notes(self) -> list[Sentence]:
        """A result that passes is not described at the end of a run, and here it is the answer."""
        return [say("For {}: {}", self.name, self.finding.summary)] if self.advice == "keep" else []


def only_rows(capture: Capture, rows: Sequence[int] | np.ndarray) -> Capture:
    texts = [capture.inputs[row] for row in rows]
    return replace(capture, vectors=capture.vectors[rows], inputs=texts, token_ids=None, schedule=None, path=None)
