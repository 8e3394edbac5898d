"""Compare answers under load with what the server said to the same inputs when idle."""

from __future__ import annotations

from array import array
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from numdrift.load.plan import LoadPlan
from numdrift.load.replies import Failure, Reply
from numdrift.measure.scores import ScoreMetric, score_metric
from numdrift.measure.verdict import Limits, judge
from numdrift.records.sentences import Sentence, say

# The most that rounding in another batch may change: a vector's relative L2, and a logprob's or logit's error.
# Twice as much is wrong, and between the two it is undecided. Float32's allow for TF32.
VECTOR_LIMITS = {"float32": 2e-3, "float16": 1e-2, "bfloat16": 5e-2}
LOGPROB_LIMITS = {"float32": 0.05, "float16": 0.1, "bfloat16": 0.5}
FURTHEST_LOGIT = 100.0  # stands for a score outside 0 to 1
SWAP = 4  # how much nearer to another input's answer an answer must be, to count as that one
UNDECIDED = "undecided"
# How a well-formed reply can be wrong. These are the keys of a result's `wrong_by_kind`.
TOO_FAR = "far from the idle answer"
SWAPPED = "another input's answer"
ZERO_VECTOR = "zero vector"
TEXT_MISMATCH = "text that is not its tokens"


@dataclass
class Values:
    plan: LoadPlan
    idle: dict[str, Reply] = field(default_factory=dict)
    width: int = 0
    checked: int = 0  # requests
    forks: int = 0  # replies that chose another token where two were nearly tied
    outcomes: Counter[str] = field(default_factory=Counter)  # of requests that were not right
    errors: array = field(default_factory=lambda: array("f"))  # the largest of each checked request
    remark: Sentence | None = None  # why nothing could be checked, if so

    def _limit_in(self, assumed_dtype: str) -> float:
        limits = VECTOR_LIMITS if self.plan.endpoint == "embeddings" else LOGPROB_LIMITS
        return self.plan.tolerance or limits.get(self.plan.dtype, limits[assumed_dtype])

    @property
    def limit(self) -> float:
        """Up to this a change is rounding. Without the server's dtype, it must be rounding in any dtype."""
        return self._limit_in("float32")

    @property
    def widest_limit(self) -> float:
        """Above twice this a change is wrong. Without the server's dtype, it must be wrong in any dtype."""
        return self._limit_in("bfloat16")

    @property
    def wrong(self) -> int:
        return self.outcomes.total() - self.outcomes[UNDECIDED]

    def _by_size(self, error: float) -> str:
        verdict = judge(error, Limits(self.limit, 2 * self.widest_limit), error=error, tolerance=self.plan.tolerance)
        return {"rounding": "", "defect": TOO_FAR}.get(verdict, UNDECIDED)

    def is_wrong(self, texts: list[str], reply: Reply) -> bool:
        """Judge one well-formed reply, and count it."""
        if self.plan.generates:
            outcome = self._text_outcome(texts[0], reply)
        elif self.plan.ranks:
            outcome = self._score_outcome(texts, reply)
        else:
            outcome = self._vector_outcome(texts, reply)
        if outcome:
            self.outcomes[outcome] += 1
        return outcome not in ("", UNDECIDED)

    @cached_property
    def _score_metric(self) -> ScoreMetric:
        """Scores that all lie from 0 to 1 are taken for a sigmoid's, and compared as logits."""
        idle = np.concatenate([answer.vectors for answer in self.idle.values()])
        activations = ("sigmoid",) if 0 <= idle.min() <= idle.max() <= 1 else ()
        return score_metric(activations, [(idle, self.plan.dtype)] * 2)

    def _score_outcome(self, texts: list[str], reply: Reply) -> str:
        if not (rows := [row for row, text in enumerate(texts) if text in self.idle]):
            return ""
        assert reply.vectors is not None
        known = np.concatenate([self.idle[texts[row]].vectors for row in rows])
        error = min(float(self._score_metric.distance(reply.vectors[rows], known).max()), FURTHEST_LOGIT)
        self.checked += 1
        self.errors.append(error or float(np.abs(reply.vectors[rows] - known).max()))  # 0 only for the same bits
        return self._by_size(error)

    def _vector_outcome(self, texts: list[str], reply: Reply) -> str:
        vectors = reply.vectors
        assert vectors is not None
        self.width = self.width or vectors.shape[1]
        if vectors.shape[1] != self.width:
            raise Failure("wrong width", say("{} dimensions after {}", vectors.shape[1], self.width))
        if not vectors.any(1).all():
            return ZERO_VECTOR
        rows = [row for row, text in enumerate(texts) if text in self.idle]
        if not rows:
            return ""
        known = np.concatenate([self.idle[texts[row]].vectors for row in rows])
        gaps = np.linalg.norm(vectors[rows] - known, axis=1)
        error = float((gaps / np.linalg.norm(known, axis=1)).max())
        self.checked += 1
        self.errors.append(error)
        if error > VECTOR_LIMITS["float32"]:
            others = np.concatenate([answer.vectors for answer in self.idle.values()])
            if SWAP * np.linalg.norm(others - vectors[rows[gaps.argmax()]], axis=1).min() < gaps.max():
                return SWAPPED
        return self._by_size(error)

    def _text_outcome(self, prompt: str, reply: Reply) -> str:
        if (idle := self.idle.get(prompt)) is None:
            return ""
        self.checked += 1
        text = "".join(reply.pieces)

        def agrees(other: Reply) -> bool:
            said = "".join(other.pieces).rstrip("\ufffd")  # the limit on tokens may have cut a character in two
            return text.startswith(said) or (reply.finish != "stop" and said.startswith(text.rstrip("\ufffd")))

        swapped = bool(text) and not agrees(idle) and any(agrees(other) for other in self.idle.values() if other.pieces)
        if not (idle.places and reply.places):  # without logprobs a near tie cannot be told from a fault
            if text and agrees(idle):  # of an empty reply, only the number of tokens is known
                return ""
            return SWAPPED if swapped else UNDECIDED
        error, forked = 0.0, False
        for (token, value, _), (expected, best, top) in zip(reply.places, idle.places):
            if forked := token != expected:
                # Two logprobs must each move by half their margin to swap. An unlisted token is below all listed.
                error = max(error, (best - top.get(token, min(top.values(), default=best))) / 2)
                if token in top:
                    error, swapped = max(error, abs(value - top[token])), False
                break
            error = max(error, abs(value - best))
        self.errors.append(error)
        if swapped:
            return SWAPPED
        if not (forked or agrees(idle)):
            return TEXT_MISMATCH
        if forked and error <= self.limit:
            self.forks += 1
        return self._by_size(error)
