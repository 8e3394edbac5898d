# MOVED
from numdrift.inputs.rollouts.rollout import (
    DERIVED,  # noqa: F401
    LOGPROBS,  # noqa: F401
    OF_ANOTHER_MODEL,  # noqa: F401
    OF_OTHER_TOKENS,  # noqa: F401
    OF_TRAINERS,  # noqa: F401
    OWN,  # noqa: F401
    TELLS,  # noqa: F401
    UNSPECIFIC,  # noqa: F401
    Fields,  # noqa: F401
    fields_among,  # noqa: F401
    holds_logprobs,  # noqa: F401
    side_of,  # noqa: F401
)
