# MOVED
from numdrift.protocol.devices import serve_flags  # noqa: F401
