"""Generators: their logprobs, greedy text and samples."""
