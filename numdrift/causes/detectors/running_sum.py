"""Mean pooling computed from one low-precision cumulative sum over a packed batch."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

import numpy as np

from numdrift.causes.detectors.precision import common_share
from numdrift.engines.keys import DTYPES
from numdrift.engines.reference import as_request
from numdrift.measure.errors import norms, unit
from numdrift.measure.verdict import median
from numdrift.method.case import Case
from numdrift.method.deadline import check_time
from numdrift.method.fit import Fit, Noise, fit_in
from numdrift.outputs.embeddings import Directions
from numdrift.records.sentences import Public, Sentence, paragraph, say
from numdrift.records.wording import listing, size

MOST_SUMMED = 256
FEWEST_AFFECTED = 5
BATCH_PENALTY = 1.0  # squared log error that a further batch must save
SMALLEST_BATCH = 3  # texts, on average; with fewer, inferred batches fit any error
SIZE_MATCH = 1.25
TEXT_SCATTER = 0.3
MORE_COMMON = 0.25  # of the error, beyond the share that the texts of a replay have in common
SIGNIFICANT = 5.0  # standard errors of a correlation
# Of the correlation that one replay reaches with the others.
AS_GOOD = 0.85
NEARLY_AS_GOOD = 0.8
# A sum kept in that dtype cannot cause errors outside this range.
SUM_ERRORS = {"float32": (0, 1e-2), "float16": (1e-4, np.inf), "bfloat16": (1e-3, np.inf)}


def running_sum(case: Case[Directions], fit: Fit) -> Fit | None:
    """Batches that were not recorded are inferred on the even dimensions. The match is tested on the odd ones."""
    output, capture = case.output, case.output.capture
    rows, width = output.rows[:MOST_SUMMED], output.values.shape[1]
    if output.recipe_under(fit.hypothesis).pooling != ("mean",) or not np.isfinite(fit.errors[output.judged]).all():
        return None
    jobs = [(replace(recipe, dimensions=width), text) for recipe, text in output.jobs(fit.hypothesis, rows)]
    observed = unit(output.values[rows]) - output.directions(fit.expected[rows])
    recorded = capture.step_starts() if capture.settings.get("packed") else None
    worst, found = np.nanmax(fit.errors[rows], initial=0), []
    no_finer = DTYPES[DTYPES.index(output.stated) :] if output.stated in DTYPES else DTYPES
    plausible = [dtype for dtype in no_finer if SUM_ERRORS[dtype][0] < worst < SUM_ERRORS[dtype][1]]
    for dtype, stepwise in itertools.product(plausible, (False, True)):
        check_time()
        # An engine of unknown dtype most likely computes in the dtype of its sum.
        precision = output.stated or dtype
        floor = fit_in(precision, output, fit.hypothesis).floor.each
        arguments = {**as_request(jobs), "dtype": dtype, "stepwise": stepwise}
        typical = 0.8 * np.nan_to_num(floor[rows], nan=median(floor))
        if recorded:
            starts = [start for start in recorded if start < len(rows)]
        else:
            sizes = output.reference.call("running_sum", **arguments, starts=None).arrays["sizes"]
            starts = _best_batches(np.hypot(sizes, typical / np.sqrt(2)), norms(observed[:, ::2]))
            if len(starts) > max(1, len(rows) / SMALLEST_BATCH):
                continue
        replayed = output.reference.call("running_sum", **arguments, starts=starts).arrays["errors"]
        if match := _match(observed[:, 1::2], replayed[..., 1::2], typical / np.sqrt(2)):
            raised = np.full(len(floor), np.nan)  # later texts are not judged
            raised[rows] = np.hypot(floor[rows], 1.3 * np.sqrt((norms(replayed) ** 2).mean(0)))
            action = say(
                "computes mean pooling from one {} cumulative sum over the whole batch, rounded {}, so later texts"
                " lose precision",
                Public(dtype),
                say("after every token") if stepwise else say("when it is stored"),
            )
            proof = paragraph(match.proof, _batches_in_words(starts, bool(recorded)))
            if len(rows) < len(output.rows):
                proof += say(" Only the first {} texts were tested.", len(rows))
            noise = Noise("running-sum", action, proof, "confirmed" if match.proven else "suspected")
            noisy = replace(fit.with_floor(raised, dtype if precision == "float32" else precision), noise=noise)
            found.append((match.scatter, noisy))
    return min(found, key=lambda each: (not each[1].has_sound_floor, each[0]))[1] if found else None


def _batches_in_words(starts: list[int], recorded: bool) -> Sentence:
    batches = say("All texts were in one batch")
    if len(starts) > 1:
        batches = say("Batches start at rows {}", listing(starts, 6))
    return say("{} ({}).", batches, say("as recorded") if recorded else say("inferred from the errors"))


def _best_batches(predicted: np.ndarray, observed: np.ndarray) -> list[int]:
    """Cut the texts into batches so that predicted[start, text] best matches observed[text]."""
    with np.errstate(all="ignore"):
        cost = np.cumsum(np.nan_to_num(np.log(predicted / observed) ** 2, nan=0, posinf=100), axis=1)
    best, back = np.zeros(len(observed) + 1), np.zeros(len(observed) + 1, int)
    for end in range(1, len(observed) + 1):
        totals = best[:end] + cost[:end, end - 1] + BATCH_PENALTY
        best[end], back[end] = totals.min(), totals.argmin()
    starts = [int(back[-1])]
    while starts[-1]:
        starts.append(int(back[starts[-1]]))
    return starts[::-1]


@dataclass
class SumMatch:
    scatter: float
    proven: bool
    proof: Sentence


def _match(observed: np.ndarray, replays: np.ndarray, floor: np.ndarray) -> SumMatch | None:
    """Compare error sizes with the replays', and with how well a further replay would do in the engine's place."""
    width = observed.shape[1]
    variance = (replays[1:] ** 2).mean(0) + floor[:, None] ** 2 / width
    expected, sizes = np.sqrt(variance.sum(1)), norms(observed)
    usable = np.isfinite(expected) & np.isfinite(sizes) & (sizes > 0)
    affected = usable & (expected > 1.6 * floor)
    if affected.sum() < 3:
        return None

    # A coordinate's error follows the spacing of floats at its running total, which other faults do not imitate.
    def profile(squares: np.ndarray) -> np.ndarray:
        # Some models have dimensions that are always 0.
        smallest = ((floor[affected] / expected[affected]) ** 2).mean() / width
        return np.log(np.maximum((squares[affected] / expected[affected, None] ** 2).mean(0), smallest))

    second_replay = replays[0] + np.random.default_rng(0).normal(size=observed.shape) * floor[:, None] / np.sqrt(width)
    by_coordinate, attainable = (np.corrcoef(profile(e**2), profile(variance))[0, 1] for e in (observed, second_replay))
    by_text = np.corrcoef(np.log(sizes[usable]), np.log(expected[usable]))[0, 1]
    off = np.log(sizes[affected] / expected[affected])
    scatter, factor = float(np.sqrt(np.mean(off**2))), float(np.exp(np.median(off)))
    leeway, chance = 2 * (1 - attainable**2) / np.sqrt(width), SIGNIFICANT / np.sqrt(width)
    if not (scatter < 1.5 * TEXT_SCATTER and by_coordinate > max(NEARLY_AS_GOOD * attainable - leeway, 0.7 * chance)):
        return None
    if median((sizes / expected)[usable & ~affected]) > 2:  # texts that the sum would not affect are wrong too
        return None
    # What leaks in from earlier texts also grows with the running total, but points the same way in every text.
    if common_share(observed[affected]) > common_share(second_replay[affected]) + MORE_COMMON:
        return None
    proven = (
        affected.sum() >= FEWEST_AFFECTED
        and 1 / SIZE_MATCH < factor < SIZE_MATCH
        and scatter < TEXT_SCATTER
        and by_coordinate > max(AS_GOOD * attainable - leeway, chance)
    )
    # The held-out half of the dimensions holds about half of the squared error.
    measured, emulated = (size(np.sqrt(2) * median(values[affected])) for values in (sizes, expected))
    proof = say(
        "The affected texts typically have a relative error of {measured}, and this bug, emulated in the Hugging Face"
        " model, gives {emulated}. On held-out dimensions the two errors correlate {by_text:.2f} across texts and"
        " {by_coordinate:.2f} across dimensions (two emulations reach {attainable:.2f}).",
        measured=measured,
        emulated=emulated,
        by_text=by_text,
        by_coordinate=by_coordinate,
        attainable=attainable,
    )
    return SumMatch(scatter, bool(proven), proof)
