"""Compare an engine with the reference or with another engine, and say what was found."""
