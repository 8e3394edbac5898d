# MOVED
from numdrift.workers.huggingface.pooling import (
    jittered,  # noqa: F401
    means_by_start,  # noqa: F401
)
