"""Errors, floors and verdicts, as plain arithmetic on arrays."""

from numdrift.measure.errors import norms  # noqa: F401  # MOVED
