# MOVED
from numdrift.measure.retrieval import nearest  # noqa: F401
