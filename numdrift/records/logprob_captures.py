# MOVED
from numdrift.records.captures import LOGPROBS as KIND  # noqa: F401
from numdrift.records.captures import Generation, LogprobCapture, load_logprob_capture, save_logprob_capture  # noqa: F401
