# MOVED
from numdrift.compare.vectors.judging import vectors_against  # noqa: F401
