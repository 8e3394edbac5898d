"""The stages of a model that numdrift has not started: a file of `nd.record`, or the user's own module or function."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from numdrift.compare.logprobs.capturing import prompt_ids
from numdrift.compare.vectors.comparison import VectorComparison
from numdrift.engines.recorded import RECORD_FORMAT, Recorded, record_facts, record_here
from numdrift.engines.reference import Reference
from numdrift.engines.spec import EngineSpec
from numdrift.experiments.inside import worst_rows
from numdrift.experiments.trace import KIND, LINED_UP, Stages
from numdrift.lab import Lab
from numdrift.measure.stages import EPSILON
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
SHIFTED = say(
    "Tokens stand in front of the sequence, and rotary angles round more coarsely behind them. Record it with"
    " `position_ids` from 0, or without padding."
)


@dataclass(frozen=True, eq=False, repr=False)
class RecordTrace(Stages):
    capture: Capture
    reference: Reference
    facts: dict[str, Any]  # of the first record
    outputs: Verdict | None = None  # of a module or function; a file has none
    keeps_capture = False  # the record itself opens on any machine

    def _findings(self) -> list[Finding]:
        if self._stored.failed_checks:
            return [Finding(self.subject, "inconclusive", NOT_LINED_UP)]
        culprit, doubt = self.culprit, self._doubt()
        ratio = self.limits.defect if culprit and doubt else self.worst.own_ratio
        verdict = judge(ratio, self.limits, quantized=bool(self.reference.facts["quantization"]), complete=not doubt)
        located = paragraph(self._blame(culprit), self._at_the_end()) if culprit else self._all_match()
        summary = paragraph(located, doubt, *self._what_was_seen(), self._extent())
        where = culprit.name if culprit else None
        return [Finding(self.subject, verdict, summary, where, self._metrics(), self._causes())]

    def _doubt(self) -> Sentence | None:
        """Why the stages do not settle it."""
        culprit, recorded, in_front = self.culprit, len(self.tokens_of(self.rows[0])), len(self.facts["in_front"])
        if culprit:
            is_small = largest(culprit.own) < in_front * EPSILON["float32"]
            return SHIFTED if is_small and culprit.name.endswith("attention.core") else None
        if recorded < self.facts["tokens_given"] - 1:  # a generator need not get its last token
            return say(
                "But only the first {} of {} were recorded: the others did not run in that thread, or lay beyond"
                " the limit of 64 forward passes.",
                recorded,
                count(self.facts["tokens_given"], "token"),
            )
        return None if self.outputs in (None, *HEALTHY) else OUTPUTS_DIFFER

    def _at_the_end(self) -> Sentence:
        last, error = self.stages[-1], largest(self.stages[-1].accumulated)
        if largest(last.accumulated_ratios) <= self.limits.rounding:
            return say("At the stage {} the values are within rounding error all the same.", Public(last.name))
        if not np.isfinite(error):
            return Sentence()
        return say("At the stage {} the relative error is {}.", Public(last.name), size(error))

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
    return RecordTrace(capture, reference, facts, outputs)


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
    bos = reference.facts["bos_id"]
    if facts["in_front"] == [bos] and bos not in (ids[0], pad):
        raise InputError(say("The tokens of {} lack the BOS that the model got. Record again with it.", spec.name))
    return Recorded([str(path)], ids)
