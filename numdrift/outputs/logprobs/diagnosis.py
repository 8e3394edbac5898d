# MOVED
from numdrift.compare.logprobs.comparison import next_step  # noqa: F401
