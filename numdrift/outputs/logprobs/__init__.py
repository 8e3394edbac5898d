"""A generator's tokens and their logprobs."""
