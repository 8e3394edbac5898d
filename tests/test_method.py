"""Search and proof on a fake output: each edit adds a fixed random pattern, and no model runs."""

import dataclasses
import zlib

import numpy as np
import pytest

from numdrift.causes.evidence import causes_of
from numdrift.measure.verdict import Limits
from numdrift.method import deadline
from numdrift.method.calibration import Calibration, Cost
from numdrift.method.case import Case, Detector, Family
from numdrift.method.edits import Number, edit
from numdrift.method.fit import Component, Floor, Noise, Output, fit
from numdrift.method.proof import Outcome, prove, proven
from numdrift.method.search import search
from numdrift.outputs.embeddings import Embeddings
from numdrift.outputs.logprobs import Logprobs
from numdrift.outputs.scores import Scores
from numdrift.records.sentences import Public, say

ROWS = 24
FLOORS = {"float32": 1e-6, "bfloat16": 1e-2}
# A row's shape: its entries, and the values of each.
KINDS = {"embeddings": (Embeddings, 1, 64), "scores": (Scores, 1, 1), "logprobs": (Logprobs, 40, 1)}
every_kind = pytest.mark.parametrize("kind", KINDS)


def bug(*patterns, cause="pooling", size=1.0, rows=None, slot="", **about):
    """Adds each named pattern to the values of `rows`."""
    name = "+".join(patterns)
    changes = {f"{slot or name} effect": (patterns, size, rows)}
    return edit(cause, say("has {}", Public(name)), slot=slot or name, **about, **changes)


def proposing(*edits, **about):
    return Family(lambda screen: edits, **about)


class Fake(Output):
    kind = "fake"
    noun = "input"
    components = frozenset([Component.POOLER])

    def __init__(self, kind, *planted, dtype="float32", precisions=None, rows=ROWS, copies=False):
        real, entries, width = KINDS[kind]
        self.calibration: Calibration = dataclasses.replace(real.calibration, furthest=np.inf)
        self.shape, self.replayed = (rows * entries, width), []
        self.row_of = np.repeat(np.arange(rows), entries)
        rounding = FLOORS[dtype] * np.random.default_rng(0).uniform(-1, 1, self.shape)
        super().__init__(self.expected(planted) + rounding, self.row_of, rows, precisions or (dtype,))
        if copies:
            self.originals = np.arange(len(self.values)) % entries

    def pattern(self, name):
        return np.random.default_rng(zlib.crc32(name.encode())).normal(size=self.shape)

    def expected(self, hypothesis):
        values = self.pattern("model")
        for item in hypothesis:
            ((_, (patterns, size, rows)),) = item.changes
            applies = np.isin(self.row_of, range(ROWS) if rows is None else rows)[:, None]
            values = values + size * applies * sum(map(self.pattern, patterns))
        return values

    def replay_all(self, hypotheses, entries):
        deadline.check_time()
        self.replayed += hypotheses
        return [None if any("crash" in e.slot for e in each) else self.expected(each)[entries] for each in hypotheses]

    def limits(self, precision):
        return Limits(2.0, 3.0)

    def floor(self, hypothesis, precision, errors):
        return Floor.of(np.full(len(errors), FLOORS[precision]))

    def noise(self, entries, under=()):
        return 1e-9

    def choose(self, fit, held_out):
        wrong = fit.failing if len(fit.failing) else np.array(self.rows)
        return self.entries_of(wrong[: max(1, min(6, len(wrong) // 2))])


DECOYS = [bug(f"decoy {number}", cause="prompt") for number in range(40)]


def diagnosed(output, *families, **more):
    case = Case(output, [proposing(*DECOYS), *families], **more)
    return proven(case, search(case))


def said(output, *families, **more):
    causes = [cause for each in diagnosed(output, *families, **more)[1] for cause in causes_of(each, say("It"))]
    return {cause.id: cause.evidence for cause in causes}, " ".join(cause.detail for cause in causes)


@every_kind
@pytest.mark.parametrize("dtype", FLOORS)
def test_the_planted_edit_is_confirmed_among_decoys(kind, dtype):
    found, (evidence,) = diagnosed(Fake(kind, bug("a"), dtype=dtype), proposing(bug("b"), bug("a")))
    assert found.is_solved and (evidence.edit, evidence.is_proof) == (bug("a"), True)
    assert evidence.effect.rows[0] >= 6  # the first rows chose it


@every_kind
def test_a_healthy_output_gets_no_cause_and_only_the_first_round(kind):
    output = Fake(kind)
    found, evidence = diagnosed(output, proposing(bug("late"), cost=Cost.HIGH))
    assert found.is_solved and not evidence
    assert (DECOYS[0],) in output.replayed and (bug("late"),) not in output.replayed


@every_kind
def test_a_fault_that_no_family_has_gets_no_cause(kind):
    found, evidence = diagnosed(Fake(kind, bug("unknown")), proposing(bug("a"), bug("crash")))
    assert not (found.is_solved or found.hypothesis or evidence)


@every_kind
def test_a_costly_round_runs_only_if_the_cheap_one_fails(kind):
    families = proposing(bug("cheap")), proposing(bug("costly", cause="config"), cost=Cost.HIGHEST)
    output = Fake(kind, bug("cheap"))
    assert said(output, *families)[0] == {"pooling": "confirmed"}
    assert not any(item.cause == "config" for each in output.replayed for item in each)
    assert said(Fake(kind, bug("costly")), *families)[0] == {"config": "confirmed"}


@every_kind
def test_a_family_is_left_out_where_the_model_lacks_what_it_needs(kind):
    assert said(Fake(kind, bug("a")), proposing(bug("a"), needs=(Component.EXPERTS,)))[0] == {}
    assert said(Fake(kind, bug("a")), proposing(bug("a"), needs=(Component.POOLER,)))[0] == {"pooling": "confirmed"}


@every_kind
def test_two_faults_are_both_confirmed(kind):
    faults = bug("a"), bug("b", cause="truncation", size=0.1)
    assert said(Fake(kind, *faults), proposing(*faults))[0] == {"pooling": "confirmed", "truncation": "confirmed"}


@every_kind
def test_the_rows_that_an_edit_explains_prove_it_beside_an_unknown_fault(kind):
    output = Fake(kind, bug("a"), bug("unknown", rows=(20, 21, 22)))
    found, (evidence,) = diagnosed(output, proposing(bug("a")))
    assert evidence.is_proof and not found.is_solved and found.failing.tolist() == [20, 21, 22]


@every_kind
def test_an_edit_under_an_unknown_fault_in_every_row_is_only_suspected(kind):
    _, (evidence,) = diagnosed(Fake(kind, bug("a"), bug("unknown", size=0.01)), proposing(bug("a")))
    assert (evidence.outcome, evidence.is_proof) == (Outcome.CLOSER, False)


@every_kind
def test_copies_of_the_rows_that_chose_an_edit_prove_nothing(kind):
    _, (evidence,) = diagnosed(Fake(kind, bug("a"), copies=True), proposing(bug("a")))
    assert (evidence.outcome, evidence.is_proof) == (Outcome.TOO_FEW, False)


@every_kind
def test_an_edit_that_fits_only_the_rows_that_chose_it_is_not_confirmed(kind):
    imitation = bug("a", rows=tuple(range(6)))
    assert "confirmed" not in said(Fake(kind, bug("a")), proposing(imitation))[0].values()


def test_an_edit_that_spoils_other_rows_gives_way_to_one_that_did_as_well():
    fault = bug("a", rows=(10, 11, 12, 13))
    imitation = bug("a", rows=(10, 11, 12, 13, 20, 21), slot="too wide")
    _, (evidence,) = diagnosed(Fake("embeddings", fault), proposing(imitation, fault))
    assert (evidence.edit, evidence.is_proof) == (fault, True)


@every_kind
def test_an_edit_with_the_same_effect_is_the_same_cause(kind):
    twin = bug("a", cause="config", slot="twin", label=say("its twin"))
    causes, detail = said(Fake(kind, bug("a")), proposing(bug("a"), twin))
    assert causes == {"pooling": "confirmed"} and "The same effect would come from: `its twin`." in detail


@every_kind
def test_a_rival_that_rounding_cannot_tell_apart_leaves_both_suspected(kind):
    fault = bug("a", size=0.3)
    rival = bug("a", cause="config", slot="rival", size=0.3005, remedy=say("Mend the config."))
    _, (evidence,) = diagnosed(Fake(kind, fault, dtype="bfloat16"), proposing(fault, rival))
    causes = {cause.id: (cause.evidence, cause.remedy) for cause in causes_of(evidence, say("It"))}
    assert causes["config"] == ("suspected", "Mend the config.") and causes["pooling"][0] == "suspected"
    assert said(Fake(kind, fault), proposing(fault, rival))[0] == {"pooling": "confirmed"}


@every_kind
def test_another_value_that_fits_as_well_is_named_beside_the_confirmed_one(kind):
    values = [dataclasses.replace(bug("a", size=size), action=say("has {} of it", size)) for size in (0.3005, 0.3)]
    causes, detail = said(Fake(kind, values[1], dtype="bfloat16"), proposing(*values))
    assert causes == {"pooling": "confirmed"} and "cannot settle the detail" in detail
    assert "has 0.3005 of it" in detail and "has 0.3 of it" in detail


def test_the_second_of_two_edits_meets_the_rivals_of_a_later_round():
    first, second = bug("a"), bug("b", cause="config", size=0.2)
    lookalike = bug("b", cause="alignment", slot="lookalike", size=0.2005)
    output = Fake("logprobs", first, second, dtype="bfloat16")
    causes = said(output, proposing(first, lookalike), proposing(second, cost=Cost.HIGH))[0]
    assert causes == {"pooling": "confirmed", "alignment": "suspected", "config": "suspected"}


def test_reported_token_ids_prove_no_edit_that_the_vectors_do_not_show():
    def reporting(output):
        output.rows_with_the_engines_ids = lambda hypothesis: np.full(ROWS, bool(hypothesis))
        return output

    cleaning = bug("a", cause="text-normalization")
    for unknown, is_proof in ((0.5, True), (2.5, False)):
        output = reporting(Fake("embeddings", cleaning, bug("unknown", size=unknown)))
        evidence = prove(Case(output), fit(output, (cleaning,)), cleaning)
        assert bool(evidence and evidence.is_proof) == is_proof


@every_kind
def test_an_edit_that_names_nothing_is_never_confirmed(kind):
    assert said(Fake(kind, bug("a")), proposing(bug("a", provable=False)))[0] == {"pooling": "suspected"}


@every_kind
def test_a_number_is_fitted_and_then_proven(kind):
    number = Number(1.0, lambda value: bug("a", cause="config", size=value - 1))
    _, (evidence,) = diagnosed(Fake(kind, bug("a", size=0.37)), proposing(number, cost=Cost.HIGH))
    assert evidence.is_proof and evidence.edit.changes[0][1][1] == pytest.approx(0.37, abs=1e-5)


def test_a_row_that_has_no_floor_neither_proves_nor_refutes():
    output = Fake("logprobs", bug("a"))
    has_floor = output.row_of != ROWS - 1
    output.values = np.where(has_floor[:, None], output.values, output.expected((bug("a"),)))
    output.floor = lambda hypothesis, *_: Floor.of(FLOORS["float32"] * (has_floor | (not hypothesis)))
    output.floor_without = lambda found, rest: output.floor(rest)
    with np.errstate(invalid="ignore"):
        assert said(output, proposing(bug("a")))[0] == {"pooling": "confirmed"}


def test_a_few_scores_are_too_few_to_rule_out_chance():
    fault = bug("a", size=0.1)
    assert said(Fake("scores", fault, dtype="bfloat16", rows=6), proposing(fault))[0] != {"pooling": "confirmed"}
    assert said(Fake("scores", fault, dtype="bfloat16"), proposing(fault))[0] == {"pooling": "confirmed"}


def test_an_edit_of_the_wrong_size_gets_no_support_by_lying_within_the_limit():
    half = bug("a", size=0.035)
    output = Fake("embeddings", bug("a", size=0.05), dtype="bfloat16")
    found = fit(output, (half,))
    assert found.is_solved and prove(Case(output), found, half) is None


def test_the_finest_precision_that_fits_is_taken():
    for dtype in FLOORS:
        assert fit(Fake("scores", dtype=dtype, precisions=tuple(FLOORS))).precision == dtype


def test_a_detector_accounts_for_what_an_edit_leaves():
    def coarse(case, found):
        noise = Noise("precision", say("rounds"), say("It does."), "confirmed")
        return dataclasses.replace(found.with_floor(np.full(ROWS, FLOORS["bfloat16"]), "bfloat16"), noise=noise)

    output = Fake("embeddings", bug("a"), dtype="bfloat16", precisions=("float32",))
    assert said(output, proposing(bug("a")))[0] == {"pooling": "suspected"}
    assert said(output, proposing(bug("a")), detectors=[Detector(coarse)])[0] == {"pooling": "confirmed"}


def test_only_edits_that_help_at_the_first_wrong_stage_get_a_whole_pass():
    many = [bug(f"other {number}") for number in range(20)]
    output, stage = Fake("logprobs", bug("a")), Fake("embeddings", bug("a"), rows=1)
    choosing = Family(lambda screen: screen.best(many), cost=Cost.HIGH)
    assert said(output, proposing(*many, bug("a"), cost=Cost.HIGH), choosing, stage=stage)[0] == {
        "pooling": "confirmed"
    }
    assert (many[0],) in stage.replayed and (many[0],) not in output.replayed


def test_a_search_past_its_time_limit_replays_nothing():
    output = Fake("scores", bug("a"))
    with pytest.raises(deadline.OutOfTime), deadline.time_limit(0):
        diagnosed(output, proposing(bug("a")))
    assert not output.replayed
