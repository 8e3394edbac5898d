"""Make the comparison of a capture of embeddings or scores: with the reference, or with another engine."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from numdrift.compare.pair import (
    Between,
    Pair,
    as_other_side,
    judged_alone,
    precisions_of,
    refuse_other_models,
    refuse_other_texts,
    second_run,
    tolerance_of,
)
from numdrift.compare.setup import coarser, setup_of
from numdrift.compare.vectors.comparison import VectorComparison
from numdrift.compare.vectors.probes import without_probes
from numdrift.compare.vectors.scores import ScoreComparison
from numdrift.engines.bench import Bench
from numdrift.engines.keys import DTYPES
from numdrift.engines.reference import Reference
from numdrift.engines.spec import EngineSpec, labelled_spec
from numdrift.measure.errors import RELATIVE
from numdrift.measure.floor import finest_fitting
from numdrift.measure.scale import (
    FEWEST_VALUES,
    IN_LOGITS,
    TAIL,
    USUAL_IN_LOGPROBS,
    USUAL_IN_VECTORS,
    Scale,
    WeightRounding,
    usual_between,
    wide_limits,
)
from numdrift.measure.scores import ScoreMetric, score_metric
from numdrift.measure.storage import storage_error
from numdrift.measure.verdict import largest
from numdrift.method.fit import Fit, Floor, fit, fit_in
from numdrift.outputs.embeddings import Embeddings
from numdrift.outputs.scores import Scores
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Input
from numdrift.protocol.recipe import POOLING_MODES, Recipe
from numdrift.records.errors import EngineError, InputError, suggestion
from numdrift.records.progress import progress
from numdrift.records.sentences import Public, say
from numdrift.records.wording import excerpt

MOVEMENT = "own_movement"  # in a capture's origin
TEXTS_REORDERED = 32
TEXTS_ALONE = 4
VECTORS_FOR_WEIGHTS = 16


def compare_vectors(reference: Reference, capture: Capture, precision: str | None = None) -> VectorComparison:
    """With the rounding error of `precision`, or of the engine's dtype, or else of the most precise one that fits."""
    setup = setup_of(capture, reference)
    output = (Scores if reference.model.is_scorer else Embeddings)(reference, capture, setup.precisions)

    def comparison_of(found: Fit) -> VectorComparison:
        return _comparison(
            reference,
            capture,
            found.floor,
            truth=found.expected,
            precision=found.precision,
            tolerance=capture.spec.get("tolerance"),
            quantized=setup.quantized,
            exact=reference.sample(capture.inputs),
            eager=output.eager_attention(found.precision) if isinstance(output, Embeddings) else None,
        )

    stated = precision or setup.dtype
    if stated is None:
        return comparison_of(fit(output))
    strict = comparison_of(fit_in(stated, output))
    if setup.tf32 and not precision and strict.verdict != "rounding":
        return comparison_of(fit_in(setup.tf32, output))
    return strict


def _comparison(
    reference: Reference, capture: Capture, floor: Floor, pair: Pair[Capture] | None = None, **fields: Any
) -> VectorComparison:
    """Of the model's kind of output."""
    fields |= {"reference": reference, "capture": capture, "vectors": capture.vectors, "floor": floor.each}
    if not reference.model.is_scorer:
        return VectorComparison(**fields, pair=pair, are_logits=reference.recipe.output == "logits")
    metric = _score_metric(reference, capture, pair.against) if pair else _score_metric(reference, capture)
    return ScoreComparison(**fields, pair=pair, metric=metric, mean_floor=float(floor.usual[0]))


def _score_metric(reference: Reference, *captures: Capture) -> ScoreMetric:
    stored = [(capture.vectors, capture.settings.get("dtype")) for capture in captures]
    return score_metric(reference.recipe.score_activations, stored)


# One engine against another


def vectors_against(bench: Bench, capture: Capture, other: Capture | EngineSpec, exact: bool) -> VectorComparison:
    """Has the other side answer what the first was asked."""
    refuse_other_models(bench.model, capture.spec, other if isinstance(other, EngineSpec) else other.spec)
    with as_other_side():
        if isinstance(other, EngineSpec):
            other = _embedded_like(bench, second_run(other, capture.spec), capture)
            bench.check_origin(other)
        if not bench.reference.runs:
            other = with_movement(bench, other)
    planted = [side.spec for side in (other, capture) if side.spec.engine.is_planted]
    # A bug can change how much rounding error there is.
    reference = _edited_reference(bench, planted[0].get("changes")) if planted else bench.reference
    return compare_engines(reference, capture, other, exact)


def _embedded_like(bench: Bench, spec: EngineSpec, like: Capture) -> Capture:
    """The user's texts alone, if the engine does not take the probes that the first side took."""
    given = without_probes(like).inputs
    bench.check([spec], given)
    if not (like.probes and spec.is_live):
        return replace(bench.capture(spec, given), probes=0)
    try:
        return replace(bench.capture(spec, like.inputs, with_token_ids=True), probes=like.probes)
    except EngineError as error:
        return replace(bench.capture(spec, given, with_token_ids=True), refused={"unusual": error})


def with_movement(bench: Bench, capture: Capture) -> Capture:
    """Asks the engine again with some texts in reverse order, and with some alone. That must change nothing."""
    if MOVEMENT in capture.origin or not capture.spec.is_live:
        return capture
    progress(f"{capture.spec.name}: measuring how far its vectors move with the batch")
    metric = _score_metric(bench.reference, capture, capture) if bench.model.is_scorer else RELATIVE
    reordered = np.unique(np.linspace(0, len(capture.inputs) - 1, TEXTS_REORDERED).astype(int))[::-1].tolist()
    alone = reordered[:: int(np.ceil(len(reordered) / TEXTS_ALONE))]
    engine, moved = bench.engine(capture.spec), []
    for rows in [reordered, *([row] for row in alone)]:
        vectors = engine.embed([capture.inputs[row] for row in rows]).vectors
        moved.append(largest(metric.distance(vectors, capture.vectors[rows])))
    return replace(capture, origin={**capture.origin, MOVEMENT: float(np.nan_to_num(max(moved), nan=1))})


def compare_engines(reference: Reference, capture: Capture, against: Capture, exact: bool = False) -> VectorComparison:
    """With `exact`, any changed bit is a defect."""
    if capture.inputs != against.inputs:
        capture, against = without_probes(capture), without_probes(against)
    refuse_other_texts(capture, against)
    captures, truth = (capture, against), against.vectors.astype(np.float64)

    def gap(floor: Floor, precision: str, quantized: bool, pair: Pair[Capture]) -> VectorComparison:
        fields = {"precision": precision, "tolerance": tolerance_of(captures), "quantized": quantized}
        return _comparison(reference, capture, floor, pair, truth=truth, **fields)

    def assuming(unstated: str) -> VectorComparison:
        precisions, quantized = precisions_of(captures, reference, unstated)
        scale, floor = _estimated_floor(reference, capture, against, precisions)
        return gap(floor, coarser(*precisions), quantized, Pair(against, exact, scale=scale))

    if not reference.runs:
        return finest_fitting(DTYPES, assuming, lambda comparison: comparison.fits_precision)
    one, other = judged = judged_alone(captures, lambda side: compare_vectors(reference, side))
    between = Between.of(judged, _weight_rounding)
    each = usual = between.floor(one.floor, other.floor)
    if isinstance(one, ScoreComparison) and isinstance(other, ScoreComparison):
        usual = np.full(len(truth), between.floor(one.mean_floor, other.mean_floor))
    elif between.unshared < 1:  # what saving loses is not shared
        each = usual = np.maximum(each, _saving_error(capture, against))
    is_planted = any(side.spec.engine.is_planted for side in captures)  # and so wrong on purpose
    pair = Pair(against, exact, () if is_planted else judged)
    return gap(Floor(each, usual), between.precision, between.quantized, pair)


def _weight_rounding(side: VectorComparison) -> WeightRounding | None:
    """A few texts tell it, since it gives one factor for all."""
    if not side.same_width:
        return None
    reference, inputs = side.reference, side.inputs
    sample = reference.sample(inputs)
    wanted = FEWEST_VALUES if reference.model.is_scorer else VECTORS_FOR_WEIGHTS
    picked = np.unique(np.linspace(0, len(sample) - 1, wanted).astype(int))
    rows, recipe = sample[picked], replace(reference.recipe, weights=side.precision)
    rounded = Reference(reference.model, recipe, reference.logs).truth([inputs[row] for row in rows], side.precision)
    in_dtype = reference.vectors([inputs[row] for row in sample], side.precision, side.setup.device)[picked]
    return WeightRounding(side.vectors[rows], side.truth[rows], rounded, in_dtype)


def _estimated_floor(
    reference: Reference, capture: Capture, against: Capture, precisions: list[str]
) -> tuple[Scale, Floor]:
    """From what is usual for the two dtypes, and from how far the other side moves by itself."""
    limits, movement = wide_limits(coarser(*precisions)), against.origin.get(MOVEMENT)
    if reference.model.is_scorer:  # a logit errs as a logprob does
        scale = Scale(TAIL * usual_between(USUAL_IN_LOGPROBS, *precisions), movement, limits)
        worst = np.full(len(against.vectors), scale.floor)
        return scale, Floor(worst, worst / TAIL)
    usual = usual_between(USUAL_IN_VECTORS, *precisions)
    scale = Scale(IN_LOGITS * usual if reference.recipe.output == "logits" else usual, movement, limits)
    return scale, Floor.of(np.hypot(scale.floor, _saving_error(capture, against)))


def _saving_error(*captures: Capture) -> np.ndarray:
    return np.hypot(*(storage_error(side.vectors, side.settings.get("stored_as", "")) for side in captures))


# The reference with a suspected bug put in by hand, to compare against


def replay(bench: Bench, texts: list[Input], changes: dict[str, object]) -> Capture:
    """Its spec holds the changes. Its name holds only theirs, since a value may be a private prompt."""
    changes = {name: _checked(name, value) for name, value in changes.items()}
    name = say("the reference")
    if changes:
        name = say("the reference with a change of {}", say(" and ").join(map(Public, changes)))
    spec, reference = labelled_spec("replay", name, changes=changes), _edited_reference(bench, changes)
    return Capture(
        vectors=reference.truth(texts),
        settings={"dtype": "float64", "device": reference.facts["device"]},
        environment=reference.facts["environment"],
        inputs=texts,
        origin=bench.origin(spec),
        spec=spec,
    )


def _edited_reference(bench: Bench, changes: dict[str, Any]) -> Reference:
    return Reference(bench.model, replace(bench.reference.recipe, **changes), bench.logs)


def _checked(name: str, value: object) -> object:
    defaults = vars(Recipe())
    if name not in defaults:
        raise InputError(f"The reference has no setting `{excerpt(name)}`. {suggestion(name, defaults)}")
    if isinstance(value, str) and isinstance(defaults[name], tuple):
        value = (value,)
    try:
        recipe = TypeAdapter(Recipe).validate_python({name: value})
    except ValidationError as error:
        raise InputError(f"`{name}` cannot be {excerpt(repr(value))}: {error.errors()[0]['msg']}.") from None
    for mode in recipe.pooling:
        if mode not in POOLING_MODES:
            raise InputError(f"There is no pooling `{excerpt(mode)}`. {suggestion(mode, POOLING_MODES)}")
    return getattr(recipe, name)
