# MOVED
from numdrift.notebook.definitions import check_names, find_notebooks  # noqa: F401
