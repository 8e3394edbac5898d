# MOVED
from numdrift.engines.local import LocalGenerator  # noqa: F401
from numdrift.engines.server import ServerGenerator  # noqa: F401
