# MOVED
from numdrift.engines.kinds.given import (
    Names,  # noqa: F401
    as_array,  # noqa: F401
    given_vectors,  # noqa: F401
)
