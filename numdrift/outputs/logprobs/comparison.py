# MOVED
from numdrift.compare.logprobs.comparison import LogprobComparison  # noqa: F401
