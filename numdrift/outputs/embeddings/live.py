"""Diagnose a live engine. All its answers are gathered before any search, so that on one GPU it starts only once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from numdrift.causes.catalogue import cause
from numdrift.causes.dependence import ON_HISTORY, ON_NEIGHBOURS
from numdrift.engines.bench import Bench
from numdrift.measure.verdict import largest
from numdrift.outputs.embeddings import probing
from numdrift.outputs.embeddings.comparison import OVER_LONG, Comparison, compare
from numdrift.outputs.embeddings.diagnosis import Diagnosis, explain
from numdrift.outputs.float32 import in_float32
from numdrift.outputs.measurement import WORST_FIRST
from numdrift.outputs.scores.probes import lopsided_probes, short_probes
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Input, are_pairs
from numdrift.records.errors import EngineError
from numdrift.records.results import HEALTHY, Finding
from numdrift.records.spec import EngineSpec
from numdrift.records.wording import cosine, progress, size


@dataclass
class Run:
    """One request, and the smallest part of it that still fails."""

    comparison: Comparison
    smallest: probing.SmallestBatch | None

    @classmethod
    def of(cls, bench: Bench, comparison: Comparison) -> Run:
        return cls(comparison, probing.shrink(bench, comparison))

    def explained(self, prompts: Sequence[str]) -> Diagnosis:
        return replace(explain(self.comparison, prompts), smallest=self.smallest)


def _equally_long(bench: Bench, texts: list[Input]) -> list[Input]:
    return [probing.text_of_length(bench, 24, 40 * index, are_pairs(texts)) for index in range(probing.SMALL_BATCH)]


def _probes_by_kind(bench: Bench, spec: EngineSpec, texts: list[Input]) -> dict[str, list[Input]]:
    """Engines tend to take all probes of a kind, or none."""
    short = [probe for probe in short_probes(are_pairs(texts)) if probe not in texts]
    empty = [probe for probe in short if not all(probe.strings)]
    kinds = {"empty": empty, "unusual": [probe for probe in short if probe not in empty], "long": [], OVER_LONG: []}
    if bench.reference.runs and (long := lopsided_probes(bench, spec, are_pairs(texts))):
        for probe, length in zip(long, bench.reference.uncut_lengths(long)):
            kinds[OVER_LONG if length > bench.reference.max_length else "long"].append(probe)
    return {kind: probes for kind, probes in kinds.items() if probes}


def capture_with_probes(bench: Bench, spec: EngineSpec, texts: list[Input]) -> Capture:
    """The user's texts, followed by those of the texts that provoke known bugs which the engine takes."""
    kinds = _probes_by_kind(bench, spec, texts)
    probes = [probe for group in kinds.values() for probe in group]
    if bench.reference.runs:
        bench.prepare(spec, _equally_long(bench, texts))
        bench.prepare(spec.changed(dtype="float32"), texts + probes)
    try:
        return replace(bench.capture(spec, texts + probes, with_token_ids=True), probes=len(probes))
    except EngineError:
        engine = bench.engine(spec)
        engine.embed(texts)  # if the user's own texts fail, that is the error to show
    probes, refused = [], {}
    for kind, group in kinds.items():
        try:
            engine.embed(group)
            probes += group
        except EngineError as error:
            refused[kind] = error
    capture = bench.capture(spec, texts + probes, with_token_ids=True)
    return replace(capture, probes=len(probes), refused=dict(refused))


def diagnose_live(bench: Bench, asked: Comparison, prompts: Sequence[str]) -> Diagnosis:
    """Adds probe texts, repeats, single texts, a batch without padding, and a run in float32."""
    spec, comparison = asked.spec, asked
    try:
        if not (asked.capture.probes or asked.capture.refused):
            comparison = compare(bench.reference, capture_with_probes(bench, spec, asked.inputs))
    except Exception as error:
        if not spec.function:
            raise
        # A user's function may take only its own texts, as a lookup does.
        reason = f"The function raised on other texts, so only its first answer was diagnosed: {error}"
        return replace(explain(asked, prompts), untested=[Finding(f"{spec.subject} / probes", "not-run", reason)])
    untested = comparison.refused_probes
    if WORST_FIRST.index(asked.verdict) < WORST_FIRST.index(comparison.verdict):
        comparison = asked  # the fault depends on the batch, or comes and goes
    progress(f"{spec.subject}: repeating, and running inputs alone")
    repeats = probing.repeat(bench, comparison)
    mixed, unpadded, wide = Run.of(bench, comparison), None, None
    if comparison.verdict in HEALTHY:
        unpadded = Run.of(bench, compare(bench.reference, bench.capture(spec, _equally_long(bench, asked.inputs))))
    capture = in_float32(bench, comparison, lambda wider: bench.capture(wider, comparison.inputs))
    if isinstance(capture, Finding):
        untested.append(replace(capture, subject=f"{spec.subject} / float32"))
    elif capture:
        wide = Run.of(bench, compare(bench.reference, replace(capture, probes=comparison.capture.probes)))

    main = mixed.explained(prompts)
    for setting, run in (("each text is sent alone", _alone(bench, repeats)), ("the batch has no padding", unpadded)):
        if main.conclusion.verdict in HEALTHY and run and run.comparison.verdict == "defect":
            main = _remarked(
                run.explained(prompts), f"This happens when {setting}; in a mixed batch the engine is right."
            )
    main = _with_repeats(main, repeats)
    if wide:
        main = _with_float32(main, wide, prompts)
    return replace(main, asked=asked, untested=untested)


def _remarked(diagnosis: Diagnosis, sentence: str) -> Diagnosis:
    conclusion = diagnosis.conclusion
    return replace(diagnosis, conclusion=replace(conclusion, summary=f"{conclusion.summary} {sentence}"))


def _alone(bench: Bench, repeats: probing.Repeats) -> Run:
    comparison = compare(bench.reference, repeats.alone)
    worst = int(np.nan_to_num(comparison.ratios, nan=np.inf).argmax())
    return Run(comparison, probing.SmallestBatch([worst], worst, minimal=True))


def _with_repeats(main: Diagnosis, repeats: probing.Repeats) -> Diagnosis:
    found, limit, follows = main.conclusion, main.comparison.limits.defect, main.follows
    ratios = {
        "repeat_ratio": repeats.between_runs,
        "history_ratio": repeats.with_history,
        "alone_ratio": repeats.with_batch,
    }
    causes = [c for c in found.causes if c.id != "state"]  # direct evidence replaces the guess
    found = replace(found, metrics=found.metrics | ratios, causes=causes)
    is_explained = main.search.solved and any(c.evidence == "confirmed" for c in causes)
    is_accepted = main.comparison.tolerance and found.verdict in HEALTHY
    moved = max(np.nan_to_num([repeats.between_runs, repeats.with_history], posinf=np.inf))
    if moved > limit and not is_explained and not is_accepted:
        noun = main.comparison.metric.noun
        measure = f"(cosine {cosine(1 - repeats.largest_gap)})" if noun == "vector" else "in a logit"
        distance = f"differ by up to {size(repeats.largest_move)} {measure}"
        if repeats.with_history > limit:
            state = cause("state", "confirmed", f"A text's {noun}s before and after other requests {distance}.")
        elif main.capture.schedule is not None:
            state = cause("state", "confirmed", f"The {noun}s for the same request, sent twice, {distance}.")
        else:  # a server may batch the same request differently each time
            detail = (
                f"The {noun}s for the same request, sent twice, {distance}. Texts sent alone get the same {noun}s"
                " again, so a race or the server's own batching is the likely source."
            )
            state = cause("state", "suspected", detail)
        found = replace(found, causes=[state])
        if found.verdict != "defect":
            summary = f"The first answer was not clearly wrong, but repeated answers for the same text {distance}."
            found = replace(found, verdict="defect", summary=summary)
        follows = [*follows, ON_HISTORY]
    elif repeats.with_batch > limit and not is_explained:
        follows = [*follows, ON_NEIGHBOURS]
    elif found.verdict == "rounding" and repeats.same_bits_again and not repeats.same_bits_alone:
        detail = (
            "The same request gives the same bits, but a text alone and in a batch differ within rounding error, as"
            " they do when the batch's shape selects another kernel."
        )
        found = replace(found, causes=[*causes, cause("kernel-choice", "suspected", detail)])
    return replace(main, conclusion=found, follows=follows)


def _with_float32(main: Diagnosis, wide: Run, prompts: Sequence[str]) -> Diagnosis:
    found = replace(main.conclusion, metrics=main.conclusion.metrics | {"noise_ratio_float32": wide.comparison.ratio})
    if wide.comparison.verdict != "defect":
        error, verdict = size(largest(wide.comparison.errors)), wide.comparison.verdict
        return _remarked(replace(main, conclusion=found), f"In float32 the error is at most {error} ({verdict}).")
    fine = wide.explained(prompts)
    if found.verdict != "defect":
        hidden = (
            f"This was measured in float32. In {main.comparison.precision} alone the verdict would be {found.verdict}."
        )
        return _remarked(fine, hidden)
    proven = {c.id for c in found.causes if c.evidence == "confirmed"}
    new = {
        c.id: replace(c, detail=f"In float32: {c.detail}")
        for c in fine.conclusion.causes
        if c.evidence == "confirmed" and c.id not in proven
    }
    causes = [c for c in found.causes if c.id not in new] + list(new.values())
    return replace(main, conclusion=replace(found, causes=causes))
