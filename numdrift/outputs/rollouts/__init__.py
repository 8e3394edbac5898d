"""Saved rollouts: is the gap between a sampler and a trainer rounding, and if not, which side is off?"""
