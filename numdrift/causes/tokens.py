# MOVED
from numdrift.causes.families.tokens import USUAL_PROMPTS, special_token_change  # noqa: F401
