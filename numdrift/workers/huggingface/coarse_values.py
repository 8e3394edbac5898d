# MOVED
from numdrift.workers.huggingface.module_edits import (
    coarsen,  # noqa: F401
    dynamically_quantized,  # noqa: F401
    statically_quantized,  # noqa: F401
)
