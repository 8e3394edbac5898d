# MOVED
from numdrift.protocol.capture import (
    NEUTRAL,  # noqa: F401
    SERVER_FLOOR,  # noqa: F401
    TOP,  # noqa: F401
    UNKNOWN_TO_TRANSFORMERS,  # noqa: F401
    Continuation,  # noqa: F401
    active,  # noqa: F401
)
