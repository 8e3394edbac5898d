"""A file of rollouts with what the user said about it, checked against the model. And what in it is not judged."""

from __future__ import annotations

import contextlib
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from pydantic import Field

from numdrift.compare.setup import Setup
from numdrift.engines.keys import QUANTIZED
from numdrift.engines.logprob_replay import SAMPLED, Float64Sample, LogprobReplay, TokenSequence
from numdrift.engines.reference import Reference
from numdrift.engines.spec import EngineSpec
from numdrift.inputs.limits import some_of
from numdrift.inputs.parameters import Checked
from numdrift.inputs.rollouts import RolloutFile
from numdrift.inputs.rollouts.layouts import ONLY_TEXT
from numdrift.inputs.rollouts.rollout import OF_TRAINERS, OWN, SIDES, Rollout
from numdrift.measure.patterns import sensitivity
from numdrift.records.errors import InputError
from numdrift.records.public_names import marked_setting
from numdrift.records.results import Finding, unjudged
from numdrift.records.sentences import Public, Sentence, UserText, paragraph, say
from numdrift.records.wording import code, count, listing

FILTERS = ("top_k", "top_p", "min_p")
NO_FILTERS = (0, 1.0, 0.0)
ENOUGH_TO_COUNT = 20_000  # distinct tokens


class Sampling(Checked):
    """What the rollouts were sampled with. What a record itself states comes first."""

    temperature: float = Field(1.0, ge=0, le=100)
    top_k: int = Field(0, ge=-1)
    top_p: float = Field(1.0, gt=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)

    @property
    def filters(self) -> tuple[int, float, float]:
        return max(self.top_k, 0), self.top_p, self.min_p


@dataclass
class Contents:
    """What one reading of the file shows. The counters count rollouts."""

    count: int = 0
    tokens: int = 0  # that are judged
    longest: int = 0
    opening: list[int] = field(default_factory=list)  # of the longest
    unpadded: int = 0  # how many lost padding that no mask marked
    ends_in_padding: int = 0  # how many end in several padding tokens that no mask leaves out
    has_temperature: bool = False  # other than 1
    fields: dict[str, str] = field(default_factory=dict)  # by side, also where the field is null
    left_over: set[str] = field(default_factory=set)
    set_aside: set[str] = field(default_factory=set)
    with_side: Counter[str] = field(default_factory=Counter)
    with_values: Counter[str] = field(default_factory=Counter)  # other than 0, which is a placeholder
    with_both: int = 0
    with_equal_sides: int = 0
    _outline: array = field(default_factory=lambda: array("i"))
    _weights: dict[int, float] = field(default_factory=dict)  # by a hash of a token and all in front of it

    def add(self, rollout: Rollout) -> None:
        logprobs = rollout.logprobs
        self.count += 1
        self.tokens += len(rollout.positions)
        if len(rollout.ids) > self.longest:
            self.longest, self.opening = len(rollout.ids), rollout.ids[: SAMPLED + 1].tolist()
        sizes = [rollout.row, len(rollout.ids), len(rollout.positions), rollout.positions[0]]
        self._outline.extend([*sizes, rollout.temperature != 1, *(side in logprobs for side in SIDES)])
        self.has_temperature |= rollout.temperature != 1
        self.fields = rollout.fields.by_side | self.fields
        self.left_over.update(rollout.fields.left_over)
        self.set_aside.update(rollout.fields.set_aside)
        self.with_side.update(list(logprobs))
        self.with_values.update(side for side, values in logprobs.items() if np.any(values != 0))
        if len(logprobs) == len(SIDES):
            self.with_both += 1
            self.with_equal_sides += np.array_equal(logprobs["sampler"], logprobs["trainer"], equal_nan=True)
        if len(self._weights) < ENOUGH_TO_COUNT:
            context = hash(rollout.ids[: rollout.positions[0]].tobytes())
            weights = sensitivity(np.nan_to_num(np.min([*logprobs.values()], axis=0), nan=-np.inf))
            for token, weight in zip(rollout.ids[rollout.positions].tolist(), weights.tolist()):
                context = hash((context, token))
                self._weights[context] = self._weights.get(context, 0) + weight

    @property
    def outline(self) -> pd.DataFrame:
        """By rollout: its `tokens`, how many are `judged`, the `first` of those, if it is `tempered`, its sides."""
        columns = ["row", "tokens", "judged", "first", "tempered", *SIDES]
        return pd.DataFrame(np.array(self._outline).reshape(-1, len(columns)), columns=columns).set_index("row")

    @property
    def independent_tokens(self) -> float:
        """How many tokens decide a mean error. Copies share theirs, and nearly certain tokens have little."""
        weights = np.array(list(self._weights.values()))
        return float(weights.sum() ** 2 / (weights**2).sum())

    @property
    def has_equal_sides(self) -> bool:
        return 0 < self.with_both == self.with_equal_sides and len(self.with_values) == len(SIDES)

    @property
    def trainer_is_a_copy(self) -> bool:
        """A trainer's field for the old policy may just repeat the sampler's, as under verl's `bypass_mode`."""
        return self.has_equal_sides and self.fields["trainer"] != OWN["trainer"]

    @property
    def sides(self) -> tuple[str, ...]:
        """Those that can be judged."""
        return SIDES[:1] if self.trainer_is_a_copy else tuple(side for side in SIDES if self.with_values[side])


@dataclass(frozen=True, repr=False)
class Rollouts:
    """The rollouts stay in their file, and are read each time that they are needed."""

    spec: EngineSpec
    file: RolloutFile
    reference: Reference
    sampling: Sampling
    contents: Contents = field(default_factory=Contents)
    is_live: bool = False  # the model is the trainer itself, which so cannot have older weights
    is_self_scored: bool = False  # numdrift had the live model compute the trainer's logprobs

    @property
    def count(self) -> int:
        return self.contents.count

    @property
    def tokens(self) -> int:
        return self.contents.tokens

    @property
    def sides(self) -> tuple[str, ...]:
        return self.contents.sides

    def setup_of(self, side: str) -> Setup:
        """The trainer is taken to have the sampler's dtype, unless that is quantized or the trainer is live."""
        stated, reference = self.spec.get("dtype"), self.reference
        if side == "trainer":
            stated = self.spec.get("trainer_dtype", None if stated in QUANTIZED or self.is_live else stated)
        is_quantized = stated in QUANTIZED or bool(reference.facts["quantization"])
        return Setup(stated, is_quantized and not reference.follows_quantization, self.spec.engine)

    @cached_property
    def sample(self) -> Float64Sample:
        return Float64Sample(self.reference, self.contents.opening, self.reference.device_for(None))

    def replay(
        self, sequences: Mapping[int, TokenSequence], is_search: bool, keeps_states: bool = True
    ) -> LogprobReplay:
        device, independent_tokens = self.reference.device_for(None), self.contents.independent_tokens
        return LogprobReplay(
            self.reference, sequences, device, is_search, keeps_states, independent_tokens, self.sample
        )

    def __iter__(self) -> Iterator[Rollout]:
        return (self._prepared(rollout) for rollout in self.file)

    def __repr__(self) -> str:
        return f"<{count(self.count, 'rollout')} of {self.spec.subject}, with logprobs of the {listing(self.sides)}>"

    def _prepared(self, saved: Rollout) -> Rollout:
        settings = self.sampling.model_dump() | saved.settings
        return replace(saved.without_first(self._padding(saved)), settings=settings)

    def _padding(self, rollout: Rollout) -> int:
        facts = self.reference.facts
        padding = int((rollout.ids[: rollout.start] != facts["pad_id"]).argmax()) if rollout.may_be_padded else 0
        if facts["pad_id"] != facts["bos_id"]:
            return padding
        if padding > 1:
            raise self.file.refusal(
                rollout.record,
                say(
                    "starts with padding that cannot be told from this model's first token. Save its `prompt_mask` or"
                    " `attention_mask` too."
                ),
            )
        return 0


def require_room(spec: EngineSpec, reference: Reference) -> None:
    """For the file's longest rollout. This needs no weights, and no reading where the model's longest would fit."""
    precision = "float32" if "float32" in (spec.get("dtype"), spec.get("trainer_dtype")) else "bfloat16"
    if not reference.lack_of_room(reference.model.size().positions, precision):
        return
    longest = 0
    with contextlib.suppress(InputError):  # a bad line is told when the file is opened
        for saved in RolloutFile(spec.get("path"), spec.get("key", "")):
            longest = max(longest, len(saved.ids))
    if problem := reference.lack_of_room(longest, precision):
        raise InputError(problem)


def open_rollouts(spec: EngineSpec, reference: Reference, sampling: dict[str, Any]) -> Rollouts:
    """Reads the whole file, so that a bad line is refused before the slow part."""
    file, key = RolloutFile(spec.get("path"), spec.get("key", "")), spec.get("key")
    if not reference.runs:
        raise InputError(say("Rollouts are judged against the reference, and `reference` is `none`. Leave that out."))
    rollouts, filters = Rollouts(spec, file, reference, Sampling.checked(sampling)), None
    require_room(spec, reference)
    for saved in file:
        rollout = rollouts._prepared(saved)
        own = {name: rollout.settings[name] for name in FILTERS}
        own["top_k"] = max(int(own["top_k"]), 0)
        if filters not in (None, own):
            raise file.refusal(saved.record, say("states other filters than the first. Save a file for each setting."))
        if problem := _misfit(rollout, reference):
            raise file.refusal(saved.record, problem)
        filters = own
        rollouts.contents.add(rollout)
        rollouts.contents.ends_in_padding += (rollout.ids[rollout.start :][-2:] == reference.facts["pad_id"]).sum() == 2
        rollouts.contents.unpadded += len(rollout.ids) < len(saved.ids)
    contents, path = rollouts.contents, marked_setting("path", str(file.path))
    if key and contents.count and not any(contents.with_side[s] for s, name in contents.fields.items() if name == key):
        others = UserText(some_of(sorted({*contents.fields.values(), *contents.set_aside} - {key})))
        raise InputError(say("{} has no logprobs in `{}`. Set `key` to one of: {}.", path, UserText(key), others))
    if not contents.sides:
        raise InputError(say("{} holds no logprob to judge. Check the file, and its masks.", path))
    return replace(rollouts, sampling=Sampling.checked({**sampling, **(filters or {})}))


def _misfit(rollout: Rollout, reference: Reference) -> Sentence:
    """Why the model cannot score this rollout."""
    ids, name, facts = rollout.ids, marked_setting("model", reference.model.source.name), reference.facts
    if len(outside := ids[(ids < 0) | (ids >= facts["vocabulary"])]):
        return say(
            "has the token id {}, and {} has ids from 0 to {}. Name the model that made the rollouts.",
            UserText(outside[0]),
            name,
            facts["vocabulary"] - 1,
        )
    if np.isin(np.delete(ids, rollout.positions), facts["media_token_ids"]).any():
        return say("has tokens that stand for images, audio or video. {}", Public(ONLY_TEXT))
    if len(ids) > facts["position_limit"]:
        return say(
            "has {:,} tokens, and {} has {:,} positions. Cut it, or name the checkpoint with the longer context.",
            len(ids),
            name,
            facts["position_limit"],
        )
    return Sentence()


def not_judged(rollouts: Rollouts) -> list[Finding]:
    """What the file holds, or should hold, and gets no verdict."""
    contents = rollouts.contents
    findings = [_missing(rollouts, side) for side in SIDES if side not in contents.sides]
    for side in contents.sides:
        if lacking := contents.count - contents.with_side[side]:
            why = say(
                "The {}'s logprobs are missing in {:,} of {}. Save them for all, or leave those rollouts out.",
                Public(side),
                lacking,
                count(contents.count, "rollout"),
            )
            findings.append(_about(rollouts, side, say("rest of the {}", Public(side)), why))
    if contents.left_over:
        why = say(
            "The file has more logprobs, which were not judged: {}. Save the sampler's as `logprobs` and the trainer's"
            " as `trainer_logprobs`, or name the one to judge with `key=`.",
            UserText(some_of(sorted(contents.left_over))),
        )
        findings.append(unjudged(say("{} / other logprobs", rollouts.spec.subject), why))
    return findings


def _about(rollouts: Rollouts, side: str, part: Sentence, why: Sentence) -> Finding:
    """With `key`, the user has asked for that field alone."""
    subject, key = say("{} / {}", rollouts.spec.subject, part), rollouts.spec.get("key")
    if key and key != rollouts.contents.fields.get(side):
        return Finding(subject, "not-run", why)
    return unjudged(subject, why)


def _missing(rollouts: Rollouts, side: str) -> Finding:
    contents, spec, name = rollouts.contents, rollouts.spec, Public(side)
    if contents.trainer_is_a_copy:
        why = say(
            "The trainer's logprobs have the same bits as the sampler's, so they may be a copy, as under verl's"
            " `bypass_mode`. Save those that the trainer computes itself as {}.",
            code(OWN[side]),
        )
        return _about(rollouts, side, name, why)
    if contents.with_side[side]:
        why = say("All of the {}'s logprobs are 0, as placeholders are. Save its real values.", name)
        return _about(rollouts, side, name, why)
    subject = say("{} / {}", spec.subject, name)
    why = say("The file holds no logprobs of the {}, so that side was not judged.", name)
    # A server's replies have no other side. What a trainer saved should have both.
    is_of_trainer = any(key in OF_TRAINERS[own] for own, key in contents.fields.items())
    is_expected = side in contents.fields or (side == "trainer" and spec.get("trainer_dtype"))
    if (is_expected or is_of_trainer) and not spec.get("key"):
        remedy = say("Add them as {}. To judge one side alone, name its field with `key=`.", code(OWN[side]))
        return unjudged(subject, paragraph(why, remedy))
    return Finding(subject, "not-run", why)


def notes_on(rollouts: Rollouts) -> list[Sentence]:
    contents, notes = rollouts.contents, []
    for side in contents.sides:
        if (key := contents.fields[side]) not in (OWN[side], *OF_TRAINERS[side], "log_probs"):
            notes.append(say("`{}` was read as the {}'s logprobs.", UserText(some_of([key])), Public(side)))
    if contents.set_aside:
        keys = UserText(some_of(sorted(contents.set_aside)))
        notes.append(say("These were left out, as another model's or by `key`: {}.", keys))
    if rollouts.is_self_scored:
        notes.append(
            say(
                "The live model scored each sequence by itself, so the code that gives your loss its logprobs was not"
                " judged. For that, add them as `trainer_logprobs`."
            )
        )
    if contents.unpadded:
        notes.append(say("Padding tokens were taken off the start of {}.", count(contents.unpadded, "prompt")))
    return notes
