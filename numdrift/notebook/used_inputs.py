# MOVED
from numdrift.notebook.inputs import described  # noqa: F401
