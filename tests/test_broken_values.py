"""NaN is wrong for any model, also where the reference may be another one than the engine's."""

import numpy as np
import pytest
import tiny_checkpoints
from support import SHORT

import numdrift as nd

pytestmark = pytest.mark.engine


def test_nan_is_a_defect_of_a_model_with_code_of_its_own(tmp_path):
    stock = tiny_checkpoints.save("XLM-RoBERTa", tmp_path)[1]
    lab = nd.Lab(tiny_checkpoints.with_config(stock, tmp_path / "own", auto_map={"AutoModel": "own.Model"}))
    vectors = lab.reference.vectors(SHORT, "float32").copy()
    vectors[1] = np.nan
    comparison = lab.compare(lab.capture(vectors, SHORT, dtype="float32"))
    assert comparison.verdict == lab.diagnose(comparison).verdict == "defect"
