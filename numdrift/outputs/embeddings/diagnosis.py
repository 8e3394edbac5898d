# MOVED
from numdrift.compare.vectors.diagnosis import (
    Diagnosis,  # noqa: F401
    explain,  # noqa: F401
)
