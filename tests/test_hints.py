"""Hints about an unexplained error, and the sentence that gives a defect's size."""

from types import SimpleNamespace

import numpy as np
import pytest

from numdrift.causes.catalogue import CATALOGUE, cause
from numdrift.causes.dependence import dependences
from numdrift.causes.families.tokens import special_token_change
from numdrift.compare.vectors.comparison import VectorComparison
from numdrift.engines.kinds import UNKNOWN, declared, with_advice
from numdrift.measure.errors import unit
from numdrift.method.fit import Fit, Floor
from numdrift.outputs.embeddings import Directions
from numdrift.protocol.capture import Capture, schedule_of
from numdrift.protocol.inputs import as_inputs
from numdrift.protocol.recipe import Recipe
from numdrift.records.sentences import say

ROWS, FLOOR = 32, 1e-3
TRUTH = unit(np.random.default_rng(0).normal(size=(ROWS, 256)))
LENGTHS = np.random.default_rng(1).permutation(ROWS) * 5 + 4


def moved(errors):
    return unit(TRUTH + unit(np.random.default_rng(2).normal(size=TRUTH.shape)) * np.reshape(errors, (-1, 1)))


def hints(errors, texts=None, order=None):
    """`order` is that of the rows in one packed batch."""
    facts = {"special_tokens": {"roles": {"unk": None}}}
    reference = SimpleNamespace(recipe=Recipe(), facts=facts, device_for=str, lengths=lambda _: LENGTHS)
    schedule = None if order is None else schedule_of([[(row, 20) for row in order]], padded=False)
    capture = Capture(moved(errors), schedule=schedule, inputs=as_inputs(texts or ["w" * n for n in LENGTHS]))
    output = Directions(reference, capture, "float16")
    fit = Fit(output, (), TRUTH, errors, Floor.of(np.full(ROWS, FLOOR)), "float16")
    return [hint.sentence for hint in dependences(output, fit)]


def test_a_trend_is_told_unless_the_longest_texts_are_right():
    errors = FLOOR * LENGTHS
    assert hints(errors) == ["Longer texts have larger errors."]
    assert hints(np.where(np.sort(LENGTHS)[-2] <= LENGTHS, FLOOR, errors)) == []


def test_an_error_that_grows_along_the_batch_is_told():
    offsets = np.random.default_rng(3).permutation(ROWS) * 20
    assert hints(FLOOR * (10 + offsets), order=np.argsort(offsets)) == ["Texts later in the batch have larger errors."]


@pytest.mark.parametrize(
    ("expected", "actual", "said"),
    [
        ("1 2", "<s> 1 2", "adds `<s>` at the start"),
        ("<s> 1 2", "<s> <s> 1 2", "adds a second `<s>` at the start"),
        ("<s> 1 2 </s>", "1 2", "omits `<s>` at the start and omits `</s>` at the end"),
        ("1 </s>", "1 <pad>", "puts `<pad>` instead of `</s>` at the end"),
        ("<s> 1 </s> 2", "<s> 1 2", "places special tokens differently inside the text"),
    ],
)
def test_a_change_of_special_tokens_is_named(expected, actual, said):
    special = {token: token for token in ("<s>", "</s>", "<pad>")}
    assert special_token_change(expected.split(), actual.split(), special) == said


def test_rounding_that_grows_with_length_is_no_hint():
    errors = FLOOR * (1 + LENGTHS / 200)
    errors[[3, 17, 20]] = 0.5
    assert hints(errors) == []


def test_rows_that_fail_at_random_rarely_get_a_hint():
    random = np.random.default_rng(0)
    marks = ["A", "7", "\n", "é", "$", "—", "東", "'"]
    texts = [" ".join(["w" * row, *random.choice(marks, 2)]) for row in range(ROWS)]
    draws = [np.where(random.permutation(ROWS) < random.integers(2, 8), 0.5, FLOOR) for _ in range(200)]
    assert sum(bool(hints(errors, texts)) for errors in draws) <= 0.05 * len(draws)


def test_the_narrowest_shared_feature_is_told():
    texts = ["w" * row + ("—" if row in (4, 9, 21) else "é" * (row == 30)) for row in range(ROWS)]
    errors = np.array([0.5 if "—" in text else FLOOR for text in texts])
    assert hints(errors, texts) == ["Only texts with non-ASCII punctuation are wrong."]


@pytest.mark.parametrize(
    ("vectors", "start"),
    [
        (3 * TRUTH, "The vectors are 3 times as long as Hugging Face's"),
        (moved(0.002), "The vectors differ slightly from Hugging Face's. That hardly matters for search"),
        (moved(np.arange(ROWS) < 3), "3 of 32 vectors differ from Hugging Face's, down to a cosine of 0."),
        (3 * moved(0.002), "The vectors are 3 times as long"),
        (TRUTH[:, :64], "The vectors have 64 dimensions"),
    ],
    ids=["lengths", "small", "few", "small but long", "width"],
)
def test_a_defects_size_in_the_users_terms(vectors, start):
    sides = {"vectors": vectors, "truth": TRUTH, "floor": np.full(ROWS, 1e-6), "precision": "float32"}
    assert VectorComparison(capture=None, reference=None, **sides).impact.startswith(start)


@pytest.mark.parametrize("engine", [None, "file", "openai", "hf", "llama.cpp", "tei"])
def test_no_other_engine_gets_vllms_settings(engine):
    causes = [cause(name, "confirmed", say("")) for name in CATALOGUE if name != "layout"]  # that kernel is vLLM's own
    causes = with_advice(causes, declared()[engine] if engine else UNKNOWN, {})
    assert not [c.id for c in causes if any(word in c.remedy for word in ("vLLM", "max_model_len", "max_num_seqs"))]
