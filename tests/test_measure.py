import numpy as np
import pytest

from numdrift.compare.vectors.comparison import VectorComparison
from numdrift.measure.errors import cosine_gap, relative_error, unit
from numdrift.measure.floor import finest_fitting, floor_by_length, recipe_floor
from numdrift.measure.retrieval import nearest, neighbour_changes
from numdrift.measure.statistics import spearman
from numdrift.measure.storage import saving_error, storage_error

RANDOM = np.random.default_rng(0)
TRUTH = unit(RANDOM.normal(size=(40, 256)))
NOISE = unit(RANDOM.normal(size=TRUTH.shape))
FLOOR = np.full(40, 1e-3)


def verdict(vectors, floor=FLOOR, **options):
    arrays = {"vectors": vectors, "truth": TRUTH, "floor": floor}
    return VectorComparison(capture=None, reference=None, precision="float16", **arrays, **options).gap_verdict


@pytest.mark.parametrize(
    ("ratio", "expected"), [(0, "identical"), (1.9, "rounding"), (2.5, "inconclusive"), (3.1, "defect")]
)
def test_the_ratio_decides(ratio, expected):
    assert verdict(TRUTH + ratio * 1e-3 * NOISE) == expected


@pytest.mark.parametrize("damage", [np.nan, np.inf, 0, 1.01])
def test_one_bad_text_is_a_defect_even_at_cosine_one(damage):
    vectors = TRUTH.copy()
    vectors[7] *= damage
    assert verdict(vectors) == "defect"


def test_another_width_is_a_defect():
    assert verdict(TRUTH[:, :128]) == "defect"


@pytest.mark.parametrize("error", [0, np.nan, np.inf, 0.9])
def test_an_unusable_floor_is_inconclusive(error):
    floor = floor_by_length(np.full(40, float(error)), np.full(40, 10), "float16")
    assert verdict(TRUTH + 1e-3 * NOISE, floor) == "inconclusive"


def test_chosen_quantization_needs_a_tolerance():
    vectors = TRUTH + 0.05 * NOISE
    assert verdict(vectors, quantized=True) == "inconclusive"
    assert [verdict(vectors, quantized=True, tolerance=t) for t in (0.06, 0.04)] == ["rounding", "defect"]


def test_the_search_for_a_dtype_stops_at_the_first_that_fits():
    dtypes, tried = ["float32", "float16", "bfloat16"], []

    def judged_in(dtype):
        tried.append(dtype)
        return dtype

    assert finest_fitting(dtypes, judged_in, lambda name: name.endswith("16")) == "float16"
    assert tried == ["float32", "float16"]
    assert finest_fitting(dtypes, judged_in, lambda name: False) == "bfloat16"


@pytest.mark.parametrize(
    "saved",
    [
        lambda values: values.astype(np.float16).astype(float),
        lambda values: values.round(4),
        lambda values: np.array([float(f"{value:.5g}") for value in values]),
    ],
    ids=["float16", "places", "digits"],
)
def test_saving_error_predicts_what_logprobs_lose(saved):
    logprobs = -np.random.default_rng(0).exponential(2, 4000)
    assert saving_error(saved(logprobs)).mean() == pytest.approx(np.abs(saved(logprobs) - logprobs).mean(), rel=0.1)
    assert not saving_error(logprobs.astype(np.float32).astype(float)).any()


def test_a_samples_floor_extends_to_the_other_texts_and_allows_for_expert_ties():
    rows, lengths = [0, 2], np.full(4, 10)
    floor = recipe_floor(rows, np.array([1e-3, 1e-3]), lengths, "float16", unmeasured_factor=2)
    assert floor == pytest.approx([1e-3, 2e-3, 1e-3, 2e-3])
    broken = np.array([1e-3, 0.5])
    assert np.isnan(recipe_floor(rows, broken, lengths, "float16")[2])
    assert recipe_floor(rows, broken, lengths, "float16", ties=np.array([0, 0, 0.2, 0]))[2] == 0.5


def test_the_floor_follows_length_and_never_undercuts_a_texts_own_error():
    lengths, errors = np.repeat([8, 400], 20), np.repeat([1e-3, 1e-4], 20)
    errors[25] = 5e-4
    floor = floor_by_length(errors, lengths, "float16")
    assert floor[[0, 25, 39]] == pytest.approx([1e-3, 5e-4, 1e-4])


def test_cosine_gap_resolves_what_a_dot_product_cannot():
    assert cosine_gap(np.array([[1, 1e-10]]), np.array([[1.0, 0]]))[0] == pytest.approx(5e-21, rel=1e-6, abs=0)


@pytest.mark.parametrize(
    ("saved", "stored_as"),
    [
        (TRUTH.round(5), "text"),
        (np.vectorize(lambda x: float(f"{x:.4g}"))(TRUTH), "text"),
        (TRUTH.astype(np.float16), "float16"),
    ],
)
def test_storage_error_predicts_the_loss_from_saving(saved, stored_as):
    assert np.median(storage_error(saved, stored_as) / relative_error(saved, TRUTH)) == pytest.approx(1, abs=0.15)


def test_full_digits_add_no_storage_error():
    assert not storage_error(TRUTH.astype(np.float32).astype(float), "text").any()


def test_neighbours_count_real_changes_but_not_ties():
    truth = np.array([[1, 0], [1, 0], [1, 0], [0, 1], [0.1, 1]], float)
    assert neighbour_changes(truth + 1e-9 * RANDOM.normal(size=truth.shape), truth, 0)["nearest_changed"] == 0
    moved = truth.copy()
    moved[3] = [1, -0.5]
    assert neighbour_changes(moved, truth, 0)["nearest_changed"] == 2


def test_blocks_give_what_whole_matrices_give():
    truth = RANDOM.normal(size=(2500, 128))
    vectors = (truth + 0.3 * RANDOM.normal(size=truth.shape)).astype(np.float32)
    assert relative_error(vectors, truth) == pytest.approx(
        np.linalg.norm(vectors - truth, axis=1) / np.linalg.norm(truth, axis=1), rel=1e-12
    )
    vectors[1500] = np.nan
    whole = np.nan_to_num(unit(truth) @ unit(vectors).T, nan=-2)
    rows, cosines = nearest(truth, vectors, 3)
    assert np.array_equal(rows, np.argsort(-whole)[:, :3]) and cosines == pytest.approx(-np.sort(-whole)[:, :3])


def test_the_kept_share_of_neighbours_is_the_overlap_of_the_top_lists():
    vectors = TRUTH + 0.5 * NOISE
    got, true = (np.argsort(-unit(side) @ unit(side).T)[:, 1:11] for side in (vectors, TRUTH))
    found = neighbour_changes(vectors, TRUTH, 0)
    assert found["neighbours_kept"] == np.mean([len(set(a) & set(b)) for a, b in zip(got, true)]) / 10 < 1
    assert found["nearest_changed"] == (got[:, 0] != true[:, 0]).sum() > 0


def test_tied_values_share_a_rank():
    assert spearman(np.array([1, 2, 2, 9]), np.array([1, 2, 3, 4])) == pytest.approx(3 / np.sqrt(10))
