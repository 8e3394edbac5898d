# MOVED
from numdrift.workers.shared_requests import InspectionRequests as Inspection  # noqa: F401
