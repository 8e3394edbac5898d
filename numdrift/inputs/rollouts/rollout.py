"""One rollout, whoever saved it, and which fields of its record hold the sampler's and the trainer's logprobs."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

OWN = {"sampler": "logprobs", "trainer": "trainer_logprobs"}
OF_TRAINERS = {
    "sampler": (
        *("sampling_per_token_logps", "rollout_log_probs", "rollout_logprobs", "generation_logprobs"),
        *("inference_logprobs", "completion_logprobs"),
    ),
    "trainer": ("old_per_token_logps", "old_log_probs", "prev_logprobs", "action_log_probs"),
}
UNSPECIFIC = {"sampler": "logprobs", "trainer": "log_probs"}  # these give way to a name that tells its side
TELLS = {
    "sampler": re.compile("sampl|rollout|inference|generation|vllm|sglang", re.IGNORECASE),
    "trainer": re.compile("train|actor|learner|fsdp|megatron", re.IGNORECASE),
}
LOGPROBS = re.compile("log_?p(rob(abilit(y|ies))?)?s?(?![a-z])", re.IGNORECASE)
DERIVED = re.compile("diff|ratio(?!n)|delta|mask|mode$", re.IGNORECASE)
OF_OTHER_TOKENS = re.compile("(^|_)(top|topk|prompt|input)_", re.IGNORECASE)
OF_ANOTHER_MODEL = re.compile("(^|[_.])(ref|reference|base|teacher)([_.]|$)", re.IGNORECASE)

SIDES = ("sampler", "trainer")
SETTINGS = {"temperature": 100, "top_k": 2**31, "top_p": 1, "min_p": 1}  # with the highest value of each


@dataclass(frozen=True)
class Fields:
    by_side: dict[str, str]
    left_over: tuple[str, ...]  # logprobs of this model that no side took
    set_aside: tuple[str, ...]  # those of another model, or that the user passed over with `key`


def holds_logprobs(name: str) -> bool:
    return bool(LOGPROBS.search(name)) and not DERIVED.search(name)


def side_of(name: str) -> str | None:
    """None if the name does not tell."""
    if OF_OTHER_TOKENS.search(name):
        return None
    sides = [side for side in TELLS if name in OF_TRAINERS[side]] or [s for s in TELLS if TELLS[s].search(name)]
    return sides[0] if len(sides) == 1 else None


def fields_among(names: Collection[str], key: str = "") -> Fields:
    """`names` hold logprobs. `key` is the user's choice: the sampler's field, or the trainer's if its name says so."""
    foreign = [name for name in names if OF_ANOTHER_MODEL.search(name) and name != key]
    known = [OWN["trainer"], *OF_TRAINERS["sampler"], *OF_TRAINERS["trainer"]]
    free = [name for name in dict.fromkeys([*known, *names]) if name in names and name not in (*foreign, key)]
    by_side: dict[str, str] = {}
    if key:
        side = side_of(key) or ("trainer" if key == UNSPECIFIC["trainer"] else "sampler")
        by_side[side] = key
        free = [name for name in free if name != UNSPECIFIC[side]]
    if all(name in free for name in OWN.values()):
        by_side = OWN | by_side
    for name in free:
        if told := side_of(name):
            by_side.setdefault(told, name)
    for side, name in UNSPECIFIC.items():
        if name in free:
            by_side.setdefault(side, name)
    if UNSPECIFIC["sampler"] in free and UNSPECIFIC["sampler"] not in by_side.values():
        by_side.setdefault("trainer", UNSPECIFIC["sampler"])
    rest = [name for name in names if name not in by_side.values()]
    left_over = tuple(name for name in rest if not key and name not in foreign)
    return Fields(by_side, left_over, tuple(name for name in rest if name not in left_over))


class Malformed(Exception):
    """Its message goes on from "FILE, line N, "."""


@dataclass(frozen=True)
class Rollout:
    ids: np.ndarray  # up to the last token that counts
    positions: np.ndarray  # of the tokens that count: those that the model sampled, and no mask leaves out
    logprobs: dict[str, np.ndarray]  # by side, for those tokens
    start: int  # the prompt's length
    settings: dict[str, float]  # those that it states
    record: int  # its number in the file, from 1
    fields: Fields
    row: int = 0  # its number among all of the file's rollouts, from 0
    may_be_padded: bool = False  # its trainer pads prompts on the left, and the record has no mask for that

    @property
    def temperature(self) -> float:
        """Engines report greedy tokens' logprobs as they are."""
        return self.settings.get("temperature") or 1.0

    def without_first(self, tokens: int) -> Rollout:
        return replace(self, ids=self.ids[tokens:], positions=self.positions - tokens, start=self.start - tokens)
