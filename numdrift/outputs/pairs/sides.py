# MOVED
from numdrift.compare.pair import (
    as_other_side,  # noqa: F401
    causes_of,  # noqa: F401
    hidden_by_agreement,  # noqa: F401
    metrics_of,  # noqa: F401
    precisions_of,  # noqa: F401
    refuse_other_models,  # noqa: F401
    which_side,  # noqa: F401
    without_reference,  # noqa: F401
)
