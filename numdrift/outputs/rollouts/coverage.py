"""What a file of rollouts holds, or should hold, that was not judged."""

from __future__ import annotations

from numdrift.inputs.limits import some_of
from numdrift.inputs.rollouts.rollout import SIDES
from numdrift.inputs.rollouts.sides import OF_TRAINERS, OWN
from numdrift.outputs.rollouts.saved import Rollouts
from numdrift.records.results import Finding, unjudged
from numdrift.records.wording import count

ONE_SIDE = "To judge one side alone, name its field with `key=`."


def not_judged(rollouts: Rollouts) -> list[Finding]:
    contents, subject = rollouts.contents, rollouts.spec.subject
    findings = [_missing(rollouts, side) for side in SIDES if side not in contents.sides]
    for side in contents.sides:
        if lacking := contents.count - contents.with_side[side]:
            why = (
                f"The {side}'s logprobs are missing in {lacking:,} of {count(contents.count, 'rollout')}. Save them for"
                " all, or leave those rollouts out."
            )
            findings.append(_about(rollouts, side, f"rest of the {side}", why))
    if contents.left_over:
        why = (
            f"The file has more logprobs, which were not judged: {some_of(sorted(contents.left_over))}. Save the"
            " sampler's as `logprobs` and the trainer's as `trainer_logprobs`, or name the one to judge with `key=`."
        )
        findings.append(unjudged(f"{subject} / other logprobs", why))
    return findings


def _about(rollouts: Rollouts, side: str, part: str, why: str) -> Finding:
    """With `key`, the user has asked for that field alone."""
    subject, key = f"{rollouts.spec.subject} / {part}", rollouts.spec.get("key")
    if key and key != rollouts.contents.fields.get(side):
        return Finding(subject, "not-run", why)
    return unjudged(subject, why)


def _missing(rollouts: Rollouts, side: str) -> Finding:
    contents, spec = rollouts.contents, rollouts.spec
    if contents.trainer_is_a_copy:
        why = (
            "The trainer's logprobs have the same bits as the sampler's, so they may be a copy, as under verl's"
            f" `bypass_mode`. Save those that the trainer computes itself as `{OWN[side]}`."
        )
        return _about(rollouts, side, side, why)
    if contents.with_side[side]:
        why = f"All of the {side}'s logprobs are 0, as placeholders are. Save its real values."
        return _about(rollouts, side, side, why)
    why = f"The file holds no logprobs of the {side}, so that side was not judged."
    # A server's replies have no other side. What a trainer saved should have both.
    is_of_trainer = any(name in OF_TRAINERS[own] for own, name in contents.fields.items())
    is_expected = side in contents.fields or (side == "trainer" and spec.get("trainer_dtype"))
    if (is_expected or is_of_trainer) and not spec.get("key"):
        return unjudged(f"{spec.subject} / {side}", f"{why} Add them as `{OWN[side]}`. {ONE_SIDE}")
    return Finding(f"{spec.subject} / {side}", "not-run", why)


def notes_on(rollouts: Rollouts) -> list[str]:
    contents, notes = rollouts.contents, []
    usual = {side: (OWN[side], *OF_TRAINERS[side], "log_probs") for side in SIDES}
    for side in contents.sides:
        if contents.fields[side] not in usual[side]:
            notes.append(f"`{some_of([contents.fields[side]])}` was read as the {side}'s logprobs.")
    if contents.set_aside:
        notes.append(f"These were left out, as another model's or by `key`: {some_of(sorted(contents.set_aside))}.")
    if contents.unpadded:
        notes.append(f"Padding tokens were taken off the start of {count(contents.unpadded, 'prompt')}.")
    return notes
