# MOVED
from numdrift.protocol.architecture import (
    TIE_WEIGHT,  # noqa: F401
    TIES,  # noqa: F401
)
