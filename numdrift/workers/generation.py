# MOVED
from numdrift.workers.shared_requests import GenerationRequests as Generation  # noqa: F401
