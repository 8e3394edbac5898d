"""Hints about an unexplained error. A hint is given only if chance would not produce it and no row contradicts it."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from numdrift.causes.detectors.precision import common_share
from numdrift.measure.errors import unit
from numdrift.measure.statistics import spearman
from numdrift.method.fit import Fit
from numdrift.outputs.embeddings import Directions
from numdrift.outputs.pooled import Pooled
from numdrift.protocol.inputs import Input
from numdrift.protocol.text_edits import HAN, HANGUL, KANA
from numdrift.records.sentences import Public, Sentence, say

FEWEST_TEXTS = 8
STRONG = 0.6  # a rank correlation
STANDARD_ERRORS = 3.0
LEAST_TREND = 1.5  # between the typical errors of the two ends
UNLIKELY = 0.05  # that any of the patterns tried splits the rows so well by chance
LONGEST_PERIOD = 64
MOST_LOOKED_AT = 2000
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
    sentence: Sentence


# Only a live engine can show these two.
ON_HISTORY = Dependence("history", say("The vectors change between identical requests."))
ON_NEIGHBOURS = Dependence("neighbours", say("A text's vector changes when it is sent alone."))


def dependences(output: Pooled, fit: Fit) -> list[Dependence]:
    rows = np.flatnonzero(np.isfinite(fit.errors) | ~output.judged)
    failing = (np.isin(output.rows, fit.failing) | ~output.judged)[rows]
    if len(rows) < FEWEST_TEXTS or not failing.any():
        return []
    rows, failing = rows[:MOST_LOOKED_AT], failing[:MOST_LOOKED_AT]
    splits = _splits(output, rows, failing) if 2 <= failing.sum() <= len(rows) - 2 else []
    found = splits or list(_trends(output, fit, rows, failing))
    if isinstance(output, Directions):
        found += [*_between_copies(output, fit), *_one_direction(output, fit)]
    return found


def _splits(output: Pooled, rows: np.ndarray, failing: np.ndarray) -> list[Dependence]:
    """Groups of texts that hold every failing one, and few others."""
    lengths, failures = output.lengths[rows], int(failing.sum())
    shortest, longest, first = lengths[failing].min(), lengths[failing].max(), rows[failing].min()
    exact = [
        (Dependence("length", say("Only texts of {} tokens or more are wrong.", shortest)), lengths >= shortest),
        (Dependence("length", say("Only texts of {} tokens or fewer are wrong.", longest)), lengths <= longest),
        (Dependence("position", say("Every row from row {} on is wrong, and none before it.", first)), rows >= first),
    ]
    groups = [(hint, members) for hint, members in exact if (members == failing).all()]
    periods = range(2, min(LONGEST_PERIOD, len(rows) // 3) + 1)
    if period := next((p for p in periods if (np.isin(rows % p, rows[failing] % p) == failing).all()), None):
        groups.append(
            (Dependence("position", say("The pattern of wrong rows repeats every {} rows.", period)), failing)
        )
    features = {
        name: np.array([has(" ".join(output.texts[row].parts)) for row in rows]) for name, has in TEXT_FEATURES.items()
    }
    if (unknown := output.facts["special_tokens"]["roles"]["unk"]) is not None:
        token_ids = output.reference.token_ids(output.texts)
        features["words that the tokenizer does not know"] = np.array([unknown in token_ids[row] for row in rows])
    shared = [name for name, has in features.items() if has[failing].all() and failing[has].mean() > STRONG]
    if shared:
        name = min(reversed(shared), key=lambda name: features[name].sum())  # the later ones are narrower
        groups.append((Dependence("text", say("Only texts with {} are wrong.", Public(name))), features[name]))

    def matching_sets(size: int) -> int:
        """How many sets of that many rows some pattern would catch in a group no larger than `size`."""
        by_period = (math.comb(p, round(failures * p / len(rows))) for p in periods if failures >= len(rows) // p)
        by_feature = (math.comb(int(has.sum()), failures) for has in features.values() if has.sum() <= size)
        return len(exact) + sum(by_period) + sum(by_feature)

    all_sets = math.comb(len(rows), failures)
    return [hint for hint, members in groups if matching_sets(int(members.sum())) / all_sets < UNLIKELY]


def _trends(output: Pooled, fit: Fit, rows: np.ndarray, failing: np.ndarray) -> Iterator[Dependence]:
    # Rounding error grows with length too, so every text that passes counts as 0.
    errors = np.where(failing, np.nan_to_num(fit.errors[rows], nan=4), 0)
    # The factor, its values, and the texts at its low and high end.
    trends = [
        ("length", output.lengths, "Shorter texts", "Longer texts"),
        ("position", np.array(output.rows), "Texts earlier in the input", "Texts later in the input"),
    ]
    if (offsets := output.capture.per_text("offset")) is not None:
        trends.append(("position", offsets, "Texts earlier in the batch", "Texts later in the batch"))
    for factor, values, low_end, high_end in trends:
        correlation = spearman(values[rows], errors)
        if not abs(correlation) > max(STRONG, STANDARD_ERRORS / np.sqrt(len(rows))):
            continue
        order = np.argsort(np.sign(correlation) * values[rows], kind="stable")
        best, worst = order[: len(rows) // 4], order[-(len(rows) // 4) :]
        if failing[worst].all() and np.median(errors[worst]) > LEAST_TREND * np.median(errors[best]):
            yield Dependence(factor, say("{} have larger errors.", Public(high_end if correlation > 0 else low_end)))


def _between_copies(output: Directions, fit: Fit) -> Iterator[Dependence]:
    first: dict[Input, int] = {}
    pairs = [(first.setdefault(output.texts[row], row), row) for row in np.flatnonzero(output.judged).tolist()]
    for one, other in (pair for pair in pairs if pair[0] != pair[1]):
        if (
            np.linalg.norm(np.subtract(*unit(output.values[[one, other]])))
            > 2 * fit.limits.defect * fit.floor.each[other]
        ):
            hint = say("Rows {} and {} hold the same text but have different vectors.", one, other)
            yield Dependence("neighbours", hint)
            return


def _one_direction(output: Directions, fit: Fit) -> Iterator[Dependence]:
    rows = fit.failing[np.isfinite(fit.errors[fit.failing])][:MOST_LOOKED_AT]
    if len(rows) >= max(FEWEST_TEXTS, min(output.judged.sum(), MOST_LOOKED_AT)):
        common = common_share(unit(output.values[rows]) - output.directions(fit.expected[rows]))
        if common > COMMON_SHARE:
            yield Dependence("direction", say("About {:.0%} of the error is an offset that all vectors share.", common))
