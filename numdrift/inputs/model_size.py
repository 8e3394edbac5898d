# MOVED
from numdrift.inputs.model import model_size  # noqa: F401
