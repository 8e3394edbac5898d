# MOVED
from numdrift.inputs.source import (
    ENCODINGS,  # noqa: F401
    LEAST_CONFIDENCE,  # noqa: F401
    LEAST_LEAD,  # noqa: F401
    TextFile,  # noqa: F401
    codec_name,  # noqa: F401
    existing_file,  # noqa: F401
    read_text,  # noqa: F401
)
