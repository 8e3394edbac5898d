"""A study in, a matplotlib figure out."""
