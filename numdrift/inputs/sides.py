# MOVED
from numdrift.inputs.text_columns import like  # noqa: F401
from numdrift.inputs.texts import (
    CROSS_ENCODER_FIELDS,  # noqa: F401
    GIVE_PAIRS,  # noqa: F401
    check_sides,  # noqa: F401
    is_reranker,  # noqa: F401
)
