"""Hints about an unexplained error. A hint is given only if chance would not produce it and no row contradicts it."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from numdrift.causes.case import Case, Fit
from numdrift.causes.noise import common_share
from numdrift.measure.cost import spearman
from numdrift.measure.errors import unit
from numdrift.protocol.text_edits import HAN, HANGUL, KANA
from numdrift.records.wording import listing

FEWEST_TEXTS = 8
STRONG, CHANCE = 0.6, 3.0  # a rank correlation must pass the first, and the second in standard errors
LEAST_TREND = 1.5  # between the typical errors of the two ends
UNLIKELY = 0.05  # that any of the patterns tried splits the rows so well by chance
LONGEST_PERIOD, MOST_LOOKED_AT = 64, 2000
COMMON_SHARE = 0.1


def _matches(pattern: str) -> Callable[[str], bool]:
    return lambda text: bool(re.search(pattern, text))


def _has_category(*names: str, among: str = r"(?s).") -> Callable[[str], bool]:
    return lambda text: any(unicodedata.category(char).startswith(names) for char in set(re.findall(among, text)))


TEXT_FEATURES: dict[str, Callable[[str], bool]] = {
    "upper-case letters": _has_category("Lu"),
    "digits": _matches(r"\d"),
    "line breaks or tabs": _matches(r"[\n\r\t]"),
    "leading, trailing or repeated spaces": _matches(r"^\s|\s$|  "),
    "punctuation": _matches(r"[^\w\s]"),
    "apostrophes or quotes": _matches("['\"‘’“”]"),
    "ASCII symbols such as $ and +": _matches(r"[$+<=>^`|~]"),
    "non-ASCII characters": _matches(r"[^\x00-\x7f]"),
    "non-ASCII punctuation": _has_category("P", among=r"[^\x00-\x7f]"),
    "emoji or other non-ASCII symbols": _has_category("S", among=r"[^\x00-\x7f]"),
    "accents": lambda text: _has_category("Mn")(unicodedata.normalize("NFD", text)),
    "CJK characters": _matches(f"[{HAN}{KANA}]"),
    "Hangul": _matches(f"[{HANGUL}]"),
    "control or format characters": _has_category("Cc", "Cf", among=r"[^\t\n\r]"),
}


class Dependence(NamedTuple):
    factor: str  # length, position, text, neighbours, history or direction
    sentence: str


# Only a live engine can show these two.
ON_HISTORY = Dependence("history", "The vectors change between identical requests.")
ON_NEIGHBOURS = Dependence("neighbours", "A text's vector changes when it is sent alone.")


def rows_named(rows: Sequence[int]) -> str:
    return f"{'rows' if len(rows) > 1 else 'row'} {listing(rows, 8)}"


def dependences(case: Case, fit: Fit, of_vectors: bool = True) -> list[Dependence]:
    rows = np.flatnonzero(np.isfinite(fit.errors) | ~case.judged)
    failing = (np.isin(case.rows, fit.failing) | ~case.judged)[rows]
    if len(rows) < FEWEST_TEXTS or not failing.any():
        return []
    rows, failing = rows[:MOST_LOOKED_AT], failing[:MOST_LOOKED_AT]
    splits = _splits(case, rows, failing) if 2 <= failing.sum() <= len(rows) - 2 else []
    found = splits or list(_trends(case, fit, rows, failing))
    return [*found, *_between_copies(case, fit), *_one_direction(case, fit)] if of_vectors else found


def _splits(case: Case, rows: np.ndarray, failing: np.ndarray) -> list[Dependence]:
    """Groups of texts that hold every failing one, and few others."""
    lengths, failures = case.lengths[rows], int(failing.sum())
    shortest, longest, first = lengths[failing].min(), lengths[failing].max(), rows[failing].min()
    exact = [
        (Dependence("length", f"Only texts of {shortest} tokens or more are wrong."), lengths >= shortest),
        (Dependence("length", f"Only texts of {longest} tokens or fewer are wrong."), lengths <= longest),
        (Dependence("position", f"Every row from row {first} on is wrong, and none before it."), rows >= first),
    ]
    groups = [(hint, members) for hint, members in exact if (members == failing).all()]
    periods = range(2, min(LONGEST_PERIOD, len(rows) // 3) + 1)
    if period := next((p for p in periods if (np.isin(rows % p, rows[failing] % p) == failing).all()), None):
        groups.append((Dependence("position", f"The pattern of wrong rows repeats every {period} rows."), failing))
    features = {
        name: np.array([has(" ".join(case.texts[row].strings)) for row in rows]) for name, has in TEXT_FEATURES.items()
    }
    if (unknown := case.facts["special_tokens"]["roles"]["unk"]) is not None:
        token_ids = case.reference.token_ids(case.texts)
        features["words that the tokenizer does not know"] = np.array([unknown in token_ids[row] for row in rows])
    shared = [name for name, has in features.items() if has[failing].all() and failing[has].mean() > STRONG]
    if shared:
        name = min(reversed(shared), key=lambda name: features[name].sum())  # the later ones are narrower
        groups.append((Dependence("text", f"Only texts with {name} are wrong."), features[name]))

    def matching_sets(size: int) -> int:
        """How many sets of that many rows some pattern would catch in a group no larger than `size`."""
        by_period = (math.comb(p, round(failures * p / len(rows))) for p in periods if failures >= len(rows) // p)
        by_feature = (math.comb(int(has.sum()), failures) for has in features.values() if has.sum() <= size)
        return len(exact) + sum(by_period) + sum(by_feature)

    all_sets = math.comb(len(rows), failures)
    return [hint for hint, members in groups if matching_sets(int(members.sum())) / all_sets < UNLIKELY]


def _trends(case: Case, fit: Fit, rows: np.ndarray, failing: np.ndarray) -> Iterator[Dependence]:
    # Rounding error grows with length too, so every text that passes counts as 0.
    errors = np.where(failing, np.nan_to_num(fit.errors[rows], nan=4), 0)
    # The factor, its values, and the texts at its low and high end.
    trends = [
        ("length", case.lengths, "Shorter texts", "Longer texts"),
        ("position", np.array(case.rows), "Texts earlier in the input", "Texts later in the input"),
    ]
    if (offsets := case.capture.per_text("offset")) is not None:
        trends.append(("position", offsets, "Texts earlier in the batch", "Texts later in the batch"))
    for factor, values, low_end, high_end in trends:
        correlation = spearman(values[rows], errors)
        if not abs(correlation) > max(STRONG, CHANCE / np.sqrt(len(rows))):
            continue
        order = np.argsort(np.sign(correlation) * values[rows], kind="stable")
        best, worst = order[: len(rows) // 4], order[-(len(rows) // 4) :]
        if failing[worst].all() and np.median(errors[worst]) > LEAST_TREND * np.median(errors[best]):
            yield Dependence(factor, f"{high_end if correlation > 0 else low_end} have larger errors.")


def _between_copies(case: Case, fit: Fit) -> Iterator[Dependence]:
    first: dict[str, int] = {}
    pairs = [(first.setdefault(case.texts[row], row), row) for row in np.flatnonzero(case.judged).tolist()]
    for one, other in (pair for pair in pairs if pair[0] != pair[1]):
        if np.linalg.norm(np.subtract(*unit(case.vectors[[one, other]]))) > 2 * fit.limits.defect * fit.floor[other]:
            yield Dependence("neighbours", f"Rows {one} and {other} hold the same text but have different vectors.")
            return


def _one_direction(case: Case, fit: Fit) -> Iterator[Dependence]:
    rows = fit.failing[np.isfinite(fit.errors[fit.failing])][:MOST_LOOKED_AT]
    if len(rows) >= max(FEWEST_TEXTS, min(case.judged.sum(), MOST_LOOKED_AT)):
        common = common_share(unit(case.vectors[rows]) - case.directions(fit.vectors[rows]))
        if common > COMMON_SHARE:
            yield Dependence("direction", f"About {common:.0%} of the error is an offset that all vectors share.")
