# MOVED
from numdrift.workers.huggingface.old_releases import IS_TRANSFORMERS_4  # noqa: F401
