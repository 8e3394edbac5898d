"""Logprob errors against their floor, and their effect on importance ratios in reinforcement learning."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from numdrift.measure.patterns import sensitivity
from numdrift.measure.verdict import Limits

CLIP = 0.2  # PPO's usual range for the importance ratio
PLAUSIBLE_FLOOR = 1.0  # mean absolute error of a logprob
FEWEST_FOR_MEDIAN = 64
FEWEST_FOR_A_FLOOR = 24  # independent tokens
# By metric: what it is, and under which names trainers log it. d is the trainer's logprob minus the sampler's.
GAP_METRICS = {
    "mean_abs_diff": ("mean of |d|", "TRL: sampling_logp_difference/mean; slime: train_rollout_logprob_abs_diff"),
    "max_abs_diff": ("largest |d|", "TRL: sampling_logp_difference/max"),
    "prob_diff": ("mean gap in probability", "verl: rollout_probs_diff_mean"),
    "kl": ("mean of −d", "verl: kl; OpenRLHF: vllm_kl"),
    "k3_kl": ("mean of exp(d) − d − 1", "verl: k3_kl; NeMo RL: gen_kl_error; prime-rl: mismatch_kl"),
    "mult_prob_error": ("mean of exp(|d|)", "NeMo RL: token_mult_prob_error"),
    "outside_clip": (f"share of importance ratios beyond 1 ± {CLIP}", ""),
}


def logprob_limits(precision: str) -> Limits:
    # Float32 errors add up over a vocabulary and every layer's sums, whose order differs between libraries.
    return Limits(10.0, 25.0) if precision == "float32" else Limits(2.5, 4.0)


def logprob_ratio(errors: np.ndarray, floor: np.ndarray, without_ties: np.ndarray | None = None) -> float:
    """Mean error over mean floor, or the worst over the worst if that is more: a fault may hit one position.

    The worst counts half, since a maximum of heavy-tailed errors varies far more than their mean. Near ties between
    experts raise the floor, but touch few tokens, so there the median error is also set against the floor
    `without_ties`.
    """
    if not len(errors) or not 0 < floor.mean() < PLAUSIBLE_FLOOR:
        return np.nan
    errors = np.nan_to_num(errors, nan=np.inf, posinf=np.inf)
    ratio = mean_and_worst(errors.mean(), errors.max(), floor.mean(), floor.max())
    if without_ties is None or len(errors) < FEWEST_FOR_MEDIAN or not np.median(without_ties):
        return ratio
    return max(ratio, float(np.median(errors) / np.median(without_ties)))


def mean_and_worst(mean: float, worst: float, mean_floor: float, worst_floor: float) -> float:
    return float(max(mean / mean_floor, worst / worst_floor / 2))


def floor_of_few(truth: np.ndarray, typical: float, independent_tokens: float) -> np.ndarray:
    """A few tokens' own rounding errors may all be small by chance, and an engine's large.

    So they get what is `typical` of an unlikely token, scaled to their probability, with room for that chance.
    """
    return typical * sensitivity(truth) * (1 + 1 / np.sqrt(independent_tokens))


def importance_figures(trainer: np.ndarray, sampler: np.ndarray) -> dict[str, float]:
    """From both sides' logprobs of tokens that `sampler` drew."""
    with np.errstate(all="ignore"):
        gap = trainer - sampler
        ratios = np.exp(gap)
        return {
            "mean_ratio": float(ratios.mean()),
            "min_ratio": float(ratios.min()),
            "max_ratio": float(ratios.max()),
            "k3_kl": float((np.expm1(gap) - gap).mean()),
            "outside_clip": float(1 - (np.abs(ratios - 1) <= CLIP).mean()),
        }


@dataclass
class Gap:
    """What trainers log about the gap between their logprobs and the sampler's, summed a batch at a time."""

    tokens: int = 0
    largest: float = 0.0
    sums: dict[str, float] = field(default_factory=dict)

    def add(self, trainer: np.ndarray, sampler: np.ndarray) -> None:
        is_finite = np.isfinite(trainer) & np.isfinite(sampler)
        trainer, sampler = trainer[is_finite], sampler[is_finite]
        gap = trainer - sampler
        with np.errstate(over="ignore", invalid="ignore"):
            terms = {
                "mean_abs_diff": np.abs(gap),
                "prob_diff": np.abs(np.exp(trainer) - np.exp(sampler)),
                "kl": -gap,
                "k3_kl": np.expm1(gap) - gap,
                "mult_prob_error": np.exp(np.abs(gap)),
                "outside_clip": np.abs(np.expm1(gap)) > CLIP,
            }
        self.sums = {name: self.sums.get(name, 0.0) + float(values.sum()) for name, values in terms.items()}
        self.tokens, self.largest = self.tokens + len(gap), max(self.largest, float(np.abs(gap).max(initial=0)))

    @property
    def figures(self) -> dict[str, float]:
        found = {name: total / self.tokens for name, total in self.sums.items()} if self.tokens else {}
        return {name: found.get(name, self.largest if found else np.nan) for name in GAP_METRICS}
