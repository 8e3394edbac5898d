"""The evidence for an edit, as causes in words."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from numdrift.causes.catalogue import cause
from numdrift.measure.verdict import median
from numdrift.method.edits import Edit
from numdrift.method.proof import Evidence, Outcome
from numdrift.records.results import Cause
from numdrift.records.sentences import Public, Sentence, paragraph, say
from numdrift.records.wording import code, count, listing

MOST_NAMED = 3
FITS_TOO = say("This is one of several changes that fit.")


def rows_named(rows: Sequence[int]) -> Sentence:
    return say("rows {}", listing(rows, 8)) if len(rows) > 1 else say("row {}", listing(rows))


def percent(share: float) -> Sentence:
    """Of an error of which something is left, so never 100%."""
    if share > 0.999:
        return say("over 99.9%")
    return say("{:.1%}", share) if share > 0.99 else say("{:.0%}", share)


def claim(item: Edit, who: Sentence) -> Sentence:
    said = say("{} {}.", who, item.action)
    if item.declared_in:
        said += say(
            " The model's {} asks for this, so it is Hugging Face that deviates here.", Public(item.declared_in)
        )
    return said


def causes_of(evidence: Evidence, who: Sentence) -> list[Cause]:
    """The edit's cause, and those of its rivals."""
    item, rivals, noun = evidence.edit, evidence.rivals, Public(evidence.effect.fit.output.noun)

    def suspected(other: Edit, reason: Sentence) -> Cause:
        return cause(other.cause, "suspected", paragraph(claim(other, who), reason), other.remedy)

    if rivals.better:
        best, *next_best = rivals.better[:MOST_NAMED]
        reason = say(
            "Of several changes that come close, this fits best. It took the held-out {}s to tell them apart, so none"
            " is left to prove it on.",
            noun,
        )
        return [suspected(best, reason), *(suspected(other, FITS_TOO) for other in next_best)]
    support = paragraph(_support(evidence), with_the_same_effect(item, rivals.alike))
    if rivals.variants:
        others = [say("it {}", other.action) for other in rivals.variants[:MOST_NAMED]]
        if len(rivals.variants) > MOST_NAMED:
            others.append(say("it has one of {} further values", len(rivals.variants) - MOST_NAMED))
        support += say(
            " These {}s cannot settle the detail, and fit as well if {}.", noun, say(", or if ").join(others)
        )
    if rivals.as_well:
        support += say(" But these {}s cannot tell it from {}.", noun, count(len(rivals.as_well), "other change"))
        closest_first = sorted([item, *rivals.as_well[: MOST_NAMED - 1]], key=rivals.errors.__getitem__)
        return [suspected(each, support if each == item else FITS_TOO) for each in closest_first]
    if item.looks_like and evidence.has_a_lookalike:
        support += say(" But in half precision, {}.", item.looks_like)
    elif evidence.leaves_a_pattern:
        support += say(" But what is left has a pattern that rounding has not, so the fault may only resemble it.")
    found = suspected(item, support)
    return [replace(found, evidence="confirmed") if evidence.is_proof else found]


def _support(evidence: Evidence) -> Sentence:
    effect, fit = evidence.effect, evidence.effect.fit
    output = fit.output
    if evidence.outcome is Outcome.TOO_FEW:
        rows = [output.numbers[row] for row in effect.rows]
        return say(
            "This explains {}, but too few different {}s are affected to check it on held-out ones.",
            rows_named(rows) if rows else say("the error"),
            Public(output.noun),
        )
    changes = say("this and the other changes") if len(fit.hypothesis) > 1 else say("this change")
    with_it = say("With {} made to the Hugging Face model", changes)
    held_out = count(len(effect.rows), f"held-out {output.noun}")
    if evidence.outcome is Outcome.SAME_TOKEN_IDS:
        return say("{}, the token ids match the engine's on {}.", with_it, held_out)
    errors = output.errors_in_words(fit, effect.lacking, effect.entries)
    if evidence.outcome is Outcome.MATCH:
        return say("{}, {} match on {} ({}).", with_it, output.values_noun, held_out, errors)
    if evidence.outcome is Outcome.CLOSE:
        return say("{}, {} come close on {}, but that is no proof ({}).", with_it, output.values_noun, held_out, errors)
    if evidence.outcome is Outcome.CLOSER:
        return say(
            "{with_it}, the typical error on {held_out} falls by {share}, but {values} still differ ({errors}).",
            with_it=with_it,
            held_out=held_out,
            share=percent(1 - median(effect.left)),
            values=output.values_noun,
            errors=errors,
        )
    support = say(
        "{with_it}, {values} {verb} on {some} of the {affected} that it affects ({errors}).",
        with_it=with_it,
        values=output.values_noun,
        verb=say("match") if fit.has_sound_floor else say("come close"),
        some=len(effect.rows),
        affected=count(evidence.affected, f"held-out {output.noun}"),
        errors=errors,
    )
    if effect.spoiled:
        support += say(" But the change makes {} wrong.", rows_named([output.numbers[row] for row in effect.spoiled]))
    return support


def labels(edits: Sequence[Edit]) -> Sentence:
    return listing([code(item.label.public()) for item in edits], MOST_NAMED)


def with_the_same_effect(item: Edit, alike: Sequence[Edit]) -> Sentence:
    others = [other for other in alike if other.label != item.label]
    return say("The same effect would come from: {}.", labels(others)) if others else Sentence()


def merged(found: Iterable[Cause | None]) -> list[Cause]:
    """One cause for each id, with the details of all its edits, the confirmed ones first."""
    by_id: dict[str, list[Cause]] = {}
    for item in filter(None, found):
        by_id.setdefault(item.id, []).append(item)
    causes = []
    for group in by_id.values():
        confirmed = paragraph(*(item.detail for item in group if item.evidence == "confirmed"))
        suspected = paragraph(*(item.detail for item in group if item.evidence == "suspected"))
        detail = (
            say("{} Only suspected: {}", confirmed, suspected) if confirmed and suspected else confirmed or suspected
        )
        causes.append(replace(group[0], evidence="confirmed" if confirmed else "suspected", detail=detail))
    return causes
