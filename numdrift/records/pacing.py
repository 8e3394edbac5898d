# MOVED
from numdrift.records.progress import Pace, duration, paced  # noqa: F401
