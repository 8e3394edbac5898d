# MOVED
from numdrift.compare.setup import (
    coarser,  # noqa: F401
    rounding_in,  # noqa: F401
    when_recorded,  # noqa: F401
)
