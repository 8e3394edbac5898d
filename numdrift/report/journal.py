# MOVED
from numdrift.report.folder import Journal, claim_files  # noqa: F401
