# MOVED
from numdrift.records.results import Verdicts, remark  # noqa: F401
