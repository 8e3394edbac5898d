# MOVED
from numdrift.compare.logprobs.tokens import pattern_in_words  # noqa: F401
