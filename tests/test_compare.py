"""What all comparisons share: the sides of a pair, and the format of stored scores."""

import numpy as np
import pytest
from support import SHORT, causes_of

import numdrift as nd
from numdrift.measure.storage import NumberFormat, format_of


@pytest.mark.engine
def test_two_sides_of_one_name_keep_their_own_diagnoses(models):
    lab = nd.Lab(models.embedder("bert"))
    right = lab.capture(lab.reference.truth(SHORT).astype(np.float32), SHORT, dtype="float32", label="same")
    wrong = lab.capture(lab.replay(right, pooling="cls").vectors, SHORT, dtype="float32", label="same")
    finding = lab.diagnose(lab.compare(right, wrong)).finding
    assert [side["verdict"] for side in finding.metrics["sides"]] == ["rounding", "defect"]
    assert causes_of(finding) == {"pooling": "confirmed"}


@pytest.mark.parametrize("places", [3, 4, 6])
def test_a_score_of_one_does_not_coarsen_the_format(places):
    scores = np.append(np.random.default_rng(0).uniform(0.4, 1, 20).round(places), 1.0)
    assert format_of(scores) == NumberFormat(places=places)
