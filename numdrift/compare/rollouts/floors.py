"""The floors of a large file, from a sample. Any rollout that looks doubtful by them gets its own measured."""

from __future__ import annotations

import numpy as np
import pandas as pd

from numdrift.compare.rollouts.expectation import Expectation, TokenBatch
from numdrift.measure.patterns import largest_odds_floor, odds_errors

FEWEST = 1000  # tokens of the sample; they give its mean floor to about 4%
FEWEST_ALIKE = 32  # of them, at positions within a factor of two
DOUBTFUL = 1.5  # times the floor
MEASURED_ANYWAY = 16  # one in so many rollouts


class FloorSample:
    """A token takes its floor from the measured one that is nearest in probability, among those at like positions."""

    def __init__(self, judged: pd.DataFrame) -> None:
        self.known = judged[np.isfinite(judged["floor"])].drop_duplicates(["position", "token", "floor"])
        bands = self.known.sort_values("truth").groupby(_band(self.known["position"]))
        self.bands = {band: own for band, own in bands if len(own) >= FEWEST_ALIKE and len(self.known) >= FEWEST}

    def judged(self, expected: Expectation, batch: TokenBatch) -> pd.DataFrame:
        """As `expected.judged`."""
        tokens = batch.tokens
        is_covered = np.isin(_band(tokens["position"]), list(self.bands)) & (tokens["row"] % MEASURED_ANYWAY > 0)
        is_covered = is_covered.groupby(tokens["row"]).transform("all")
        if not is_covered.any():
            return expected.judged(batch)
        truth = batch.replay.truth(expected.recipe, tokens, expected.precision)
        table = tokens.assign(truth=truth, error=np.abs(tokens["logprob"] - truth))
        estimated = self._with_floors(table[is_covered])
        estimated = estimated[~estimated["row"].isin(self._doubtful_rows(estimated))]
        if (rest := table.drop(estimated.index)).empty:
            return estimated
        measured = batch.replay.judged(expected.recipe, rest, expected.precision)
        return pd.concat([estimated, measured]).sort_index()

    def _with_floors(self, table: pd.DataFrame) -> pd.DataFrame:
        parts = []
        for band, own in table.groupby(_band(table["position"])):
            known = self.bands[band]
            alike = known.iloc[np.searchsorted(known["truth"], own["truth"]).clip(max=len(known) - 1)]
            rounded = own["truth"] + (alike["rounded"] - alike["truth"]).to_numpy()
            floors = {name: alike[name].to_numpy() for name in ("plain_floor", "floor")}
            parts.append(own.assign(rounded=rounded, **floors))
        return pd.concat(parts).sort_index()

    def _doubtful_rows(self, table: pd.DataFrame) -> pd.Index:
        """By their mean error, with room for chance, or by one token's."""
        known, rows = self.known, table.assign(odds=odds_errors(table)).fillna(np.inf).groupby("row")
        floor = rows["floor"].mean().clip(lower=known["floor"].mean())
        is_plain = (
            (rows["error"].mean() <= floor * (DOUBTFUL + 1 / np.sqrt(rows.size())))
            & (rows["error"].max() <= DOUBTFUL * known["floor"].max())
            & (rows["odds"].max() <= DOUBTFUL * largest_odds_floor(known))
        )
        return is_plain.index[~is_plain]


def _band(positions: pd.Series) -> pd.Series:
    return np.log2(np.maximum(positions, 16)).astype(int)
