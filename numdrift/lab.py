"""The Python API: capture an engine's outputs, compare them, and find out why they differ."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from numdrift.causes.deadline import SEARCH_MINUTES, time_limit
from numdrift.engines import pool
from numdrift.engines.bench import Bench
from numdrift.engines.given import Names, given_vectors
from numdrift.engines.reference import Reference
from numdrift.engines.saved import read_recorded, texts_of
from numdrift.inputs.adapter import with_adapter
from numdrift.inputs.model import model_or_name, read_model
from numdrift.inputs.parameters import check_choices
from numdrift.inputs.texts import as_texts
from numdrift.outputs.embeddings import comparison as vectors
from numdrift.outputs.embeddings.diagnosis import Diagnosis, explain
from numdrift.outputs.embeddings.live import capture_with_probes, diagnose_live
from numdrift.outputs.embeddings.replay import replay
from numdrift.outputs.logprobs.capturing import GenerationSettings, capture_generator, given_logprobs
from numdrift.outputs.logprobs.comparison import LogprobComparison
from numdrift.outputs.measurement import Measurement
from numdrift.outputs.pairs.baseline import generator_against, vectors_against
from numdrift.outputs.pairs.logprobs import LogprobPair
from numdrift.outputs.pairs.vectors import VectorPair
from numdrift.outputs.rollouts.comparison import RolloutComparison
from numdrift.outputs.rollouts.judging import judge_rollouts
from numdrift.outputs.rollouts.saved import Rollouts, open_rollouts
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Input, as_given
from numdrift.records.captures import capture_kind
from numdrift.records.errors import InputError
from numdrift.records.files import output_folder, user_path
from numdrift.records.logprob_captures import LogprobCapture, load_logprob_capture
from numdrift.records.results import HEALTHY, Finding
from numdrift.records.spec import EMBEDDING_KINDS, EngineSpec
from numdrift.records.wording import listing, progress

ENGINE_KINDS = {"embeddings": EMBEDDING_KINDS, "logprobs": ("vllm", "hf", "openai", "file"), "scores": EMBEDDING_KINDS}
LOGPROB_MODES = ("raw", "tempered", "processed")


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
    or unknown to transformers, engines can only be compared `against` each other.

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
    ) -> None:
        check_choices("output", [output] if output else [], ENGINE_KINDS)
        check_choices("logprob_mode", [logprob_mode] if logprob_mode else [], LOGPROB_MODES)
        if prompt and prompt_name:
            raise InputError("Both `prompt` and `prompt_name` are set. Keep one.")
        reference = bool(reference) and str(reference) != "none"  # as the notebooks write it
        found = (read_model if reference else model_or_name)(
            os.fspath(model), revision, trust_remote_code, output == "scores"
        )
        self.output = output or ("scores" if found.is_scorer else "logprobs" if found.is_generator else "embeddings")
        if found.is_scorer and self.output != "scores":
            raise InputError(f"{model} is a reranker or classifier, and serves scores. Run `triage` to judge those.")
        if self.output == "scores" and not found.is_scorer:
            raise InputError(f"{model} has no head that gives scores. Name a reranker or a classifier.")
        if self.output == "logprobs" and found.config and not found.is_generator:
            raise InputError(f"{model} is not a causal language model, so it has no logprobs. Name one that is.")
        self.model = with_adapter(found.through_head() if self.output == "logprobs" else found, os.fspath(adapter))
        self.logprob_mode = logprob_mode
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

    def engine(self, engine: Any, **settings: Any) -> EngineSpec:
        """The spec of anything that `capture` takes as an engine."""
        spec = self._names.spec_of(engine, settings)
        if spec.kind not in (*ENGINE_KINDS[self.output], "python", "array"):
            kinds = listing([f"`{kind}`" for kind in ENGINE_KINDS[self.output]])
            raise InputError(f"A `{spec.kind}` engine gives no {self.output}. These do: {kinds}.")
        return spec

    def capture(
        self,
        engine: Any,
        texts: Iterable[Any] | None = None,
        *,
        probes: bool = False,
        generation: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Any:
        """What `engine` gives for `texts`.

        `engine` is a spec such as "vllm:dtype=bfloat16", an array or tensor of outputs, or a function that takes a list
        of texts and returns them. For logprobs, an array or function gives a row for each text: the logprob of every
        token but the first. A reranker's texts are (query, document) pairs. `texts` may be left out for a spec that
        names a saved capture.

        `settings` are added to the spec. An array or function takes `dtype` (that of the computation, not of the
        array), `tolerance` and `label`. `probes` has a live embedder also embed texts that provoke known bugs.
        `generation` sets a generator's `chat`, `new_tokens`, `samples`, `temperature`, `top_k`, `top_p` and `seed`.

        For a generator, a `file` may hold saved rollouts. `generation` then states their `temperature`, `top_k`,
        `top_p` and `min_p`.
        """
        spec = self.engine(engine, **settings)
        if self.output == "logprobs" and spec.kind == "file":
            if not (capture_kind(user_path(spec.get("path"))) or spec.get("path").endswith(".safetensors")):
                if texts is not None:
                    raise InputError("Rollouts bring their own tokens, so `texts` would not be judged. Leave them out.")
                return open_rollouts(spec, self.reference, dict(generation or {}))
            return replace(read_recorded(spec, load_logprob_capture), spec=spec)
        given = texts_of(spec) if texts is None else as_texts(texts)
        if self.output == "logprobs":
            return self._capture_logprobs(spec, engine, given, GenerationSettings.checked(generation or {}))
        if generation:
            raise InputError("`generation` is for generators, and this Lab's model is none. Leave it out.")
        self.bench.check([spec], given)
        if spec.kind == "array":
            return replace(
                given_vectors(spec, engine, given, self.output == "scores"), origin=self.bench.origin(spec), spec=spec
            )
        if probes and spec.is_live:
            return capture_with_probes(self.bench, spec, given)
        return self.bench.capture(spec, given)

    def _capture_logprobs(self, spec: EngineSpec, engine: Any, texts: list[Input], asked: GenerationSettings) -> Any:
        self.bench.refuse_stray_pairs(texts)
        self.bench.refuse_media(texts)
        texts = [text.with_prefix(self.bench.prompt or "") for text in texts]
        if spec.kind in ("array", "python"):
            values = spec.function(as_given(texts)) if spec.function else engine
            return given_logprobs(self.bench, spec, values, texts, asked.chat)
        return capture_generator(self.bench, spec, texts, asked, self.logprob_mode)

    def compare(self, capture: Any, against: Any = None, expect: str = "") -> Any:
        """Is `capture` within rounding error of the reference, or of another engine?

        The result has a `verdict` ("identical", "rounding", "inconclusive" or "defect"), a `finding` that says it in
        sentences, and a `table` with a row for each text.

        `against` is a capture, or a spec, which is then captured on the same texts. The finding also says which side
        is wrong. With `expect="identical"`, any changed bit is a defect.
        """
        check_choices("expect", [expect] if expect else [], ["identical"])
        if against is not None:
            return self._compare_engines(self.own(capture), against, bool(expect))
        if expect or not self.reference.runs:
            raise InputError("With `expect`, or without a reference, name the engine to compare `against`.")
        if isinstance(capture, Rollouts):
            return RolloutComparison(capture, judge_rollouts(capture, self.logprob_mode))
        capture = self.own(capture)
        if self.output != "logprobs":
            return vectors.compare(self.reference, capture)
        progress(f"reference: scoring the tokens of {capture.spec.subject}")
        comparison = LogprobComparison(capture, self.reference, self.logprob_mode)
        _ = comparison.findings  # the work, and any error, belongs to this call
        return comparison

    def _compare_engines(self, capture: Any, against: Any, exact: bool) -> VectorPair | LogprobPair:
        is_spec = isinstance(against, (str, dict, os.PathLike, EngineSpec))
        other = self.engine(against) if is_spec else self.own(against)
        if self.output == "logprobs":
            return generator_against(self.bench, capture, other, self.logprob_mode, exact)
        return vectors_against(self.bench, capture, other, exact)

    def diagnose(
        self,
        comparison: Any,
        prompts: Sequence[str] = (),
        checkpoints: Sequence[str] = (),
        search_minutes: float = SEARCH_MINUTES,
    ) -> Any:
        """Why does the engine differ? The result's `finding.causes` are each "confirmed" or "suspected".

        A cause is confirmed only if the reference, with that bug put in, reproduces the engine on held-out texts. A
        live embedder or a function is called again, with other texts too. `prompts` are prefixes that you suspect.
        For rollouts, `checkpoints` are older checkpoints or adapters that a side may still have held. Of two engines,
        each that differs from the reference is diagnosed. The search stops after `search_minutes`, and says so.
        """
        if checkpoints and not isinstance(comparison, RolloutComparison):
            raise InputError("`checkpoints` can be tried only for rollouts. Give an engine one with `model=` instead.")
        if prompts and self.output == "logprobs":
            raise InputError("`prompts` can be tried only for embeddings and scores. Leave them out.")
        with time_limit(search_minutes):
            return self._diagnose(comparison, prompts, checkpoints)

    def _diagnose(self, comparison: Any, prompts: Sequence[str], checkpoints: Sequence[str]) -> Any:
        if isinstance(comparison, (LogprobComparison, LogprobPair)):
            return comparison.diagnosed(self.bench)
        if isinstance(comparison, RolloutComparison):
            names = [checkpoints] if isinstance(checkpoints, (str, os.PathLike)) else checkpoints
            return comparison.diagnosed([os.fspath(name) for name in names])
        if isinstance(comparison, Diagnosis):
            return comparison
        if isinstance(comparison, VectorPair):
            wrong = [] if comparison.verdict in HEALTHY else [s for s in comparison.judged if s.verdict not in HEALTHY]
            return replace(comparison, diagnoses=[self._diagnose(side, prompts, ()) for side in wrong])
        if not isinstance(comparison, vectors.Comparison) or self.output == "logprobs":
            raise InputError("`diagnose` takes a comparison of this Lab's. Use `lab.diagnose(lab.compare(capture))`.")
        self.own(comparison.capture)
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        return (
            diagnose_live(self.bench, comparison, prompts) if comparison.spec.is_live else explain(comparison, prompts)
        )

    def replay(self, capture: Capture, **changes: Any) -> Capture:
        """The reference on the same texts, with a bug put in by hand. Compare `against` it to test that guess.

        >>> lab.compare(capture, against=lab.replay(capture, pooling="cls")).verdict

        Among the `changes` are `prompt`, `max_length`, `lower_case`, `pooling`, `normalize`, `dimensions`, `layer`,
        `attention` and `position_shift`; `lab.reference.recipe` has them all, with the model's own values.
        """
        if self.output == "logprobs":
            raise InputError("Only embeddings and scores can be replayed with changes.")
        capture = self.own(capture)
        return replace(replay(self.bench, capture.inputs, changes), probes=capture.probes)

    def own(self, capture: Any) -> Any:
        """The capture with a spec. Refuses one that says it comes from another model or prompt."""
        kind = LogprobCapture if self.output == "logprobs" else Capture
        if not isinstance(capture, kind):
            raise InputError(f"This needs a capture of {self.output}. Make one with `lab.capture(engine, texts)`.")
        if capture.spec is None:  # from `load_capture`
            name = str(capture.origin.get("subject") or "saved capture")
            capture = replace(capture, spec=EngineSpec("file", {"label": name}, name))
        self.bench.check_origin(capture)
        return capture

    def close(self) -> None:
        """End all child processes, those of other Labs too. They start again when they are needed."""
        pool.close()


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
