# MOVED
from numdrift.compare.logprobs.capturing import (
    GREEDY,  # noqa: F401
    GenerationSettings,  # noqa: F401
    capture_generator,  # noqa: F401
    ids_of,  # noqa: F401
    longest_prompt,  # noqa: F401
    prompt_ids,  # noqa: F401
)
from numdrift.compare.logprobs.capturing import GeneratorSession as Asking  # noqa: F401
