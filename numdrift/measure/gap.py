"""What trainers log about the gap between their logprobs and the sampler's, summed a batch at a time."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from numdrift.measure.logprobs import CLIP

# By metric: what it is, and under which names trainers log it. d is the trainer's logprob minus the sampler's.
METRICS = {
    "mean_abs_diff": ("mean of |d|", "TRL: sampling_logp_difference/mean; slime: train_rollout_logprob_abs_diff"),
    "max_abs_diff": ("largest |d|", "TRL: sampling_logp_difference/max"),
    "prob_diff": ("mean gap in probability", "verl: rollout_probs_diff_mean"),
    "kl": ("mean of −d", "verl: kl; OpenRLHF: vllm_kl"),
    "k3_kl": ("mean of exp(d) − d − 1", "verl: k3_kl; NeMo RL: gen_kl_error; prime-rl: mismatch_kl"),
    "mult_prob_error": ("mean of exp(|d|)", "NeMo RL: token_mult_prob_error"),
    "outside_clip": (f"share of importance ratios beyond 1 ± {CLIP}", ""),
}


@dataclass
class Gap:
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
        return {name: found.get(name, self.largest if found else np.nan) for name in METRICS}
