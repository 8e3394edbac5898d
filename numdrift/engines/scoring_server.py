# MOVED
from numdrift.engines.server import ScoringServer  # noqa: F401
