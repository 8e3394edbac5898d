"""Rerankers and classifiers. Their outputs travel as vectors, with a value for each label."""
