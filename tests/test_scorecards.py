"""The accuracy claims, on a recorded part of each scorecard. fixtures/scorecards/README.md says how it was made."""

import functools

import numpy as np
import pytest
from scorecard_cases import (
    HEALTHY,
    ONE_FAULT,
    OUTSIDE,
    TWO_FAULTS,
    CaseOutcome,
    CaseSelection,
    NamedCause,
    PlantedFault,
    RecordedCase,
    ScorecardCase,
    load_recording,
    save_recording,
    score,
)
from scorecard_models import ModelPlan, Models, Overflow
from support import ROOT

FOLDER = ROOT / "tests" / "fixtures" / "scorecards"
RECORDINGS = {kind: load_recording(FOLDER / f"{kind}.jsonl") for kind in ("embeddings", "logprobs", "scores")}
CASES = [
    pytest.param(kind, line, id=f"{kind}, {recorded.case}")
    for kind, recording in RECORDINGS.items()
    for line, recorded in enumerate(recording)
]
MAX_GROWTH_IN_REPLAYS = 1.2


@pytest.fixture(scope="module")
def outcome_of(tmp_path_factory):
    models = Models(tmp_path_factory.mktemp("scorecards"))
    return functools.cache(lambda kind, line: RECORDINGS[kind][line].judge_again(models))


@pytest.mark.engine
@pytest.mark.parametrize(("kind", "line"), CASES)
def test_a_case_is_judged_no_worse_than_when_it_was_recorded(outcome_of, kind, line):
    recorded, outcome = RECORDINGS[kind][line], outcome_of(kind, line)
    before, now = score(recorded.case, recorded.outcome), score(recorded.case, outcome)
    assert not now["wrong confirmed"], outcome
    assert now["wrong suspected"] <= before["wrong suspected"], outcome
    if recorded.case.group == HEALTHY:
        assert outcome.verdict != "defect", outcome
    for column in ("defect", "named", "confirmed"):
        assert now[column] >= before[column], f"It was {recorded.outcome}\nIt is {outcome}"


@pytest.mark.engine
@pytest.mark.parametrize("kind", RECORDINGS)
def test_the_search_takes_hardly_more_replays_than_it_did(outcome_of, kind):
    before = sum(recorded.outcome.replays for recorded in RECORDINGS[kind])
    now = sum(outcome_of(kind, line).replays for line in range(len(RECORDINGS[kind])))
    assert 0 < now <= MAX_GROWTH_IN_REPLAYS * before


@pytest.mark.parametrize("kind", RECORDINGS)
def test_a_recording_has_cases_that_must_fail_and_cases_that_must_pass(kind):
    groups = {recorded.case.group for recorded in RECORDINGS[kind]}
    assert groups >= {ONE_FAULT, OUTSIDE, HEALTHY}
    assert TWO_FAULTS in groups or kind != "embeddings"


def case_with(*faults):
    model = ModelPlan("decoder-embedder", overflow=Overflow(" the", 3, 1e5))
    return ScorecardCase("scores", ONE_FAULT, "made up", model, "float32", list(faults), [("a", "b")], np.eye(1))


POOLING, PROMPT = PlantedFault(["pooling"]), PlantedFault(["prompt"])


@pytest.mark.parametrize(
    ("faults", "causes", "columns"),
    [
        ([POOLING], {"pooling": "confirmed"}, {"named", "confirmed"}),
        ([POOLING], {"pooling": "suspected", "prompt": "suspected"}, {"named", "wrong suspected"}),
        ([POOLING], {"prompt": "confirmed"}, {"wrong confirmed"}),
        ([POOLING, PROMPT], {"pooling": "confirmed"}, set()),
        ([POOLING, PlantedFault(["prompt"], is_visible=False)], {"pooling": "confirmed"}, {"named", "confirmed"}),
        ([PlantedFault(["weights"], "mlp.down")], {"scale": "confirmed"}, {"named", "confirmed"}),
        ([PlantedFault(["weights"], "q_norm")], {"weights": "confirmed"}, {"wrong confirmed"}),
        ([PlantedFault()], {"weights": "confirmed"}, {"wrong confirmed"}),
        ([], {}, set()),
    ],
)
def test_what_counts_as_right_and_as_wrong(faults, causes, columns):
    named = [NamedCause(name, evidence, "It is in mlp.down.") for name, evidence in causes.items()]
    scores = score(case_with(*faults), CaseOutcome("defect", 9.0, named, 1))
    assert {name for name in ("named", "confirmed", "wrong confirmed", "wrong suspected") if scores[name]} == columns


def test_a_recording_gives_back_what_was_recorded(tmp_path):
    outcome = CaseOutcome("defect", 9.0, [NamedCause("pooling", "confirmed", "It pools otherwise.")], 1)
    recorded = [RecordedCase(case_with(POOLING), outcome, "digest")]
    save_recording(tmp_path / "cases.jsonl", recorded)
    assert load_recording(tmp_path / "cases.jsonl") == recorded


def test_outputs_of_other_weights_are_not_judged(tmp_path):
    recorded = RECORDINGS["logprobs"][0]
    with pytest.raises(RuntimeError, match="other weights"):
        RecordedCase(recorded.case, recorded.outcome, "another digest").judge_again(Models(tmp_path))


def test_cases_are_chosen_by_their_position_in_their_group():
    selection = CaseSelection(every=2)
    assert [selection.takes_next(group) for group in "aabab"] == [True, False, True, True, False]
