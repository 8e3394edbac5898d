# MOVED
from numdrift.report.folder import shown_in  # noqa: F401
