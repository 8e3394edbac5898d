import numpy as np
import pytest

from numdrift.measure.errors import relative_error, unit
from numdrift.measure.storage import storage_error

TRUTH = unit(np.random.default_rng(0).normal(size=(100, 384)))
SINGLE = TRUTH.astype(np.float32)


@pytest.mark.parametrize("places", [2, 3, 4, 5, 6, 7])
@pytest.mark.parametrize(
    ("computed", "saved", "stored_as"),
    [(SINGLE, "f4", "float32"), (SINGLE, "f8", "float64"), (SINGLE, "f8", "text"), (TRUTH, "f8", "float64")],
)
def test_rounded_decimals_count_however_they_were_saved(computed, saved, stored_as, places):
    vectors = np.round(computed, places).astype(saved)
    assert np.median(storage_error(vectors, stored_as) / relative_error(vectors, TRUTH)) == pytest.approx(1, abs=0.1)


def test_rounded_decimals_in_half_precision():
    vectors = np.round(SINGLE, 3).astype(np.float16)
    assert np.median(storage_error(vectors, "float16") / relative_error(vectors, TRUTH)) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("scale", [1e-3, 1, 30, 1e4])
@pytest.mark.parametrize("computed_in", [np.float16, np.float32])
def test_unrounded_values_get_no_allowance(computed_in, scale):
    assert not storage_error((scale * TRUTH).astype(computed_in).astype(np.float32), "float32").any()


@pytest.mark.parametrize("broken", [0, np.nan])
def test_broken_rows_do_not_pass_for_rounded_ones(broken):
    vectors = SINGLE.copy()
    vectors[:70] = broken
    assert not storage_error(vectors, "text").any()
