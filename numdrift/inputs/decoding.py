# MOVED
from numdrift.inputs.source import TextFile, existing_file, read_text  # noqa: F401
