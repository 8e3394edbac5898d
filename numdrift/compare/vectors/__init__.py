"""Embeddings and scores: a row of values for each input."""
