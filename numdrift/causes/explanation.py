"""What a search has tried and found, for any kind of output."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from numdrift.causes.catalogue import CATALOGUE
from numdrift.causes.dependence import Dependence
from numdrift.causes.evidence import percent
from numdrift.method.edits import Edit, Hypothesis
from numdrift.method.fit import Fit
from numdrift.outputs.stage import Look
from numdrift.records.results import Cause
from numdrift.records.sentences import Public, Sentence, paragraph, say
from numdrift.records.wording import count, listing

FEWEST_RAN = 0.25  # of a part's edits; with fewer, the model hardly let it be searched
WORTH_SAYING = 0.5  # the share of the error that suspects remove
NO_CONFIG = say("The fields of config.json were not tried, since transformers builds no model from that file alone.")
# For a cause that can be searched in part: the first of these recipe fields that an edit sets names its part.
PARTS = {
    "weights": {
        "checkpoint_part": "part of a checkpoint that was named",
        "checkpoint": "a checkpoint that was named",
        "unloaded": "a bias or norm weight left unloaded",
        "head_scale": "the head's logits scaled or shifted",
        "rewired": "two projections exchanged",
    },
    "scale": {"scaled": "a factor on the embeddings, or on one module in every layer"},
    "wiring": {"rewired": "the usual slips in the pairing of heads, residuals and the order of steps"},
    "missing-module": {
        "modules": "a module after the pooler skipped",
        "head_input": "the pooler's dense layer skipped",
        "skipped": "a norm skipped",
        "repeated": "a norm applied twice",
        "scaled": "a part of every layer skipped or doubled",
    },
    "kv-cache": {
        "kv_cache": "a KV cache in FP8",
        "unseen": "cached tokens that are not seen",
        "chunk": "context lost at a chunk's edge",
        "checkpoint": "a prefix cached with a checkpoint that was named",
        "adapter": "a prefix cached with an adapter that was named",
    },
    "state": {"state_chunk": "a recurrent state lost at a chunk's edge"},
    "position-ids": {
        "position_shift": "shifted position ids",
        "restart": "position ids that start anew behind a cached prefix",
        "position_step": "one position id for all tokens",
        "rotary": "another rotary layout",
        "rewired": "rotary positions that are off by one in decoding",
    },
    "attention-mask": {
        "window": "one sliding window in all layers",
        "attention": "one full causal or bidirectional mask in all layers",
    },
    "precision": {
        "weights": "weights rounded to a lower dtype",
        "keeps_half_casts": "the casts to half precision in transformers' own code",
        "rounded_in": "some steps rounded to a lower dtype",
        "rotary": "rotary angles in half precision",
        "logits_in": "a head in half precision",
        "logits_rounded": "a head in half precision",
    },
    "quantization": {"weights": "weights quantized by rounding to nearest"},
    "prompt": {"prompt": "a declared or well-known prefix", "chat": "the chat template applied or not"},
    "truncation": {"max_length": "truncation at another number of tokens", "max_characters": "a limit in characters"},
    "adapter": {
        "adapter": "an adapter that was named",
        "adapter_scale": "the adapter lost or at another scale",
        "adapter_skips": "the adapter applied in part",
    },
    "routing": {
        "routing": "the runner-up expert, or other weights for the chosen ones",
        "scaled": "the experts' output scaled",
    },
    "logprob-mode": {
        "as_logits": "logits in place of logprobs",
        "temperature_power": "the temperature left out or applied twice",
        "logit_scale": "another temperature",
        "value_offset": "a constant added to every logprob",
        **dict.fromkeys(("top_k", "top_p", "min_p"), "top-k, top-p or min-p in the logprobs"),
    },
}


class Trial(NamedTuple):
    edit: Edit
    ratio: float  # the error that it leaves on the screened rows, over the floor


@dataclass(frozen=True)
class Explanation:
    precision: str  # of the floor that the ratios refer to
    limit: float  # the largest ratio that is a match
    causes: list[Cause] = field(default_factory=list)
    hypothesis: Hypothesis = ()  # the edits that the causes are about
    alike: list[Edit] = field(default_factory=list)  # others with the same effect as one of those
    fit: Fit | None = None  # with those edits
    solved: bool = False  # nothing is left above the floor
    left: float = np.nan  # the noise ratio of all rows after all causes
    removed: float = np.nan  # the share of the error that the edits remove
    unedited: float = np.nan  # the ratio on the screened rows, like the trials'
    trials: list[Trial] = field(default_factory=list)  # single edits that had an effect, the closest first
    ran: Mapping[Edit, bool] = field(default_factory=dict)  # each edit put in, and whether the model could run it
    ruled_out: list[str] = field(default_factory=list)
    follows: list[Dependence] = field(default_factory=list)  # what an unexplained error depends on
    look: Look = field(default_factory=Look)  # inside the engine, if it was traced
    stopped: Sentence = field(default_factory=Sentence)  # why the search did not try everything, and what to do

    @property
    def confirmed(self) -> list[str]:
        return list(dict.fromkeys(found.id for found in self.causes if found.evidence == "confirmed"))

    @property
    def stage(self) -> str:
        return self.look.placement.stage if self.look.placement else ""

    @property
    def where(self) -> str | None:
        return self.stage or next(filter(None, (CATALOGUE[name].where for name in self.confirmed)), None)

    @property
    def unexplained(self) -> list[int]:
        """The rows that are still wrong with all causes replayed."""
        if self.fit is None or self.solved:
            return []
        return [self.fit.output.numbers[row] for row in self.fit.failing]

    @property
    def by_size(self) -> str:
        """A cause that is emulated in size only, and so has raised the floor."""
        noise = self.fit.noise if self.fit else None
        return noise.cause if noise and noise.evidence else ""

    @property
    def lower_precision(self) -> bool | None:
        """Whether a lower dtype's signature was found; None if it was not in question."""
        noise = self.fit.noise if self.fit else None
        return noise.evidence == "confirmed" if noise and noise.cause == "precision" else None

    @property
    def closest_by_cause(self) -> list[Trial]:
        """An edit that was taken stands for its cause."""
        closest: dict[str, Trial] = {}
        for trial in sorted(self.trials, key=lambda trial: trial.edit not in self.hypothesis):
            closest.setdefault(trial.edit.cause, trial)
        return list(closest.values())

    @property
    def table(self) -> pd.DataFrame:
        """The edits that were tried, and the error that each leaves, as a multiple of the floor."""
        return _table(self.trials)

    @property
    def table_by_cause(self) -> pd.DataFrame:
        return _table(self.closest_by_cause)

    @property
    def metrics(self) -> dict[str, Any]:
        return {
            "noise_ratio_explained": self.left,
            "model_parts": sorted({name for item in self.hypothesis for name in item.names}),
            **cleared(self.ran, self.ruled_out),
            "search_stopped": bool(self.stopped),
            **(self.look.placement.metrics if self.look.placement else {}),
        }

    @property
    def place(self) -> Sentence:
        """What the trace has shown. Its details matter only while no cause is confirmed."""
        if (placement := self.look.placement) is None:
            return paragraph(None if self.confirmed else self.look.remark)
        created = say("The error is created at {}.", Public(placement.stage))
        return paragraph(created, placement.on_which_rank, None if self.confirmed else placement.description)

    def sentences(self) -> list[Sentence]:
        sentences = [self.place]
        if self.causes:
            sentences.append(what_is_known(self.causes, self.removed))
        elif not self.stopped:
            tried = count(len(self.trials), "change")
            sentences.append(say("No cause is confirmed; {} to the model had an effect and were tried.", tried))
        return [*sentences, self.stopped] if self.stopped else sentences


def _table(trials: list[Trial]) -> pd.DataFrame:
    rows = [(trial.edit.cause, trial.edit.action.replace("`", ""), trial.ratio) for trial in trials]
    return pd.DataFrame(rows, columns=["cause", "action", "ratio"])


def _part(item: Edit) -> str:
    """Empty where the cause's own name says it."""
    return next((words for name, words in PARTS.get(item.cause, {}).items() if name in item.fields), "")


def cleared(ran: Mapping[Edit, bool], causes: Collection[str]) -> dict[str, Any]:
    """The metrics of what is ruled out. `ran` has each edit that was put in, and `causes` those that did not fit."""
    edits = Counter((item.cause, _part(item)) for item in ran if item.cause in causes)
    runs = Counter((item.cause, _part(item)) for item in ran if ran[item])
    tried = [
        {"cause": name, "part": part, "edits": total, "ran": runs[name, part]}
        for (name, part), total in edits.items()
        if runs[name, part] >= FEWEST_RAN * total
    ]
    return {"ruled_out": list(dict.fromkeys(entry["cause"] for entry in tried)), "tried": tried}


def what_is_known(causes: Sequence[Cause], removed: float) -> Sentence:
    """`removed` is the share of the error that the causes' edits remove together."""

    def named(found: Sequence[Cause]) -> Sentence:
        ids = [Public(name) for name in dict.fromkeys(each.id for each in found)]
        return say("cause: {}", ids[0]) if len(ids) == 1 else say("causes: {}", listing(ids))

    if confirmed := [found for found in causes if found.evidence == "confirmed"]:
        return say("Confirmed {}.", named(confirmed))
    if not causes:
        return say("No cause is confirmed.")
    known = say("Suspected {}.", named(causes))
    if removed >= WORTH_SAYING:
        known += say(" The closest fit removes {} of the error, which alone is no proof.", percent(removed))
    return known
