"""Runs inside the user's trainer, on its live model."""
