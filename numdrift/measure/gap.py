# MOVED
from numdrift.measure.logprobs import GAP_METRICS as METRICS  # noqa: F401
from numdrift.measure.logprobs import Gap  # noqa: F401
