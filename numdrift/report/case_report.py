# MOVED
from numdrift.report.report import CaseReport  # noqa: F401
