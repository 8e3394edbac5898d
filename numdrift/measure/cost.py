# MOVED
from numdrift.measure.retrieval import neighbour_changes, similarity_score  # noqa: F401
from numdrift.measure.statistics import spearman  # noqa: F401
