# MOVED
from numdrift.report.folder import unpack  # noqa: F401
