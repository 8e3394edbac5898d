# MOVED
from numdrift.compare.measurement import (
    WORST_FIRST,  # noqa: F401
    Measurement,  # noqa: F401
    with_warning,  # noqa: F401
)
