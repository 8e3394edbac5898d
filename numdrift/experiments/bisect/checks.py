"""One request to an engine, judged: for all of the input, or for a part of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar, cast

import numpy as np

from numdrift.compare.comparison import Comparison
from numdrift.compare.logprobs.against import compare_generators
from numdrift.compare.logprobs.capturing import GREEDY, GenerationSettings, GeneratorSession, capture_generator
from numdrift.compare.logprobs.comparison import compare_logprobs
from numdrift.compare.logprobs.passes import GeneratorComparison
from numdrift.compare.measurement import WORST_FIRST
from numdrift.compare.pair import Captured, as_other_side
from numdrift.compare.setup import coarser
from numdrift.compare.vectors.comparison import VectorComparison
from numdrift.compare.vectors.judging import compare_engines, with_movement
from numdrift.engines import pool
from numdrift.engines.keys import DTYPES
from numdrift.engines.local import LocalEngine, LocalGenerator
from numdrift.engines.reference import code_and_platform
from numdrift.engines.spec import EngineSpec
from numdrift.inputs.parameters import check_choices
from numdrift.inputs.texts import check_sides
from numdrift.lab import Lab
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import NO_TEXT, Input
from numdrift.records.captures import MAIN, Generation, LogprobCapture
from numdrift.records.errors import InputError
from numdrift.records.files import digest
from numdrift.records.results import HEALTHY, Verdict
from numdrift.records.sentences import Sentence, say

Compared = TypeVar("Compared", bound=Comparison)


class Reading(NamedTuple):
    """The outcome of one request."""

    verdict: Verdict
    ratio: float  # the noise ratio; infinite for outputs that are broken
    settings: dict[str, Any]


def reading_of(result: Comparison, settings: dict[str, Any]) -> Reading:
    gap = result.between
    has_several = isinstance(gap, GeneratorComparison) and gap.verdict == "defect"  # such as one of state
    ratio = gap.finding.metrics.get("noise_ratio", gap.ratio) if has_several else gap.ratio
    is_broken = gap.verdict == "defect" and not np.isfinite(ratio)
    return Reading(gap.verdict, np.inf if is_broken else float(ratio), settings)


def _worst(results: list[Compared]) -> Compared:
    return min(results, key=lambda result: WORST_FIRST.index(result.between.verdict))


def _judged_like(capture: Captured, failing: Comparison | None) -> Captured:
    """With the failing engine's dtype, if that is coarser: a finer one cures once the error is under that floor."""
    if failing is None:
        return capture
    dtype, own = failing.settings.get("dtype") or failing.precision, capture.settings.get("dtype")
    if dtype not in DTYPES or (own in DTYPES and coarser(own, dtype) == own):
        return capture
    return replace(capture, settings={**capture.settings, "dtype": dtype})


def _misleads(pair: Comparison) -> bool:
    """Whether coming closer to the other side may lead away from the reference, or leave the engine wrong."""
    if not pair.judged:
        return False
    own, theirs = pair.side_verdicts
    if pair.between.verdict != "defect":
        return "defect" in (own, theirs)
    return theirs == "defect" or (theirs not in HEALTHY and own in HEALTHY)


class OutputCheck(Generic[Compared]):
    """Judges an engine against the `good` one, or else against the reference.

    `failing` is what `whole` gave when the fault was first seen, and None until then.
    """

    asked: GenerationSettings | None = None

    def __init__(self, lab: Lab, texts: list[Input], good: EngineSpec | None, exact: bool) -> None:
        self.lab, self.bench, self.texts, self.good, self.exact = lab, lab.bench, texts, good, exact
        self.baseline: Any = None  # the capture of `good`
        self.set_aside: Compared | None = None  # the pair which showed that `good` is no guide

    def capture_baseline(self) -> None:
        """The good engine runs first, and then makes room for the trials."""
        if self.good:
            with as_other_side():
                self.baseline = self._capture_baseline(self.good)
            self.good.engine.end_trial()

    def _guided(self, pair: Compared, failing: Compared | None) -> Compared:
        """What decides a trial: the gap to the good engine, unless the reference has more to say."""
        if failing is None and _misleads(pair):  # from now on, only the reference counts
            self.set_aside = pair
            self.baseline = self.good = None
            self.exact = False
            return pair.judged[0]
        is_still_wrong = pair.judged and pair.judged[0].verdict == "defect" and pair.between.verdict != "defect"
        return pair.judged[0] if is_still_wrong else pair

    @property
    def identity(self) -> str:
        """Changes with whatever a verdict depends on, besides the engine."""
        reference, good = self.lab.reference, self.good and self.good.options
        given = (self.texts, good, self.exact, self.bench.truncate, repr(self.asked))
        return digest(code_and_platform(), reference.model.identity, vars(reference.recipe), reference.runs, *given)

    def resolved(self, spec: EngineSpec, names: list[str]) -> dict[str, Any]:
        """What the running engine has made of these arguments."""
        return self._running(spec).call("resolved", names=names).body

    def stop(self, spec: EngineSpec) -> None:
        if spec.is_local:
            pool.close(self._running(spec).launch)

    def symptom(self, result: Compared) -> Sentence:
        return result.between.in_words

    # For each kind of output

    def _running(self, spec: EngineSpec) -> LocalEngine:
        """Only for an engine that numdrift starts."""
        raise NotImplementedError

    def _capture_baseline(self, spec: EngineSpec) -> Capture | LogprobCapture:
        raise NotImplementedError

    def whole(self, spec: EngineSpec, failing: Compared | None) -> tuple[Compared, Reading]:
        raise NotImplementedError

    def part(self, spec: EngineSpec, failing: Compared, rows: list[int]) -> Reading:
        raise NotImplementedError

    def likeliest_rows(self, failing: Compared) -> list[int]:
        """All rows, those first that are most likely needed to show the fault."""
        raise NotImplementedError


class VectorCheck(OutputCheck[VectorComparison]):
    def _running(self, spec: EngineSpec) -> LocalEngine:
        return cast(LocalEngine, self.bench.engine(spec))

    def _capture_baseline(self, spec: EngineSpec) -> Capture:
        capture = self.lab.own(self.lab.capture_vectors(spec, self.texts))
        return capture if self.lab.reference.runs else with_movement(self.bench, capture)

    def _answers(self, spec: EngineSpec, texts: list[Input]) -> list[Capture]:
        engine = self.bench.engine(spec)
        first = engine.embed(texts)
        if first.settings.get("enable_prefix_caching"):  # which is used only when the same request comes again
            return [first, engine.embed(texts, keep_caches=True)]
        return [first]

    def whole(self, spec: EngineSpec, failing: VectorComparison | None) -> tuple[VectorComparison, Reading]:
        self.bench.prepare(spec, self.texts)
        answers, results = self._answers(spec, self.texts), []
        for answer in answers:
            capture = _judged_like(replace(answer, origin=self.bench.origin(spec), spec=spec), failing)
            if self.baseline is None:
                results.append(self.lab.compare(capture))
            else:
                pair = compare_engines(self.lab.reference, capture, self.baseline, self.exact)
                results.append(self._guided(pair, failing))
        worst = _worst(results)
        return worst, reading_of(worst, answers[0].settings)

    def part(self, spec: EngineSpec, failing: VectorComparison, rows: list[int]) -> Reading:
        """With the floors of the whole input, since those of a few texts are noisy."""
        answers = self._answers(spec, [self.texts[row] for row in rows])
        truth, floor = failing.truth[rows], failing.floor[rows]
        results = [replace(failing.between, vectors=answer.vectors, truth=truth, floor=floor) for answer in answers]
        return reading_of(_worst(results), answers[0].settings)

    def likeliest_rows(self, failing: VectorComparison) -> list[int]:
        """The worst text, then those in front of it, the longest first."""
        worst = int(failing.badness.argmax())
        others = [row for row in range(len(self.texts)) if row != worst]
        return [worst, *sorted(others, key=lambda row: (row > worst, -self.texts[row].characters))]


class GeneratorCheck(OutputCheck[GeneratorComparison]):
    """Logprobs, token ids and greedy text. Sampling is left out."""

    asked: GenerationSettings

    def __init__(
        self, lab: Lab, texts: list[Input], good: EngineSpec | None, exact: bool, asked: GenerationSettings
    ) -> None:
        super().__init__(lab, texts, good, exact)
        self.asked = asked
        self.prompts = [text.with_prefix(self.bench.prompt or "") for text in texts]

    def _running(self, spec: EngineSpec) -> LocalEngine:
        return LocalGenerator(self.bench, spec).engine

    def _capture_baseline(self, spec: EngineSpec) -> LogprobCapture:
        baseline = self._capture(spec, None) if spec.is_live else self.lab.capture(spec)
        if not isinstance(baseline, LogprobCapture) or baseline.inputs != self.prompts:
            name = spec.capitalized_name
            raise InputError(say("{} is no capture of these prompts. Leave `--texts` out, or capture it anew.", name))
        return self.lab.own(baseline)

    def _capture(self, spec: EngineSpec, like: LogprobCapture | None) -> LogprobCapture:
        return capture_generator(self.bench, spec, self.prompts, self.asked, like=like, samples=False)

    def _compared(
        self, capture: LogprobCapture, baseline: LogprobCapture | None, failing: GeneratorComparison | None
    ) -> GeneratorComparison:
        capture = _judged_like(capture, failing)
        if baseline is None:
            return compare_logprobs(capture, self.lab.reference)
        return self._guided(compare_generators(self.lab.reference, capture, baseline, exact=self.exact), failing)

    def whole(self, spec: EngineSpec, failing: GeneratorComparison | None) -> tuple[GeneratorComparison, Reading]:
        capture = self._capture(spec, like=self.baseline or (failing.capture if failing else None))
        result = self._compared(capture, self.baseline, failing)
        return result, reading_of(result, capture.settings)

    def part(self, spec: EngineSpec, failing: GeneratorComparison, rows: list[int]) -> Reading:
        session, tokens = GeneratorSession(self.bench, spec), self.asked.new_tokens
        prompts = _only(failing.capture, rows).generations["greedy"].prompts
        session.capture.inputs = [NO_TEXT] * len(rows)
        session.generate("greedy", [prompts], tokens, GREEDY)
        session.score("greedy")
        baseline = _only(self.baseline, rows) if self.baseline else None
        return reading_of(self._compared(session.capture, baseline, failing), session.capture.settings)

    def likeliest_rows(self, failing: GeneratorComparison) -> list[int]:
        """None if the fault is not in the logprobs of plain requests, which is all that a part is asked for."""
        if failing.between.findings[0].verdict in HEALTHY:
            return []
        tokens = failing.tokens[failing.tokens["row"] < len(failing.capture.main_sequences)]
        errors = tokens["error"].fillna(np.inf).groupby(tokens["row"]).mean()
        return errors.sort_values(ascending=False, kind="stable").index.tolist()

    def symptom(self, result: GeneratorComparison) -> Sentence:
        gap = result.between
        if gap.verdict == "defect" and gap.findings[0].verdict != "defect":  # it is in the token ids or the text
            return gap.finding.summary
        return gap.in_words


def _only(capture: LogprobCapture, rows: list[int]) -> LogprobCapture:
    """Those rows as one batch, whether they are the user's prompts or probes."""
    names = [name for name in MAIN if name in capture.generations]
    prompts = [ids for name in names for ids in capture.generations[name].prompts]
    written = [row for name in names for row in capture.generations[name].rows]
    scores = [values for name in names for values in capture.scores.get(name, [])]
    batch = Generation([prompts[row] for row in rows], GREEDY, [written[row] for row in rows])
    part = replace(
        capture, inputs=[NO_TEXT] * len(rows), exchanges=[], stops=[], generations={"greedy": batch}, scores={}
    )
    if len(scores) == len(prompts):
        part.scores["greedy"] = [scores[row] for row in rows]
    return part


def check_for(
    lab: Lab, texts: list[Input], good: EngineSpec | None, expect: str, generation: Mapping[str, Any]
) -> OutputCheck[Any]:
    check_choices("expect", [expect] if expect else [], ["identical"])
    if not good and (expect or not lab.reference.runs):
        raise InputError("With `expect`, or without a reference, name the good engine to compare `against`.")
    check_sides(lab.model, texts, generates=lab.output == "logprobs")
    if lab.output != "logprobs":
        return VectorCheck(lab, texts, good, bool(expect))
    return GeneratorCheck(lab, texts, good, bool(expect), GenerationSettings.checked(generation))
