"""Where a recorded engine goes wrong: each stage's error, the first wrong stage's source lines, and what fits it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from numdrift.engines.recorded import Recorded
from numdrift.engines.reference import Reference
from numdrift.measure.stages import StageErrors, first_out_of_bounds, stage_judging
from numdrift.protocol.channel import Message
from numdrift.records.sentences import Public, Sentence, UserText, paragraph, say
from numdrift.records.wording import count, excerpt, listing

PUBLIC_CODE = ("vllm", "sglang", "transformers", "sentence_transformers", "peft", "trl", "flashinfer", "liger_kernel")
LONGEST_LINE = 200
LEAST_SEEN = 0.2  # of the stages; the two sums of each block are about that many
PARALLEL = 0.999  # a cosine
UNRELATED = 0.3


@dataclass(frozen=True)
class Inspection:
    """Asks the reference about an engine's records."""

    reference: Reference
    precision: str
    device: str
    cuts_toward_zero: bool = False

    def ask(self, op: str, recorded: Recorded, **more: Any) -> Message:
        judging = stage_judging(self.precision, self.cuts_toward_zero)
        trace = {"paths": recorded.paths, "row": recorded.row, "ids": recorded.ids, "device": self.device}
        trace |= {"recipe": asdict(self.reference.recipe), "judging": judging, "with_head": not len(recorded.vector)}
        return self.reference.call(op, trace=trace, text=recorded.text, **more)

    def measured(self, records: Sequence[Recorded], rows: list[int]) -> Message:
        """As a capture keeps it. The activations are large and stay behind: a token of a stage has five numbers."""
        replies = [self.ask("stage_errors", own, vector=own.vector) for own in records]
        names, arrays = replies[0].body["stages"], {}
        seen = [name for name in names if any(name in reply.arrays for reply in replies)]
        for name in seen:
            parts = [r.arrays.get(name, np.full((5, len(own.ids)), np.nan)) for r, own in zip(replies, records)]
            with np.errstate(over="ignore"):  # such an error is as good as infinite
                arrays[f"errors/{name}"] = np.concatenate(parts, 1).astype(np.float32)
            arrays[f"counts/{name}"] = np.array([part.shape[1] for part in parts], np.int32)
        body: dict[str, Any] = {"rows": rows, "precision": self.precision, "stages": seen}
        body["unseen"] = [name for name in names if name not in seen]
        body["logit_factor"] = replies[0].body["logit_factor"]
        found = Message(body, arrays)
        culprit = first_out_of_bounds(stages_in(found)) if seen else None
        judged = names[: names.index(culprit.name) + 1] if culprit else names
        is_followed = culprit is not None or all(reply.body["reaches_the_end"] for reply in replies)
        starts_right = culprit is not None and names[0] in seen  # so it is this model, whatever follows
        body["is_lined_up"] = is_followed and (starts_right or len(set(judged) & set(seen)) >= LEAST_SEEN * len(judged))
        if culprit and body["is_lined_up"]:
            worst = records[rows.index(culprit.worst_row)]
            body["fault"] = {"stage": culprit.name, **self.ask("stage_fault", worst, stage=culprit.name).body}
        return found


def stages_in(trace: Message) -> list[StageErrors]:
    stages = []
    for name in trace.body["stages"]:
        accumulated, accumulated_floor, own, own_floor, peak = trace.arrays[f"errors/{name}"].astype(np.float64)
        rows, precision = np.repeat(trace.body["rows"], trace.arrays[f"counts/{name}"]), trace.body["precision"]
        stages.append(StageErrors(name, rows, accumulated, accumulated_floor, own, own_floor, peak, precision))
    return stages


@dataclass(frozen=True)
class Placement:
    """The first wrong stage, as the reference's worker describes it."""

    stage: str
    lines: list[dict[str, Any]]
    shape: dict[str, Any]
    rewirings: list[dict[str, Any]]  # the edits that fit, the best first

    @classmethod
    def of(cls, trace: Message) -> Placement | None:
        return cls(**trace.body["fault"]) if "fault" in trace.body else None

    @property
    def metrics(self) -> dict[str, list[Sentence]]:
        """The user's own code is private like their texts."""
        places: list[Sentence] = []
        texts: list[Sentence] = []
        for line in self.lines:
            mark = Public if line["is_installed"] and line["file"].partition("/")[0] in PUBLIC_CODE else UserText
            places.append(mark(f"{line['file']}:{line['line']}"))
            texts.append(mark(excerpt(line["text"], LONGEST_LINE)))
        return {"source": places, "source_code": texts}

    @property
    def on_which_rank(self) -> Sentence:
        rank = self.shape.get("rank")
        return Sentence() if rank is None else say("Only the share of rank {} (from 0) is wrong.", rank)

    @property
    def description(self) -> Sentence:
        """What was measured, for when no cause is known."""
        if not self.shape:
            return Sentence()
        extent = say("There it is wrong for {}, in {}.", self._tokens(), listing(list(self._channels())))
        return paragraph(extent, self._direction())

    def _tokens(self) -> Sentence:
        wrong, seen = self.shape["wrong_tokens"], self.shape["tokens"]
        if len(wrong) == seen:
            return say("all {}", count(seen, "traced token"))
        if wrong[0] + len(wrong) == seen:
            return say("every token from position {} on", wrong[0])
        return say("{} of {} (positions {})", len(wrong), count(seen, "traced token"), listing(wrong, 6))

    def _channels(self) -> Iterator[Sentence]:
        (first, last), width, heads = self.shape["channels"], self.shape["width"], self.shape["heads"]
        if 0 < len(heads) < width // self.shape["head_size"]:
            yield say(
                "{} {} of {}",
                Public("heads" if len(heads) > 1 else "head"),
                listing(heads, 8),
                width // self.shape["head_size"],
            )
        elif last - first < 0.8 * width:
            yield say("channels {} to {} of {:,}", first, last, width)
        else:
            yield say("channels across the whole width")

    def _direction(self) -> Sentence:
        cosine, times = self.shape["cosine"], self.shape["size"]
        if self.shape["is_broken"]:
            return say("The engine's values hold NaN or infinity, from finite inputs.")
        if self.shape.get("is_random"):
            return say("Those lines draw random numbers, as dropout does in training mode: call `eval()` first.")
        length = say("the same length") if f"{times:.4g}" == "1" else say("{:.4g} times their length", times)
        if cosine > PARALLEL:
            return say("The engine's values have nearly the direction of the reference's, and {}.", length)
        if abs(cosine) < UNRELATED:
            return say("The engine's values are unrelated to the reference's, and have {}.", length)
        return say("The engine's values have a cosine of {:.2f} with the reference's, and {}.", cosine, length)
