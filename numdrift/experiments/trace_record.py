"""The stages of a model that numdrift has not started: a file of `nd.record`, or the user's own module or function."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from numdrift.compare.logprobs.capturing import prompt_ids
from numdrift.compare.vectors.comparison import VectorComparison
from numdrift.engines.recorded import RECORD_FORMAT, Recorded, record_facts, record_here
from numdrift.engines.reference import Reference
from numdrift.engines.spec import EngineSpec
from numdrift.experiments.inside import worst_rows
from numdrift.experiments.trace import KIND, LINED_UP, Stages
from numdrift.lab import Lab
from numdrift.measure.verdict import judge, largest
from numdrift.outputs.placement import Inspection
from numdrift.outputs.stage import activations_folder, precision_of
from numdrift.protocol.capture import Capture
from numdrift.protocol.channel import Message
from numdrift.protocol.inputs import NO_TEXT, Input, as_given
from numdrift.records.errors import InputError
from numdrift.records.files import user_path
from numdrift.records.results import HEALTHY, Finding, Verdict
from numdrift.records.sentences import Public, Sentence, paragraph, say
from numdrift.records.wording import count, size

NOT_LINED_UP = say(
    "Its values could not be lined up with the reference's, so nothing was judged. Check that `model` is the model that"
    " ran, and record it in eager mode, without CUDA graphs."
)
OUTPUTS_DIFFER = say("Yet the outputs differ, behind the last stage or in other texts. `Lab.diagnose` names the cause.")


@dataclass(frozen=True, eq=False, repr=False)
class RecordTrace(Stages):
    capture: Capture
    reference: Reference
    outputs: Verdict | None = None  # of a module or function; a file has none
    keeps_capture = False  # the record itself opens on any machine

    def _findings(self) -> list[Finding]:
        if self._stored.failed_checks:
            return [Finding(self.subject, "inconclusive", NOT_LINED_UP)]
        culprit = self.culprit
        is_quantized, is_complete = bool(self.reference.facts["quantization"]), self.outputs in (None, *HEALTHY)
        verdict = judge(self.worst.own_ratio, self.limits, quantized=is_quantized, complete=is_complete)
        located = paragraph(self._blame(culprit), self._at_the_end()) if culprit else self._all_match()
        summary = paragraph(
            located, None if culprit or is_complete else OUTPUTS_DIFFER, *self._what_was_seen(), self._extent()
        )
        return [
            Finding(self.subject, verdict, summary, culprit.name if culprit else None, self._metrics(), self._causes())
        ]

    def _at_the_end(self) -> Sentence:
        last = self.stages[-1]
        if largest(last.accumulated_ratios) <= self.limits.rounding:
            return say("At the stage {} the values are within rounding error all the same.", Public(last.name))
        error = largest(last.accumulated)
        return (
            say("At the stage {} the relative error is {}.", Public(last.name), size(error))
            if np.isfinite(error)
            else Sentence()
        )

    def _extent(self) -> Sentence:
        seen, tokens = max(int(np.isfinite(stage.own_floor).sum()) for stage in self.stages), len(self.stages[0].own)
        return say("That covers {} of {}.", seen, count(tokens, "token")) if seen < tokens else Sentence()


def trace_record(lab: Lab, spec: EngineSpec, inputs: list[Input], rows: list[int], follow: int) -> RecordTrace:
    """A file brings its own tokens."""
    reference, outputs = lab.reference, None
    if spec.function:
        compared = lab.compare(lab.capture(spec, as_given(inputs)))
        outputs = compared.verdict
        first = list(range(len(inputs)))[:follow]
        rows = rows or (worst_rows(compared, follow) if isinstance(compared, VectorComparison) else first)
    with activations_folder(lab.bench) as folder:
        if spec.function:
            is_generator = lab.output == "logprobs"
            ids = (
                prompt_ids(reference, inputs, False, 0)
                if is_generator
                else [own.tolist() for own in reference.token_ids(inputs)]
            )
            records = [record_here(spec, inputs, inputs[row], ids[row], Path(folder, str(row))) for row in rows]
        else:
            records, rows, inputs = [_read(spec, reference)], [0], [NO_TEXT]
        facts = record_facts(Path(records[0].paths[0]))
        precision = precision_of(facts, spec.get("dtype"))
        measured = Inspection(reference, precision, reference.device_for(facts["device"])).measured(records, rows)
    body = {"kind": KIND, "checks": {LINED_UP: measured.body["is_lined_up"]}, "changes": [], "planted": False}
    body |= {"differing_weights": {}, "weights_compared": 0, **measured.body}
    ran = dict(zip(rows, records))
    capture = Capture(
        np.empty((len(inputs), 0)),
        [np.array(ran[row].ids if row in ran else [], np.int32) for row in range(len(inputs))],
        settings={"dtype": precision, "device": facts["device"]},
        environment={"versions": {"torch": facts["torch"]}},
        inputs=inputs,
        origin=lab.bench.origin(spec),
        inside=Message(body, measured.arrays),
        spec=spec,
    )
    return RecordTrace(capture, reference, outputs)


def _read(spec: EngineSpec, reference: Reference) -> Recorded:
    path = user_path(spec.get("path")).absolute()
    facts = record_facts(path)
    if facts["format"] > RECORD_FORMAT:
        raise InputError(say("{} is from a newer `record`. Upgrade numdrift.", spec.capitalized_name))
    if (
        max(facts["token_ids"]) >= reference.facts["vocabulary"]
        or len(facts["token_ids"]) > reference.facts["position_limit"]
    ):
        raise InputError(
            say("The tokens of {} do not fit this model. Name the one that ran with `--model`.", spec.name)
        )
    ids, pad = facts["token_ids"], reference.facts["pad_id"]
    if [pad, pad] in (ids[:2], ids[-2:]):
        raise InputError(say("The tokens of {} hold padding. Record again, with only those under the mask.", spec.name))
    return Recorded([str(path)], ids)
