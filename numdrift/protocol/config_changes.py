# MOVED
from numdrift.protocol.architecture import (
    changed,  # noqa: F401
    flattened,  # noqa: F401
    leaf,  # noqa: F401
    removing,  # noqa: F401
    setting,  # noqa: F401
)
