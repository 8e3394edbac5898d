# MOVED
from numdrift.report.summary import SUSPECTS, ruled_out  # noqa: F401
