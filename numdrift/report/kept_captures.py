# MOVED
from numdrift.report.folder import capture_path  # noqa: F401
