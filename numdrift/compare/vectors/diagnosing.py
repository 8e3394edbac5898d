"""Gather the evidence for a diagnosis of vectors or scores, with all that a live engine can add."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from numdrift.compare.comparison import in_float32
from numdrift.compare.measurement import Inquiry, is_worse
from numdrift.compare.vectors.answer import AnsweredBatch
from numdrift.compare.vectors.comparison import VectorComparison
from numdrift.compare.vectors.diagnosis import Diagnosis, explain
from numdrift.compare.vectors.judging import compare_vectors
from numdrift.compare.vectors.live import SmallestBatch, repeat, shrink
from numdrift.compare.vectors.probes import capture_with_probes, equally_long, refusals
from numdrift.engines.bench import Bench
from numdrift.outputs.stage import Look, looked_into, record_text
from numdrift.protocol.inputs import are_pairs
from numdrift.records.progress import progress
from numdrift.records.results import HEALTHY, Finding
from numdrift.records.sentences import Public, said_by, say


def diagnose(comparison: VectorComparison, inquiry: Inquiry) -> Diagnosis | VectorComparison:
    if comparison.pair:
        sides = () if comparison.verdict in HEALTHY else comparison.judged
        diagnoses = {
            number: diagnose(side, inquiry) for number, side in enumerate(sides) if side.verdict not in HEALTHY
        }
        return replace(comparison, pair=replace(comparison.pair, diagnoses=diagnoses))
    inquiry.bench.check_origin(comparison.capture)
    if comparison.spec.is_live:
        return _diagnose_live(comparison, inquiry)
    return explain(comparison, inquiry.prompts, bias_tokens=inquiry.bias_tokens)


def _diagnose_live(asked: VectorComparison, inquiry: Inquiry) -> Diagnosis:
    """Adds probe texts, repeats, single texts, a batch without padding, and a run in float32."""
    bench, prompts = inquiry.bench, inquiry.prompts
    spec, reference, probed = asked.spec, bench.reference, asked
    try:
        if not (asked.capture.probes or asked.capture.refused):
            probed = compare_vectors(reference, capture_with_probes(bench, spec, asked.inputs))
    except Exception as error:
        if not spec.function:
            raise
        # A user's function may take only its own texts, as a lookup does.
        why = say("The function raised on other texts, so only its first answer was diagnosed: {}", said_by(error))
        return explain(asked, prompts, [Finding(say("{} / probes", spec.subject), "not-run", why)], inquiry.bias_tokens)
    untested = refusals(probed.capture)
    # The fault may depend on the batch, or come and go.
    mixed = asked if is_worse(asked.verdict, probed.verdict) else probed

    def shrunk(comparison: VectorComparison) -> AnsweredBatch:
        smallest = shrink(bench, comparison)
        return AnsweredBatch(comparison, prompts, smallest, look=_look(bench, comparison, smallest))

    progress(f"{spec.name}: repeating, and running inputs alone")
    repeats, batch = repeat(bench, mixed), shrunk(mixed)
    unpadded = None
    if mixed.verdict in HEALTHY:
        unpadded = shrunk(compare_vectors(reference, bench.capture(spec, equally_long(bench, are_pairs(asked.inputs)))))
    wide, answer = None, in_float32(bench, mixed, lambda wider: bench.capture(wider, mixed.inputs))
    if isinstance(answer, Finding):
        untested.append(answer)
    elif answer:
        wide = shrunk(compare_vectors(reference, replace(answer, probes=mixed.capture.probes)))

    # All answers are in, so the reference may now take the GPU.
    alone = _alone(compare_vectors(reference, repeats.alone), prompts)
    for setting, other in ((say("each text is sent alone"), alone), (say("the batch has no padding"), unpadded)):
        if batch.verdict in HEALTHY and other and other.compared.verdict == "defect":
            batch = replace(other, remark=say("This happens when {}; in a mixed batch the engine is right.", setting))
    if wide and wide.compared.verdict == "defect" and batch.verdict != "defect" and not batch.state_cause(repeats):
        remark = say(
            "This was measured in float32. In {} alone the verdict would be {}.",
            Public(batch.comparison.precision),
            Public(batch.verdict),
        )
        return Diagnosis(asked, replace(wide, remark=remark), untested=untested).concluded()
    return Diagnosis(asked, batch, repeats, wide, untested, inquiry.bias_tokens).concluded()


def _look(bench: Bench, comparison: VectorComparison, smallest: SmallestBatch | None) -> Look:
    """Into the smallest batch that shows the defect."""
    if comparison.verdict != "defect" or comparison.quantized or smallest is None:
        return Look()
    record = partial(record_text, bench, comparison.capture, smallest.rows, smallest.target)
    with looked_into(bench, comparison.capture, comparison.precision, record) as look:
        return replace(look, ask=None)


def _alone(comparison: VectorComparison, prompts: Sequence[str]) -> AnsweredBatch:
    worst = int(comparison.badness.argmax())
    return AnsweredBatch(comparison, prompts, SmallestBatch([worst], worst, minimal=True))
