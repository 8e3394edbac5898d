"""Line up two generators' logprobs. Two are comparable only for the same token behind the same tokens."""

from __future__ import annotations

import itertools

import numpy as np
import pandas as pd

from numdrift.outputs.logprobs.errors import CACHED, GIVEN, PASSES, SELF_COMPARISONS, reported
from numdrift.records.logprob_captures import LogprobCapture

PLACE = ["row", "position", "context", "token"]
SUFFIXES = ("", "_against")


def listed(capture: LogprobCapture) -> pd.DataFrame:
    """In the order of `LogprobErrors.tokens`. `context` is a hash of the tokens in front."""
    entries = []
    for name in (name for name in PASSES if name in capture.generations):
        first_row = capture.first_row(name)
        contexts = [
            list(itertools.accumulate(ids, lambda before, token: hash((before, token)), initial=0))
            for ids in capture.generations[name].sequences
        ]
        entries += [
            (kind, first_row + number, at, contexts[number][at], token, not pick, value)
            for kind, number, at, pick, token, value in reported(capture, name)
        ]
    return pd.DataFrame(entries, columns=["pass", *PLACE, "chosen", "logprob"]).astype(
        {"logprob": float, "chosen": bool}
    )


def aligned(one: pd.DataFrame, other: pd.DataFrame) -> pd.DataFrame:
    """Like passes are set against each other. Behind a fork, one side's text meets the other's scores of it."""
    if any((side["pass"] == CACHED).any() for side in (one, other)):
        one, other = _with_cached(one), _with_cached(other)
    parts = [_own(one).merge(_own(other), on=["pass", *PLACE], suffixes=SUFFIXES)]
    parts.append(_unmatched(one, parts[0]).merge(_given(other), on=PLACE, suffixes=SUFFIXES))
    parts.append(_given(one).merge(_unmatched(other, parts[0]), on=PLACE, suffixes=SUFFIXES))
    both = pd.concat(parts, ignore_index=True).drop(columns="chosen_against")
    return both.assign(error=(both["logprob"] - both["logprob_against"]).abs())


def _own(side: pd.DataFrame) -> pd.DataFrame:
    return side[side["pass"] != GIVEN]


def _given(side: pd.DataFrame) -> pd.DataFrame:
    return side[side["pass"] == GIVEN].drop(columns="pass")


def _unmatched(side: pd.DataFrame, matched: pd.DataFrame) -> pd.DataFrame:
    keys, own = ["pass", *PLACE], _own(side)
    return own[~pd.MultiIndex.from_frame(own[keys]).isin(pd.MultiIndex.from_frame(matched[keys]))]


def _with_cached(side: pd.DataFrame) -> pd.DataFrame:
    """An engine without a prefix cache answers a repeated request as it did the first."""
    if (side["pass"] == CACHED).any():
        return side
    return pd.concat([side, side[side["pass"] == "decode"].assign(**{"pass": CACHED})], ignore_index=True)


def own_movement(side: pd.DataFrame) -> float | None:
    """The mean gap between an engine's own passes, for those furthest apart. None if no token was scored twice."""
    means = []
    for passes in SELF_COMPARISONS.values():
        first, second = (side[side["pass"] == name] for name in passes)
        if len(both := first.merge(second, on=PLACE, suffixes=SUFFIXES)):
            means.append((both["logprob"] - both["logprob_against"]).abs().mean())
    return float(np.nan_to_num(max(means))) if means else None
