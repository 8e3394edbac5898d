# MOVED
from numdrift.compare.rollouts.comparison import RolloutComparison  # noqa: F401
