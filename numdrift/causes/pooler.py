"""Causes behind the last layer: pooling, missing modules, dimensions and normalization."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from numdrift.causes.case import Case
from numdrift.causes.edits import Edit, Hypothesis, edit
from numdrift.causes.screen import Screen

MODE_NAMES = {
    "cls": "the first token",
    "lasttoken": "the last token",
    "mean": "the mean",
    "max": "the maximum",
    "weightedmean": "the position-weighted mean",
    "pooler_output": "BERT's `pooler_output`",
    "mean_sqrt_len_tokens": "the sum over the root of the length",
    "sum": "the sum",
}
SAME_DIRECTION = ("mean", "mean_sqrt_len_tokens", "sum")


def _mode_edit(case: Case, mode: str) -> Edit:
    declared = " and ".join(MODE_NAMES[name] for name in case.reference.recipe.pooling)
    label = f"pools by {MODE_NAMES[mode]}"
    return edit("pooling", f"{label} instead of {declared}", label=label, pooling=(mode,))


def pooling(screen: Screen) -> Iterator[Edit]:
    case, own = screen.case, screen.case.reference.recipe
    modes = [
        "cls",
        "lasttoken",
        "mean",
        "max",
        "weightedmean",
        *(["pooler_output"] if case.facts["has_pooler"] else []),
    ]
    if len(own.pooling) == 1 or not own.modules:  # a Dense module fixes the pooled width
        yield from (_mode_edit(case, mode) for mode in modes if (mode,) != own.pooling)
    if screen.recipe.prompt:
        action = "leaves the prompt's tokens out of the pool" if own.include_prompt else "pools the prompt's tokens too"
        yield edit("pooling", action, slot="include_prompt", include_prompt=not own.include_prompt)
    for ends, name in {(1, 0): "first token", (0, 1): "last token", (1, 1): "first and last tokens"}.items():
        yield edit("pooling", f"leaves the {name} out of the pool", slot="unpooled", unpooled=ends)
    yield edit(
        "pooling",
        "pools the states from before the final norm",
        label="pools before the final norm",
        slot="layer",
        before_norm=True,
    )
    for back in range(1, min(4, case.facts["layers"])):
        action = f"pools the states of layer {case.facts['layers'] - 1 - back} (from 0), not the last"
        yield edit("pooling", action, label="pools an earlier layer", slot="layer", layer=-1 - back)


def missing_modules(screen: Screen) -> Iterator[Edit]:
    modules = screen.case.reference.recipe.modules
    for kept in range(len(modules)):
        names = ", ".join(module.partition(":")[2] for module in modules[kept:])
        yield edit(
            "missing-module", f"skips the module {names}", label="skips a module after pooling", modules=modules[:kept]
        )


def finishings(case: Case, hypothesis: Hypothesis, width: int) -> list[Hypothesis]:
    """Edits that leave the direction alone and settle width and length, the simplest first."""
    recipe, wanted = case.recipe(hypothesis), case.vectors.shape[1]
    cuts: list[Hypothesis] = [()]
    if width > wanted:
        action = f"keeps the first {wanted} of {width} dimensions"
        cuts = [
            (edit("dimensions", action + when * recipe.normalize, dimensions=wanted, cut_before_normalizing=before),)
            for before, when in ((True, ", cut before normalizing"), (False, ", cut after normalizing"))
        ]
    action = "does not normalize, and the model does" if recipe.normalize else "normalizes, and the model does not"
    toggles: list[Hypothesis] = [(), (edit("normalization", action, normalize=not recipe.normalize),)]
    scales: list[Hypothesis] = [()]
    if len(recipe.pooling) == 1 and recipe.pooling[0] in SAME_DIRECTION:
        scales += [(_mode_edit(case, mode),) for mode in SAME_DIRECTION if (mode,) != recipe.pooling]
    return sorted((cut + toggle + scale for scale, toggle, cut in itertools.product(scales, toggles, cuts)), key=len)
