# MOVED
from numdrift.protocol.devices import memory_limit  # noqa: F401
from numdrift.protocol.devices import processor  # noqa: F401
from numdrift.protocol.devices import versions  # noqa: F401
