# MOVED
from numdrift.inputs.model import (
    ADAPTER_CONFIG,  # noqa: F401
    ADAPTER_EXTRAS,  # noqa: F401
    ADAPTER_WEIGHTS,  # noqa: F401
    PLAIN_ADAPTER_STARTS,  # noqa: F401
    find_adapter,  # noqa: F401
    with_adapter,  # noqa: F401
)
