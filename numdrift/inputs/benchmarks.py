# MOVED
from numdrift.experiments.endpoint_profile import read_benchmarks  # noqa: F401
