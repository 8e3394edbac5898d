# MOVED
from numdrift.compare.logprobs.text import CONTEXT_TOKENS  # noqa: F401
from numdrift.records.sentences import paragraph as differences  # noqa: F401
