"""What differs between the supported releases of transformers."""

from __future__ import annotations

from typing import Any

import transformers
from packaging.version import Version

IS_TRANSFORMERS_4 = Version(transformers.__version__).major == 4
DTYPE_ARGUMENT = "dtype" if hasattr(transformers.PretrainedConfig(), "dtype") else "torch_dtype"

# Loading options that keep the reference on plain torch code, in the releases that offer anything else.
PLAIN_KERNELS: dict[str, Any] = {}
if hasattr(transformers.PreTrainedModel, "set_experts_implementation"):
    PLAIN_KERNELS["experts_implementation"] = "eager"  # the default kernels for a mixture of experts reject float64
if hasattr(transformers.PreTrainedModel, "set_use_kernels"):
    PLAIN_KERNELS["use_kernels"] = False  # newer releases fetch kernels from the Hub by default
