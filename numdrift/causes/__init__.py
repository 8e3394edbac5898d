"""Name the cause of a mismatch: edit the reference recipe until it reproduces the engine."""
