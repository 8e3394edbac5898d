# MOVED
from numdrift.experiments.batch_effects import (
    FACTORS,  # noqa: F401
    IN_WORDS,  # noqa: F401
    LEVEL_NAMES,  # noqa: F401
)
