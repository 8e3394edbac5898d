"""Readers for what users bring: texts, scored pairs, vectors, models and parameters."""
