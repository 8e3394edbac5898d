# MOVED
from numdrift.engines.local import Sampler  # noqa: F401
