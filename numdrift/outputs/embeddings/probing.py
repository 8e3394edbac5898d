# MOVED
from numdrift.compare.vectors.probes import text_of_length  # noqa: F401
