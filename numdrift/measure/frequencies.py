# MOVED
from numdrift.measure.statistics import FALSE_ALARM, Tally  # noqa: F401
