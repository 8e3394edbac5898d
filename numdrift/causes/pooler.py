"""Causes after the last layer: pooling, missing modules, dimensions and normalization."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from numdrift.causes.case import Case
from numdrift.causes.edits import Edit, Hypothesis, edit
from numdrift.causes.screen import Screen

MODE_NAMES = {
    "cls": "first-token (CLS) pooling",
    "lasttoken": "last-token pooling",
    "mean": "mean pooling",
    "max": "max pooling",
    "weightedmean": "position-weighted mean pooling",
    "pooler_output": "BERT's `pooler_output`",
    "mean_sqrt_len_tokens": "sum / sqrt(length) pooling",
    "sum": "sum pooling",
}
SAME_DIRECTION = ("mean", "mean_sqrt_len_tokens", "sum")


def _mode_edit(case: Case, mode: str) -> Edit:
    declared = " and ".join(MODE_NAMES[name] for name in case.reference.recipe.pooling)
    label = f"uses {MODE_NAMES[mode]}"
    return edit("pooling", f"{label} instead of {declared}", label=label, pooling=(mode,))


def pooling(screen: Screen) -> Iterator[Edit]:
    case, own = screen.case, screen.case.reference.recipe
    modes = ["cls", "lasttoken", "mean", "max", "weightedmean"]
    if case.facts["has_pooler"]:
        modes.append("pooler_output")
    if len(own.pooling) == 1 or not own.modules:  # a Dense module fixes the pooled width
        yield from (_mode_edit(case, mode) for mode in modes if (mode,) != own.pooling)
    if screen.recipe.prompt:
        action = f"{'excludes' if own.include_prompt else 'includes'} the prompt's tokens when pooling"
        yield edit("pooling", action, slot="include_prompt", include_prompt=not own.include_prompt)
    for ends, name in {(1, 0): "first token", (0, 1): "last token", (1, 1): "first and last tokens"}.items():
        yield edit("pooling", f"excludes the {name} when pooling", slot="unpooled", unpooled=ends)
    yield edit(
        "pooling",
        "pools the hidden states before the final norm",
        label="pools before the final norm",
        slot="layer",
        before_norm=True,
    )
    for back in range(1, min(4, case.facts["layers"])):
        action = (
            f"pools the output of layer {case.facts['layers'] - 1 - back} (counted from 0) instead of the last layer"
        )
        yield edit("pooling", action, label="pools an earlier layer", slot="layer", layer=-1 - back)


def missing_modules(screen: Screen) -> Iterator[Edit]:
    modules = screen.case.reference.recipe.modules
    for kept in range(len(modules)):
        names = ", ".join(module.partition(":")[2] for module in modules[kept:])
        yield edit(
            "missing-module",
            f"skips the model's {names} after pooling",
            label="skips a module after pooling",
            modules=modules[:kept],
        )


def width_and_norm_edits(case: Case, hypothesis: Hypothesis, width: int) -> list[Hypothesis]:
    """Edits that change only the vectors' width and norm, the simplest first."""
    recipe, wanted = case.recipe(hypothesis), case.vectors.shape[1]
    cuts: list[Hypothesis] = [()]
    if width > wanted:
        action = f"keeps the first {wanted} of {width} dimensions"
        cuts = []
        for before, then in ((True, ", and normalizes them"), (False, ", and does not normalize them again")):
            said = action + then if recipe.normalize else action
            cuts.append((edit("dimensions", said, dimensions=wanted, cut_before_normalizing=before),))
    if recipe.normalize:
        action = "does not normalize its vectors to unit length, but Hugging Face does"
    else:
        action = "normalizes its vectors to unit length, but Hugging Face does not"
    toggles: list[Hypothesis] = [(), (edit("normalization", action, normalize=not recipe.normalize),)]
    scales: list[Hypothesis] = [()]
    if len(recipe.pooling) == 1 and recipe.pooling[0] in SAME_DIRECTION:
        scales += [(_mode_edit(case, mode),) for mode in SAME_DIRECTION if (mode,) != recipe.pooling]
    return sorted((cut + toggle + scale for scale, toggle, cut in itertools.product(scales, toggles, cuts)), key=len)
