# MOVED
from numdrift.compare.rollouts.saved import (
    Rollouts,  # noqa: F401
    Sampling,  # noqa: F401
)
