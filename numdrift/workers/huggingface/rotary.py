# MOVED
from numdrift.workers.huggingface.module_edits import (
    edit_rotary,  # noqa: F401
    rotary_modules,  # noqa: F401
)
