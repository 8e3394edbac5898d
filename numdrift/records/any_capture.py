# MOVED
from numdrift.records.captures import load_capture  # noqa: F401
