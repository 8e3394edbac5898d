# MOVED
from numdrift.engines.keys import (
    DTYPES,  # noqa: F401
    QUANTIZED,  # noqa: F401
    parse_dtype,  # noqa: F401
    parse_version,  # noqa: F401
)
from numdrift.engines.options import (
    REMOVED,  # noqa: F401
    edited,  # noqa: F401
)
from numdrift.engines.spec import (
    EngineSpec,  # noqa: F401
    named_specs,  # noqa: F401
    parse_spec,  # noqa: F401
    with_unique_subjects,  # noqa: F401
)
