# MOVED
from numdrift.protocol.architecture import (
    FAMILIES,  # noqa: F401
    POST_NORM,  # noqa: F401
    PRE_NORM,  # noqa: F401
    TOKEN_TABLES,  # noqa: F401
    TOWARD_ZERO,  # noqa: F401
    BlockLayout,  # noqa: F401
)
