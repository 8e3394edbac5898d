"""Saved rollouts of reinforcement learning: the logprobs of a sampler and of a trainer."""
