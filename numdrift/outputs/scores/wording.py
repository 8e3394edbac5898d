# MOVED
from numdrift.compare.vectors.scores import ScoreComparison as Scores  # noqa: F401
