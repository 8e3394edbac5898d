# MOVED
from numdrift.experiments.remedies import best_of  # noqa: F401
