# MOVED
from numdrift.compare.logprobs.sampling import shipped_defaults  # noqa: F401
