"""The floors of a large file, from a sample. Any rollout that looks doubtful by them gets its own measured."""

from __future__ import annotations

import numpy as np
import pandas as pd

from numdrift.compare.rollouts.expectation import Expectation, TokenBatch
from numdrift.measure.patterns import largest_odds_floor, odds_errors

FEWEST = 1000  # tokens of the sample; they give its mean floor to about 4%
FEWEST_ALIKE = 128  # of them, in one band
NEIGHBOURS = 16  # that take turns, so that one large floor is not lent to many
DOUBTFUL = 1.5  # times the floor
MEASURED_ANYWAY = 16  # one in so many rollouts of each batch, as a control


class FloorSample:
    """A token takes its floor from one of the measured ones that are nearest in probability, in its band."""

    def __init__(self, judged: pd.DataFrame, batch: TokenBatch) -> None:
        self.known = judged[np.isfinite(judged["floor"])].drop_duplicates(["position", "token", "floor"])
        bands = self.known.sort_values("truth").groupby(_bands(self.known, batch))
        self.bands = {band: own for band, own in bands if len(own) >= FEWEST_ALIKE and len(self.known) >= FEWEST}

    def judged(self, expected: Expectation, batch: TokenBatch) -> pd.DataFrame:
        """As `expected.judged`, perhaps with a column that says which floors come from the sample."""
        tokens, bands = batch.tokens, _bands(batch.tokens, batch)
        is_covered = bands.isin(list(self.bands)).groupby(tokens["row"]).transform("all")
        if not is_covered.any():
            return expected.judged(batch)
        truth = batch.replay.truth(expected.recipe, tokens, expected.precision)
        table = tokens.assign(truth=truth, error=np.abs(tokens["logprob"] - truth))
        estimated = self._with_floors(table[is_covered], bands)
        is_control = estimated["row"].isin(estimated["row"].unique()[::MEASURED_ANYWAY])
        taken = estimated[~is_control & ~estimated["row"].isin(self._doubtful_rows(estimated))]
        measured = batch.replay.judged(expected.recipe, table.drop(taken.index), expected.precision)
        controls = estimated[is_control]
        if controls["floor"].mean() > DOUBTFUL * measured.loc[controls.index, "floor"].mean():  # a fault could hide
            return expected.judged(batch)
        return pd.concat([taken.assign(is_sampled=True), measured.assign(is_sampled=False)]).sort_index()

    def _with_floors(self, table: pd.DataFrame, bands: pd.Series) -> pd.DataFrame:
        parts = []
        for band, own in table.groupby(bands):
            known = self.bands[band]
            first = (np.searchsorted(known["truth"], own["truth"]) - NEIGHBOURS // 2).clip(0, len(known) - NEIGHBOURS)
            alike = known.iloc[first + np.arange(len(own)) % NEIGHBOURS]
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


def _bands(tokens: pd.DataFrame, batch: TokenBatch) -> pd.Series:
    """Tokens of one band have the same temperature, and positions within a factor of two."""
    temperatures = {row: own.temperature for row, own in batch.replay.sequences.items()}
    octaves = np.log2(np.maximum(tokens["position"], 16)).astype(int)
    return pd.Series(list(zip(tokens["row"].map(temperatures), octaves)), tokens.index, dtype=object)
