# MOVED
from numdrift.compare.vectors.comparison import VectorComparison as VectorPair  # noqa: F401
from numdrift.compare.vectors.judging import (
    compare_engines,  # noqa: F401
    with_movement,  # noqa: F401
)
