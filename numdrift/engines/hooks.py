# MOVED
from numdrift.engines.local import spec_for_hooks  # noqa: F401
