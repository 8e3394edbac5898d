# MOVED
from numdrift.workers.serving import report_progress as report  # noqa: F401
