"""Errors, floors and verdicts, as plain arithmetic on arrays."""
