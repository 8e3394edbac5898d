# MOVED
from numdrift.method.outputs.scores import bundled_inputs  # noqa: F401
