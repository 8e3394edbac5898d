"""Causes behind an embedder's last layer: pooling and missing modules."""

from __future__ import annotations

from collections.abc import Iterator

from numdrift.method.case import Screen
from numdrift.method.edits import Edit, edit
from numdrift.outputs.pooled import Pooled
from numdrift.records.sentences import Public, say

MODE_NAMES = {
    "cls": say("first-token (CLS) pooling"),
    "lasttoken": say("last-token pooling"),
    "mean": say("mean pooling"),
    "max": say("max pooling"),
    "weightedmean": say("position-weighted mean pooling"),
    "pooler_output": say("BERT's `pooler_output`"),
    "mean_sqrt_len_tokens": say("sum / sqrt(length) pooling"),
    "sum": say("sum pooling"),
}
UNPOOLED = {(1, 0): say("first token"), (0, 1): say("last token"), (1, 1): say("first and last tokens")}
EARLIER_LAYERS = 3


def pooled_by(mode: str, declared: tuple[str, ...]) -> Edit:
    label = say("uses {}", MODE_NAMES[mode])
    action = say("{} instead of {}", label, say(" and ").join(MODE_NAMES[name] for name in declared))
    return edit("pooling", action, label=label, pooling=(mode,))


def pooling(screen: Screen[Pooled]) -> Iterator[Edit]:
    own, facts = screen.output.recipe, screen.output.facts
    modes = ["cls", "lasttoken", "mean", "max", "weightedmean"]
    if facts["has_pooler"]:
        modes.append("pooler_output")
    if len(own.pooling) == 1 or not own.modules:  # a Dense module fixes the pooled width
        yield from (pooled_by(mode, own.pooling) for mode in modes if (mode,) != own.pooling)
    if screen.output.recipe_under(screen.hypothesis).prompt:
        action = say("{} the prompt's tokens when pooling", say("excludes") if own.include_prompt else say("includes"))
        yield edit("pooling", action, slot="include_prompt", include_prompt=not own.include_prompt)
    for ends, name in UNPOOLED.items():
        yield edit("pooling", say("excludes the {} when pooling", name), slot="unpooled", unpooled=ends)
    action = say("pools the hidden states before the final norm")
    yield edit("pooling", action, label=say("pools before the final norm"), slot="layer", before_norm=True)
    for back in range(1, min(EARLIER_LAYERS + 1, facts["layers"])):
        layer = facts["layers"] - 1 - back
        action = say("pools the output of layer {} (counted from 0) instead of the last layer", layer)
        yield edit("pooling", action, label=say("pools an earlier layer"), slot="layer", layer=-1 - back)


def missing_modules(screen: Screen[Pooled]) -> Iterator[Edit]:
    modules = screen.output.recipe.modules
    for kept in range(len(modules)):
        names = say(", ").join(Public(module.partition(":")[2]) for module in modules[kept:])
        action, label = say("skips the model's {} after pooling", names), say("skips a module after pooling")
        yield edit("missing-module", action, label=label, modules=modules[:kept])
