# MOVED
from numdrift.records.captures import StoredTensor, stored_tensors  # noqa: F401
