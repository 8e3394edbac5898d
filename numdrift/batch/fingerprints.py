# MOVED
from numdrift.batch.resuming import fingerprint  # noqa: F401
