# MOVED
from numdrift.records.results import COMMIT, Inputs  # noqa: F401
from numdrift.records.sentences import LEFT_OUT  # noqa: F401
