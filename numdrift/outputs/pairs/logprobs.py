# MOVED
from numdrift.compare.logprobs.against import LogprobGap as LogprobPair  # noqa: F401
from numdrift.compare.logprobs.against import compare_generators  # noqa: F401
