"""From an engine's output to its causes. Every kind takes the same search and proof, and adds its own detectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from numdrift.causes.catalogue import FAMILIES, cause
from numdrift.causes.dependence import dependences
from numdrift.causes.detectors import lengths, precision, rows, running_sum, scores
from numdrift.causes.evidence import causes_of, claim, merged
from numdrift.causes.explanation import NO_CONFIG, Explanation, Trial
from numdrift.causes.families.config import with_value_in_its_place
from numdrift.engines.keys import DTYPES
from numdrift.engines.reference import Reference
from numdrift.measure.verdict import largest
from numdrift.method.calibration import Cost
from numdrift.method.case import Case, Detector, Family, Screen, Suspects
from numdrift.method.deadline import OutOfTime, check_time, stopped_after
from numdrift.method.edits import Hypothesis, without
from numdrift.method.fit import Fit, fit
from numdrift.method.proof import CHANCE_OF_A_PARTIAL_LEAD, FEWEST_EXPLAINED, Evidence, proven
from numdrift.method.search import search
from numdrift.outputs.embeddings import Directions
from numdrift.outputs.logprobs import Logprobs
from numdrift.outputs.scores import Scores
from numdrift.outputs.stage import Look, Stage
from numdrift.protocol.capture import Capture
from numdrift.records.results import Cause
from numdrift.records.sentences import Public, Sentence, paragraph, say

THE_ENGINE = say("The engine")
NO_LOOK = Look()
LONG = 512  # tokens, beyond which a search of everything takes minutes on any model
UNFINISHED = say("That matches the inputs that it was tried on, but the time ran out before the proof.")
EMBEDDING_DETECTORS = (
    Detector(rows.reordered),
    Detector(precision.lower_precision),
    Detector(running_sum.running_sum, Cost.HIGH),
    Detector(precision.quantized_activations, Cost.HIGHEST),
)


def explain_embeddings(
    reference: Reference, capture: Capture, stated: str | None, suspects: Suspects, quantized: bool = False
) -> Explanation:
    """`stated` is the precision that the engine should have, and `quantized` whether the user says that it is."""
    case = Case(Directions(reference, capture, stated), FAMILIES, EMBEDDING_DETECTORS, suspects)
    return within_time(case, THE_ENGINE, lambda: _of_embeddings(case, quantized))


def _of_embeddings(case: Case[Directions], quantized: bool) -> Explanation:
    output = case.output
    if not output.judged.any():
        return unsearched(case, merged([rows.overflow(output, ())]))
    in_order = rows.reordered(case, fit(output)) or fit(output)
    if rows.copied_rows(output, in_order)[1] == 1:  # no edit gives a text another text's vector
        case.families = []
    found, evidence = proven(case, rows.confined(case, search(case)))
    explanation = explained(case, found, evidence, THE_ENGINE)
    of_lengths, length_ratios = lengths.width_and_length(case, found)
    solved = found.is_solved and not (length_ratios > found.limits.rounding).any()
    causes = [rows.order_cause(output, solved), *explanation.causes, *of_lengths]
    if (noise := found.noise) and noise.evidence:
        detail = say("The engine {}. {}", noise.action, noise.proof)
        causes.append(cause(noise.cause, noise.evidence if lengths.is_mostly_right(found) else "suspected", detail))
    causes.append(rows.overflow(output, found.hypothesis))
    if not solved and not (noise and noise.cause == "running-sum"):
        causes.append(rows.signs_of_state(output, found))
    if not (found.is_solved or any(causes) or quantized):
        causes.append(rows.other_checkpoint(output, found))
    follows = [] if solved and output.judged.all() else dependences(output, found)
    left = largest(np.fmax(found.ratios, length_ratios))
    return _ruling_out(case, replace(explanation, causes=merged(causes), solved=solved, left=left, follows=follows))


def explain_scores(reference: Reference, capture: Capture, stated: str | None, suspects: Suspects) -> Explanation:
    case = Case(Scores(reference, capture, (stated,) if stated else DTYPES), FAMILIES, suspects=suspects)
    return within_time(case, THE_ENGINE, lambda: _of_scores(case))


def _of_scores(case: Case[Scores]) -> Explanation:
    output = case.output
    if not output.judged.any() or output.values.shape != output.expected(()).shape:
        return unsearched(case, [])
    declared, start = fit(output), Hypothesis()
    if not declared.is_solved:
        if causes := scores.wrong_order(output, declared) or scores.normalized_across(output, declared):
            return Explanation(declared.precision, declared.limits.rounding, causes, solved=True)
        start = scores.activation(case, declared)
    found, evidence = proven(case, search(case, start))
    explanation = explained(case, found, evidence, THE_ENGINE, start)
    solved = found.is_solved and bool(output.judged.all())
    follows = [] if solved else dependences(output, found)
    return _ruling_out(case, replace(explanation, causes=merged(explanation.causes), solved=solved, follows=follows))


def explain_logprobs(
    output: Logprobs, suspects: Suspects, who: Sentence, look: Look = NO_LOOK, families: Sequence[Family] = FAMILIES
) -> Explanation:
    """`who` starts the sentence of each cause."""
    stage = Stage(output, look.ask, look.placement.stage) if look.ask and look.placement else None
    case = Case(output, families, suspects=suspects, stage=stage if stage and stage.can_be_replayed else None)
    return within_time(case, who, lambda: _of_logprobs(case, who))


def _of_logprobs(case: Case[Logprobs], who: Sentence) -> Explanation:
    output, stopped = case.output, Sentence()
    if not output.facts["rebuilds"]:
        stopped = NO_CONFIG
    if not _is_worth_searching(case):
        case.families = [*case.families_of(Cost.LOW)]
        stopped = say(
            "Only the likeliest causes were tried, since these {noun}s are long, and too few to prove one. To have all"
            " tried, give at least three different {noun}s that show the fault.",
            noun=Public(output.noun),
        )
    explanation = _ruling_out(case, explained(case, *proven(case, search(case)), who))
    return explanation if explanation.solved else replace(explanation, stopped=stopped)


def _is_worth_searching(case: Case[Logprobs]) -> bool:
    """Without wrong sequences to hold out, a search gives at most a lead, which is not worth a long one."""
    output, unedited = case.output, fit(case.output)
    screen = case.screen(unedited)
    wrong = output.row_ratios(unedited, output.distinct(np.flatnonzero(case.held_out))) > unedited.limits.rounding
    return bool(wrong.sum() >= FEWEST_EXPLAINED or output.furthest_position(screen.rows) <= LONG)


@np.errstate(all="ignore")  # broken values and exact matches divide by zero, and both are expected
def within_time(case: Case, who: Sentence, explain: Callable[[], Explanation]) -> Explanation:
    """If the time runs out, nothing is confirmed and nothing is ruled out, since any family may be half done."""
    try:
        check_time()
        return explain()
    except OutOfTime:
        stopped = stopped_after(sum(case.ran.values()))
    screens = [screen for screen in case.screens.values() if screen.trials]
    if not screens:
        return replace(unsearched(case, []), stopped=stopped)
    so_far = replace(_of_trials(screens[0], screens[0].fit), stopped=stopped)
    for screen in screens:
        best = min(screen.trials, key=screen.trials.__getitem__)
        independent = len(screen.rows) * case.output.calibration.independent_values
        chance = min(max(screen.trials[best], 1) / screen.standing, 1) ** independent
        if screen.trials[best] <= so_far.limit < screen.standing and chance < CHANCE_OF_A_PARTIAL_LEAD:
            edits = (*screen.hypothesis, best)
            leads = [cause(e.cause, "suspected", paragraph(claim(e, who), UNFINISHED), e.remedy) for e in edits]
            return replace(so_far, causes=merged(leads), hypothesis=edits, left=screen.trials[best])
    return so_far


def unsearched(case: Case, causes: list[Cause]) -> Explanation:
    precision = case.output.precisions[0]
    return Explanation(precision, case.output.limits(precision).rounding, causes)


def explained(case: Case, found: Fit, evidence: list[Evidence], who: Sentence, start: Hypothesis = ()) -> Explanation:
    """`start` has the edits that the search began with."""
    output, causes, named = case.output, [], []
    screen = case.screen(fit(output, start))
    for each in evidence:
        item = with_value_in_its_place(each.edit, output, screen.probe, without(found.hypothesis, each.edit))
        causes += causes_of(replace(each, edit=item), who)
        named.append(each.rivals.better[0] if each.rivals.better else item)
    before = output.errors(output.expected(()), output.entries, found.hypothesis)
    known = np.isfinite(before) & np.isfinite(found.errors)
    removed = 1 - found.errors[known].sum() / before[known].sum() if named and before[known].any() else np.nan
    return replace(
        _of_trials(screen, found),
        causes=causes,
        hypothesis=tuple(named),
        fit=found,
        solved=found.is_solved and found.ratio <= found.limits.rounding,
        left=found.ratio,
        removed=float(removed),
        ran=case.ran,
        alike=[rival for each in evidence for rival in each.rivals.alike],
    )


def _of_trials(screen: Screen, found: Fit) -> Explanation:
    """Each edit of the fit is among the trials, alone and on the same rows, so that they can be compared."""
    output, probe = screen.output, screen.on_all
    precision = found.precision if found.precision in output.precisions else output.precisions[0]
    if precision != screen.fit.precision and screen.fit.precision in output.precisions:
        probe = replace(probe, floor=found.floor.each)
    scale = np.nanmean(screen.on_all.floor[probe.entries]) / np.nanmean(probe.floor[probe.entries])
    ratios = {item: ratio * float(np.nan_to_num(scale, nan=1)) for item, ratio in screen.trials.items()}
    ratios |= {item: probe.ratio((item,)) for item in found.hypothesis if item not in ratios}
    trials = sorted((Trial(*each) for each in ratios.items() if each[1] < np.inf), key=lambda trial: trial.ratio)
    return Explanation(precision, output.limits(precision).rounding, unedited=probe.ratio(()), trials=trials)


def _ruling_out(case: Case, explanation: Explanation) -> Explanation:
    """A cause is ruled out if each of its edits leaves an error. While error is left, one that helps may be a part."""
    unclear = explanation.limit
    if not explanation.solved:
        unclear = max(unclear, explanation.unedited / case.output.calibration.gain)
    named = {found.id for found in explanation.causes} | {explanation.by_size}
    named |= {item.cause for item in explanation.alike}
    wrong = [trial.edit.cause for trial in explanation.trials if trial.edit.cause not in named]
    close = {trial.edit.cause for trial in explanation.trials if trial.ratio <= unclear}
    return replace(explanation, ruled_out=[name for name in dict.fromkeys(wrong) if name not in close])
