# MOVED
from numdrift.compare.logprobs.passes import (
    CACHED,  # noqa: F401
    SELF_COMPARISONS,  # noqa: F401
    shared_length,  # noqa: F401
)
