# MOVED
from numdrift.measure.errors import RELATIVE, Metric  # noqa: F401
from numdrift.measure.scores import ScoreMetric, score_metric  # noqa: F401
