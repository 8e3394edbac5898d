# MOVED
from numdrift.engines.kinds.file import (
    read_recorded,  # noqa: F401
    read_saved,  # noqa: F401
    require_file,  # noqa: F401
    texts_of,  # noqa: F401
)
