# MOVED
from numdrift.report.summary import ruled_out  # noqa: F401
