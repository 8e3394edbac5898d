# MOVED
from numdrift.measure.statistics import CONFIDENCE, grouped_interval, share_interval  # noqa: F401
