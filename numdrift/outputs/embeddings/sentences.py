# MOVED
from numdrift.compare.comparison import HUGGING_FACE  # noqa: F401
from numdrift.compare.vectors.impact import (
    HIDDEN_STATES_ONLY,  # noqa: F401
    impact_of,  # noqa: F401
    names_neighbours,  # noqa: F401
    only_lengths,  # noqa: F401
    turned,  # noqa: F401
    worst_row,  # noqa: F401
)


def precision_causes(comparison):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN201
    return comparison.precision_causes
