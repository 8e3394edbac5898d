# MOVED
from numdrift.compare.rollouts.comparison import suspects_named  # noqa: F401
