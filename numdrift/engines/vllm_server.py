# MOVED
from numdrift.engines.local import served  # noqa: F401
