# MOVED
from numdrift.protocol.devices import (
    memory_limit,  # noqa: F401
    processor,  # noqa: F401
    versions,  # noqa: F401
)
