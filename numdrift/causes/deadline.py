# MOVED
from numdrift.method.deadline import SEARCH_MINUTES, OutOfTime, time_limit  # noqa: F401
