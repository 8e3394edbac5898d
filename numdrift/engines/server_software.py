# MOVED
from numdrift.engines.connection import server_environment  # noqa: F401
