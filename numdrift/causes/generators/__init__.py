"""Causes of wrong logprobs: changes to the reference that come from the model's own files, and their proof."""
