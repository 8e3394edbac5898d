"""07_logprob_parity: do logprobs agree, and why does greedy text fork?"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import pandas as pd
from pydantic import Field

from numdrift.engines.generators import LocalGenerator, ServerGenerator
from numdrift.engines.lab import origin_of
from numdrift.engines.local import LocalEngine
from numdrift.engines.reference import Reference
from numdrift.engines.saved import read_recorded
from numdrift.inputs.model import read_model
from numdrift.inputs.parameters import GeneratorParameters
from numdrift.protocol.channel import unpack_rows
from numdrift.protocol.generation import NEUTRAL
from numdrift.records import logprob_captures
from numdrift.records.errors import EngineError, InputError
from numdrift.records.logprob_captures import Generation, LogprobCapture, load_logprob_capture
from numdrift.records.spec import EngineSpec, parse_spec
from numdrift.records.wording import count, excerpt, progress
from numdrift.report import repro
from numdrift.studies.logprob_conventions import convention_note
from numdrift.studies.logprob_findings import findings_of
from numdrift.studies.logprob_judging import Aligned
from numdrift.studies.study import ENGINE_FAILURES, Study, Verdicts

ALONE = 2  # prompts that are also run one at a time
MOST_PROMPTS, SAMPLED_ROWS, SAMPLED_PROMPT = 32, 16, 3
PLANTED = {"logprob mode": "logprob-mode", "sampling": "filter-order", "unstated settings": "defaults"}


class LogprobParameters(GeneratorParameters):
    chat: bool = False
    new_tokens: int = Field(16, ge=1, le=4096)
    samples: int = Field(320, ge=SAMPLED_ROWS, le=4096)
    temperature: float = Field(1.5, ge=0.01, le=100)
    top_k: int = Field(20, ge=0)
    top_p: float = Field(0.8, gt=0, le=1)
    logprob_mode: Literal["", "raw", "tempered", "processed"] = ""


class LogprobParity(Study[LogprobParameters]):
    name = "logprob_parity"
    kinds = ("vllm", "hf", "openai")
    capture_kind = logprob_captures.KIND
    default_dtypes = ("float32", "bfloat16")

    def __init__(self, parameters: LogprobParameters) -> None:
        texts = parameters.read_texts()
        self.texts, self.prompts = texts[:MOST_PROMPTS], list[list[int]]()
        self.model = read_model(parameters.model, parameters.revision, parameters.trust_remote_code)
        super().__init__(parameters)
        self.reference = Reference(self.model.through_head(), self.model.through_head().recipe, self.out / "logs")
        self.aligned: list[Aligned] = []
        if self.specs:
            self.record_reference(self.reference)
            self.prompts = self._checked_prompts()
            if len(texts) > MOST_PROMPTS:
                self.note(f"Only the first {MOST_PROMPTS} of the {len(texts):,} texts are used as prompts.")

    def why_not(self, spec: EngineSpec) -> str:
        if not self.model.is_generator:
            return f"{self.parameters.model} is not a causal language model, so it has no logprobs."
        return super().why_not(spec)

    def _ids(self, chat: bool) -> list[list[int]] | None:
        reply = self.reference.cached("prompt_ids", texts=self.texts, chat=chat)
        return [row.tolist() for row in unpack_rows(reply.arrays)] if reply.arrays else None

    def _checked_prompts(self) -> list[list[int]]:
        prompts = self._ids(self.parameters.chat)
        if prompts is None:
            raise InputError(f"{self.parameters.model} has no chat template. Set `chat` to false.")
        room = self.reference.facts["position_limit"] - self.parameters.new_tokens - 1
        for row, ids in enumerate(prompts):
            if not 0 < len(ids) <= room:
                raise InputError(
                    f"Prompt {row} has {len(ids):,} tokens, and must have 1 to {room:,}. Change it, or lower"
                    " `new_tokens`."
                )
        return prompts

    def inputs(self) -> pd.DataFrame:
        return pd.DataFrame(
            [(len(ids), text) for ids, text in zip(self.prompts, self.texts)], columns=["tokens", "text"]
        )

    def measure(self) -> pd.DataFrame:
        """Run each engine and replay its tokens in the reference. Returns a row for each logprob."""
        self.start_over()
        self.aligned = []
        for spec in self.specs:
            try:
                capture = self._capture(spec) if spec.is_live else read_recorded(spec, load_logprob_capture)
                aligned = Aligned(spec, capture, self.reference)
                progress(f"reference: replaying the tokens of {spec.subject}")
                findings = findings_of(aligned, self.parameters.logprob_mode)
            except ENGINE_FAILURES as error:
                self.record_failure(spec, error)
                continue
            self.aligned.append(aligned)
            path = self.capture_path(spec)
            logprob_captures.save_logprob_capture(path, capture)
            self.record_setup(spec, capture.environment, capture.settings, path)
            for finding in findings:
                if finding.verdict == "defect":
                    repro.for_logprobs(self.out, self.name, finding, aligned)
                if note := convention_note(spec.subject, finding, self.parameters.logprob_mode):
                    self.note(note)
                self.record(finding)
        tables = {aligned.spec.subject: aligned.tokens for aligned in self.aligned}
        return pd.concat(tables, names=["subject", None]).droplevel(1) if tables else pd.DataFrame()

    def _capture(self, spec: EngineSpec, plant: bool = False) -> LogprobCapture:
        parameters = self.parameters
        engine: LocalGenerator | ServerGenerator
        if spec.kind == "openai":
            engine = ServerGenerator(spec, self.model.source.name, self.reference)
        else:
            local = LocalEngine(spec, self.reference.model, None, False, self.out / "logs")
            engine = LocalGenerator(local, parameters.seed, parameters.logprob_mode == "processed" and not plant, plant)
        has_template, plain = self._ids(chat=True) is not None, self._ids(chat=False) or []
        progress(f"{spec.subject}: generating from {count(len(self.prompts), 'prompt')}")
        capture = LogprobCapture(self.texts, origin=origin_of(spec, self.model), **engine.describe())

        def generate(name: str, batches: list[list[list[int]]], tokens: int, settings: dict[str, float]) -> None:
            rows = [row for batch in batches for row in engine.generate(batch, tokens, settings)]
            capture.generations[name] = Generation([ids for batch in batches for ids in batch], settings, rows)

        def optional(name: str, ask: Callable[[], Any]) -> Any:
            try:
                return ask()
            except EngineError as error:
                if spec.is_local:
                    raise
                capture.unavailable[name] = str(error)

        greedy = {**NEUTRAL, "temperature": 0}
        generate("greedy", [self.prompts], parameters.new_tokens, greedy)
        generate("alone", [[ids] for ids in self.prompts[:ALONE]], parameters.new_tokens, greedy)
        if scores := optional("prefill", lambda: engine.score(capture.generations["greedy"].sequences)):
            capture.scores = {
                "greedy": scores,
                "alone": [engine.score([ids])[0] for ids in capture.generations["alone"].sequences],
            }
        if rows := optional("plain", lambda: engine.tokenize(self.texts, chat=False)):
            capture.token_ids["plain"] = rows
        if has_template and (rows := optional("chat", lambda: engine.tokenize(self.texts[:1], chat=True))):
            capture.token_ids["chat"] = rows
        # Short openings leave many tokens likely, which is what gives the test its power.
        length = min(SAMPLED_PROMPT, *(len(ids) for ids in plain if ids))
        usable = [ids[:length] for ids in plain if ids]
        openings, tokens = (
            [[usable[row % len(usable)] for row in range(SAMPLED_ROWS)]],
            parameters.samples // SAMPLED_ROWS,
        )
        stated = {name: getattr(parameters, name) for name in ("temperature", "top_k", "top_p")}
        generate("sampled", openings, tokens, {**NEUTRAL, **stated})
        if plant or not spec.is_local or capture.settings["defaults"].keys() - {"temperature"}:
            generate("unstated", openings, tokens, {"temperature": 1.0})
            generate("stated", openings, tokens, NEUTRAL)
            generate("greedy unstated", [self.prompts], parameters.new_tokens, {"temperature": 0})
        return capture

    def run_control(self) -> Verdicts:
        """With no engine named, plant three faults in transformers' `generate`."""
        self.result.controls = []
        if self.parameters.engines or not self.specs:
            return Verdicts([], ["The planted control runs only on a language model, when no engine is named."])
        spec = parse_spec("hf:dtype=float32,label=planted control")
        findings = findings_of(Aligned(spec, self._capture(spec, plant=True), self.reference), "raw")
        for finding in findings:
            if planted := PLANTED.get(finding.subject.rpartition(" / ")[2]):
                finding.metrics["caught"] = planted in [cause.id for cause in finding.causes]
                self.result.controls.append(finding)
        self.save()
        caught = sum(finding.metrics["caught"] for finding in self.result.controls)
        return Verdicts(self.result.controls, [f"{caught} of the {len(PLANTED)} planted faults were named."])

    def forks(self) -> pd.DataFrame | Verdicts:
        """The first fork of each greedy text, with both top lists."""
        table = []
        for aligned in self.aligned:
            for fork, *_ in filter(None, aligned.forks()):
                kind = "near tie" if fork.margin <= aligned.tie_margin else "disagreement"
                lists = [self._spelt(top) for top in (fork.engine_top, fork.truth_top)]
                table.append([aligned.spec.subject, fork.row, fork.step, fork.margin, kind, *lists])
        if not table:
            return Verdicts([], ["No greedy text leaves the truth's."])
        return pd.DataFrame(table, columns=["subject", "row", "step", "margin", "kind", "engine's top", "truth's top"])

    def _spelt(self, top: list[tuple[int, float]]) -> str:
        texts = self.reference.cached("token_texts").body["texts"]
        return ", ".join(
            f"{excerpt(texts[token]) if token < len(texts) else token!r} {value:.3f}" for token, value in top
        )

    def importance(self) -> pd.DataFrame:
        names = {"engine": "{}", "transformers": "transformers' own decoding of the tokens of {}"}
        rows = {
            names[side].format(a.spec.subject): figures for a in self.aligned for side, figures in a.importance.items()
        }
        return pd.DataFrame(rows).T

    def settings(self) -> pd.DataFrame:
        return pd.DataFrame({aligned.spec.subject: aligned.capture.settings for aligned in self.aligned}, dtype=object)
