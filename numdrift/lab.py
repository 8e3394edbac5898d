"""The Python API: capture an engine's outputs, compare them, and find out why they differ."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, TypeVar, overload

from numpy.typing import ArrayLike

from numdrift.compare.logprobs.against import LogprobGap, generator_against
from numdrift.compare.logprobs.capturing import GenerationSettings, capture_generator, given_logprobs
from numdrift.compare.logprobs.comparison import LogprobComparison, compare_logprobs
from numdrift.compare.logprobs.sampling import LOGPROB_MODES
from numdrift.compare.measurement import NOT_A_COMPARISON, Inquiry, Measurement
from numdrift.compare.rollouts.comparison import RolloutComparison, compare_rollouts
from numdrift.compare.rollouts.saved import Rollouts, open_rollouts
from numdrift.compare.vectors.comparison import VectorComparison
from numdrift.compare.vectors.diagnosis import Diagnosis
from numdrift.compare.vectors.judging import compare_vectors, replay, vectors_against
from numdrift.compare.vectors.probes import capture_with_probes
from numdrift.engines import pool
from numdrift.engines.bench import Bench
from numdrift.engines.kinds import kinds_that
from numdrift.engines.kinds.file import read_recorded, texts_of
from numdrift.engines.kinds.given import Names
from numdrift.engines.reference import Reference
from numdrift.engines.spec import EngineSpec, labelled_spec
from numdrift.inputs.model import Model, model_or_name, read_model, with_adapter, with_gguf, with_original
from numdrift.inputs.parameters import check_choices
from numdrift.inputs.texts import as_texts, check_sides
from numdrift.method.deadline import SEARCH_MINUTES, time_limit
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Given, Input
from numdrift.records.captures import LogprobCapture, capture_kind, load_logprob_capture
from numdrift.records.errors import InputError
from numdrift.records.files import output_folder, user_path
from numdrift.records.progress import progress
from numdrift.records.results import HEALTHY, Finding
from numdrift.records.sentences import Public, say
from numdrift.records.wording import code, listing

OUTPUTS = ("embeddings", "logprobs", "scores")

Spec = str | dict[str, Any] | os.PathLike[str] | EngineSpec
AnyEngine = Spec | ArrayLike | Callable[[list[Any]], Any]  # a function gets texts or pairs, and may return a tensor
Texts = Iterable[Given | Input | Mapping[str, Any] | Sequence[Mapping[str, Any]]]
Captured = TypeVar("Captured", Capture, LogprobCapture)
Result = TypeVar("Result", bound=Measurement)


class Lab:
    """One model, whose float64 run in transformers is the reference for any engine.

    >>> lab = Lab("sentence-transformers/all-MiniLM-L6-v2")
    >>> comparison = lab.compare(lab.capture("vllm:dtype=bfloat16", texts))
    >>> print(lab.diagnose(comparison))

    `model` is a Hugging Face name or a folder. `output` is "embeddings", "logprobs" or "scores"; by default, what
    the model serves. `prompt`, or the model's own prompt `prompt_name`, goes in front of every text that is embedded.
    `truncate` has engines cut over-long texts. `logprob_mode` ("raw", "tempered" or "processed") is the convention that
    sampled tokens' logprobs must follow. `adapter` is a generator's LoRA adapter; an engine gets it by `adapter=`.
    With a `folder`, engines' logs and captures are kept there. With `reference=False`, for a model that is too large
    or unknown to transformers, engines can only be compared `against` each other. With `ray`, the address of a Ray
    cluster, its nodes share the scoring of rollouts. With `gguf`, a generator's reference has that file's weights. For
    a quantized checkpoint, `original` names the unquantized one, so that a finding can say what quantizing costs.

    The reference and the engines run in child processes, from their first use until `close()` or Python's end.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        output: str | None = None,
        *,
        revision: str = "",
        trust_remote_code: bool = False,
        prompt: str = "",
        prompt_name: str = "",
        truncate: bool = False,
        logprob_mode: str = "",
        adapter: str | os.PathLike[str] = "",
        folder: str | os.PathLike[str] | None = None,
        reference: bool = True,
        ray: str = "",
        gguf: str | os.PathLike[str] = "",
        original: str | os.PathLike[str] = "",
    ) -> None:
        check_choices("output", [output] if output else [], OUTPUTS)
        check_choices("logprob_mode", [logprob_mode] if logprob_mode else [], LOGPROB_MODES)
        if prompt and prompt_name:
            raise InputError("Both `prompt` and `prompt_name` are set. Keep one.")
        reference = bool(reference) and str(reference) != "none"  # as the notebooks write it
        read = read_model if reference else model_or_name
        found = read(os.fspath(model), revision, trust_remote_code, output == "scores")
        self.output = _output_of(found, os.fspath(model), output)
        self.model = with_adapter(found.through_head() if self.output == "logprobs" else found, os.fspath(adapter))
        self.model = with_original(with_gguf(self.model, os.fspath(gguf)), os.fspath(original))
        self.logprob_mode, self.ray = logprob_mode, ray
        chosen = found.prompt_named(prompt_name) if prompt_name else prompt or None
        self.bench = Bench(
            self.model, chosen, truncate, output_folder(os.fspath(folder)) if folder else None, reference
        )
        self._names = Names()

    def __repr__(self) -> str:
        return f"Lab({self.model.source.name!r}, output={self.output!r})"

    @property
    def reference(self) -> Reference:
        """`lab.reference.truth(texts)` gives the expected vectors, and `.token_ids(texts)` the expected ids."""
        return self.bench.reference

    def engine(self, engine: AnyEngine, **settings: object) -> EngineSpec:
        """The spec of anything that `capture` takes as an engine."""
        spec = self._names.spec_of(engine, settings)
        if self.output not in spec.engine.outputs:
            kinds = listing([code(kind) for kind in kinds_that(lambda each: self.output in each.outputs)])
            raise InputError(say("A {} engine gives no {}. These do: {}.", code(spec.kind), Public(self.output), kinds))
        return spec

    def capture(
        self,
        engine: AnyEngine,
        texts: Texts | None = None,
        *,
        probes: bool = False,
        generation: Mapping[str, object] | None = None,
        **settings: object,
    ) -> Capture | LogprobCapture | Rollouts:
        """What `engine` gives for `texts`.

        `engine` is a spec such as "vllm:dtype=bfloat16", an array or tensor of outputs, or a function that takes a list
        of texts and returns them. For logprobs, an array or function gives a row for each text: the logprob of every
        token but the first. A reranker's texts are (query, document) pairs. A chat model's may be conversations:
        lists of messages, or dicts with `messages` and perhaps `tools`. `texts` may be left out for a spec that names a
        saved capture.

        `settings` are added to the spec. An array or function takes `dtype` (that of the computation, not of the
        array), `tolerance` and `label`. `probes` has a live embedder also embed texts that provoke known bugs.
        `generation` sets a generator's `chat`, `new_tokens`, `samples`, `temperature`, `top_k`, `top_p` and `seed`.

        For a generator, a `file` may hold saved rollouts. `generation` then states their `temperature`, `top_k`,
        `top_p` and `min_p`.
        """
        spec = self.engine(engine, **settings)
        if self.output == "logprobs":
            return self._capture_logprobs(spec, texts, generation or {})
        if generation:
            raise InputError("`generation` is for generators, and this Lab's model is none. Leave it out.")
        return self.capture_vectors(spec, texts, probes=probes)

    def capture_vectors(
        self, engine: AnyEngine, texts: Texts | None = None, *, probes: bool = False, **settings: object
    ) -> Capture:
        """Like `capture`, for a model that is known to give embeddings or scores."""
        spec = self.engine(engine, **settings)
        inputs = texts_of(spec) if texts is None else as_texts(texts)
        self.bench.check([spec], inputs)
        if probes and spec.is_live:
            return capture_with_probes(self.bench, spec, inputs)
        return self.bench.capture(spec, inputs)

    def _capture_logprobs(
        self, spec: EngineSpec, texts: Texts | None, generation: Mapping[str, object]
    ) -> LogprobCapture | Rollouts:
        if spec.engine.reads_file:
            if capture_kind(user_path(spec.get("path"))) or spec.get("path").endswith(".safetensors"):
                return replace(read_recorded(spec, load_logprob_capture), spec=spec)
            if texts is not None:
                raise InputError(
                    say("Rollouts bring their own tokens, so `texts` would not be judged. Leave them out.")
                )
            return open_rollouts(spec, self.reference, dict(generation))
        inputs = texts_of(spec) if texts is None else as_texts(texts)
        asked = GenerationSettings.checked(generation)
        check_sides(self.model, inputs, generates=True)
        self.bench.refuse_media(inputs)
        if spec.engine.is_asked_to_chat(spec) and self.reference.facts.get("has_chat_template", True):
            asked = asked.model_copy(update={"chat": True})
        prompts = [text.with_prefix(self.bench.prompt or "") for text in inputs]
        if spec.engine.is_given:
            return given_logprobs(self.bench, spec, prompts, asked.chat)
        return capture_generator(self.bench, spec, prompts, asked, self.logprob_mode)

    @overload
    def compare(
        self, capture: Capture, against: Capture | Spec | None = None, expect: str = ""
    ) -> VectorComparison: ...

    @overload
    def compare(self, capture: LogprobCapture, against: None = None) -> LogprobComparison: ...

    @overload
    def compare(self, capture: LogprobCapture, against: LogprobCapture | Spec, expect: str = "") -> LogprobGap: ...

    @overload
    def compare(self, capture: Rollouts) -> RolloutComparison: ...

    def compare(
        self,
        capture: Capture | LogprobCapture | Rollouts,
        against: Capture | LogprobCapture | Spec | None = None,
        expect: str = "",
    ) -> Measurement:
        """Is `capture` within rounding error of the reference, or of another engine?

        The result has a `verdict` ("identical", "rounding", "inconclusive" or "defect"), a `finding` that says it in
        sentences, and a `table` with a row for each text.

        `against` is a capture, or a spec, which is then captured on the same texts. The finding also says which side
        is wrong. With `expect="identical"`, any changed bit is a defect.
        """
        check_choices("expect", [expect] if expect else [], ["identical"])
        if against is None and (expect or not self.reference.runs):
            raise InputError("With `expect`, or without a reference, name the engine to compare `against`.")
        if isinstance(capture, Rollouts) and against is None:
            return compare_rollouts(capture, self.logprob_mode, self.ray)
        if self.output == "logprobs":
            return self._compare_logprobs(self._own(capture, LogprobCapture), against, bool(expect))
        own = self._own(capture, Capture)
        if against is None:
            return compare_vectors(self.reference, own)
        return vectors_against(self.bench, own, self._other_side(against, Capture), bool(expect))

    def _compare_logprobs(self, capture: LogprobCapture, against: object, exact: bool) -> Measurement:
        comparison: Measurement
        if against is None:
            progress(f"reference: scoring the tokens of {capture.spec.name}")
            comparison = compare_logprobs(capture, self.reference, self.logprob_mode)
        else:
            other = self._other_side(against, LogprobCapture)
            comparison = generator_against(self.bench, capture, other, self.logprob_mode, exact)
        _ = comparison.findings  # the further checks, and any error, belong to this call
        return comparison

    def _other_side(self, against: object, kind: type[Captured]) -> Captured | EngineSpec:
        if isinstance(against, (str, dict, os.PathLike, EngineSpec)):
            return self.engine(against)
        return self._own(against, kind)

    @overload
    def diagnose(
        self,
        comparison: VectorComparison,
        prompts: Sequence[str] = (),
        *,
        search_minutes: float = SEARCH_MINUTES,
        bias_tokens: int = 0,
    ) -> Diagnosis | VectorComparison: ...

    @overload
    def diagnose(
        self,
        comparison: Result,
        *,
        checkpoints: Sequence[str] = (),
        search_minutes: float = SEARCH_MINUTES,
        bias_tokens: int = 0,
    ) -> Result: ...

    def diagnose(
        self,
        comparison: Measurement,
        prompts: Sequence[str] = (),
        checkpoints: Sequence[str] = (),
        search_minutes: float = SEARCH_MINUTES,
        bias_tokens: int = 0,
    ) -> Measurement:
        """Why does the engine differ? The result's `finding.causes` are each "confirmed" or "suspected".

        A cause is confirmed only if the reference, with that bug put in, reproduces the engine on held-out texts. A
        live embedder or a function is called again, with other texts too. `prompts` are prefixes that you suspect.
        For rollouts, `checkpoints` are older checkpoints or adapters that a side may still have held. Of two engines,
        each that differs from the reference is diagnosed. The search stops after `search_minutes`, and says so.

        In half precision, an engine that passes is also tested for a bias under its rounding error. That test takes a
        sample of at most `bias_tokens`; by default, as many as suit the model's size.
        """
        if isinstance(bias_tokens, bool) or not isinstance(bias_tokens, Integral) or bias_tokens < 0:
            raise InputError(f"`bias_tokens` cannot be {bias_tokens!r}. Give a number of tokens, or 0 for the default.")
        if checkpoints and not isinstance(comparison, RolloutComparison):
            raise InputError("`checkpoints` can be tried only for rollouts. Give an engine one with `model=` instead.")
        if prompts and self.output == "logprobs":
            raise InputError("`prompts` can be tried only for embeddings and scores. Leave them out.")
        if not isinstance(comparison, Measurement):
            raise InputError(NOT_A_COMPARISON)
        with time_limit(search_minutes):
            return comparison.diagnosed(Inquiry(self.bench, _as_list(prompts), _as_list(checkpoints), bias_tokens))

    def replay(self, capture: Capture, **changes: object) -> Capture:
        """The reference on the same texts, with a bug put in by hand. Compare `against` it to test that guess.

        >>> lab.compare(capture, against=lab.replay(capture, pooling="cls")).verdict

        Among the `changes` are `prompt`, `max_length`, `lower_case`, `pooling`, `normalize`, `dimensions`, `layer`,
        `attention` and `position_shift`; `lab.reference.recipe` has them all, with the model's own values.
        """
        if self.output == "logprobs":
            raise InputError("Only embeddings and scores can be replayed with changes.")
        capture = self._own(capture, Capture)
        return replace(replay(self.bench, capture.inputs, changes), probes=capture.probes)

    def own(self, capture: Captured) -> Captured:
        """The capture with a spec. Refuses one that says it comes from another model or prompt."""
        return self._own(capture, type(capture))

    def _own(self, capture: object, kind: type[Captured]) -> Captured:
        if not isinstance(capture, kind):
            raise InputError(
                say("This needs a capture of {}. Make one with `lab.capture(engine, texts)`.", Public(self.output))
            )
        if capture.spec is None:  # from `load_capture`
            capture = replace(capture, spec=labelled_spec("file", capture.origin.get("subject") or "saved capture"))
        self.bench.check_origin(capture)
        return capture

    def close(self) -> None:
        """End all child processes, those of other Labs too. They start again when they are needed."""
        pool.close()


def _output_of(model: Model, name: str, asked: str | None) -> str:
    """By default, what the model serves."""
    if model.is_scorer:
        if asked and asked != "scores":
            raise InputError(f"{name} is a reranker or classifier, and serves scores. Run `triage` to judge those.")
        return "scores"
    if asked == "scores":
        raise InputError(f"{name} has no head that gives scores. Name a reranker or a classifier.")
    if asked == "logprobs" and model.config and not model.is_generator:
        raise InputError(f"{name} is not a causal language model, so it has no logprobs. Name one that is.")
    return asked or ("logprobs" if model.is_generator else "embeddings")


def _as_list(names: Sequence[str] | os.PathLike[str]) -> list[str]:
    """One prompt or folder may be given by itself."""
    if isinstance(names, (str, os.PathLike)):
        return [os.fspath(names)]
    return [os.fspath(name) for name in names]


def assert_rounding(result: Measurement | Finding) -> None:
    """Raise an AssertionError, whose message is the finding, unless the verdict is "identical" or "rounding".

    Takes a comparison, a diagnosis or a finding. "inconclusive" fails too, as does anything given and not judged.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    if not isinstance(result, (Measurement, Finding)):
        raise InputError("`assert_rounding` takes a comparison. Use `assert_rounding(lab.compare(capture))`.")
    findings = result.findings if isinstance(result, Measurement) else [result]
    if result.verdict not in HEALTHY or any(finding.is_unjudged for finding in findings):
        raise AssertionError("\n".join(str(finding) for finding in findings if finding.verdict not in HEALTHY))
