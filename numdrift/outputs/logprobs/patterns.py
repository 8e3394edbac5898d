"""Sentences about faults that a mean hides."""

from __future__ import annotations

from numdrift.measure.patterns import CACHE_BLOCK, Bias, Outlier, Pattern, Stretch
from numdrift.records.wording import count, size


def pattern_in_words(pattern: Pattern, noun: str) -> list[str]:
    """`noun` is what a row is."""
    if isinstance(pattern, Stretch):
        return [
            f"The error lies {_where(pattern, noun)}: there {count(pattern.tokens, 'logprob')} differ by"
            f" {size(pattern.error)} on average, and rounding explains {size(pattern.floor)}."
        ]
    if isinstance(pattern, Bias):
        direction = "high" if pattern.mean > 0 else "low"
        return [
            f"The errors go one way, as rounding errors do not: {pattern.same_sign:,} of"
            f" {count(pattern.tokens, 'logprob')} are too {direction}, and the mean is {size(abs(pattern.mean))} too"
            f" {direction}."
        ]
    if isinstance(pattern, Outlier):
        return [
            f"At position {pattern.position:,} of {noun} {pattern.row:,}, the logprob is {pattern.logprob:.3g} and"
            f" should be {pattern.truth:.3g}. Rounding does not move a token of that probability so far."
        ]
    return []


def _where(stretch: Stretch, noun: str) -> str:
    first, last = stretch.first, stretch.last
    if stretch.axis in ("position", "in block"):
        places = f"at position {first:,}" if first == last else f"at positions {first:,} to {last:,}"
        return places if stretch.axis == "position" else f"{places} of every block of {CACHE_BLOCK}"
    end = "first" if stretch.axis == "from start" else "last"
    if first == 0:
        return f"in the {end} {count(last + 1, 'scored token') if last else 'scored token'} of each {noun}"
    return f"{first:,} to {last:,} tokens away from the {end} scored token of each {noun}"
