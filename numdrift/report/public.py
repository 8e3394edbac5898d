"""Results as they may be shown in public: built anew, field by field, from what is known to be safe."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, replace
from typing import Any

from numdrift.causes.catalogue import CATALOGUE
from numdrift.causes.tokens import USUAL_PROMPTS
from numdrift.inputs.texts import read_with_origin
from numdrift.protocol.inputs import as_inputs
from numdrift.records.files import bundled
from numdrift.records.own_words import WORD, in_own_words
from numdrift.records.privacy import BARE_HOST, URL, hosts_in, scrubbed, strings_in
from numdrift.records.public_names import (
    API_PATH,
    FILE_KEYS,
    MODEL_KEYS,
    file_name,
    given_prompts,
    is_plain_prompt,
    model_name,
    public_setting,
    public_spec,
    public_subject,
)
from numdrift.records.results import COMMIT, Cause, Finding, Inputs, Result
from numdrift.records.sentences import LEFT_OUT
from numdrift.records.spec import named_specs
from numdrift.records.wording import excerpt
from numdrift.report.script_facts import stand_in
from numdrift.report.sentences import QUOTATION, Sentences

# What numdrift's own probes report of software and hardware.
HARDWARE_KEYS = ("cpu", "cpu_flags", "gpu", "cuda", "driver")
MACHINE_KEYS = ("numdrift", "date", "versions", "system", "build", "server_software", *HARDWARE_KEYS)
# Names of a model's parts.
STAGE_METRICS = ("stages_out_of_bounds", "differing_weights", "largest_activation_at", "model_parts")
# What a bisection has tried. It builds these names from public values.
TRIAL_METRICS = ("changes", "cured_by", "also_cured_by", "releases", "boundary", "skipped_releases", "changes_link")
STAGE = re.compile(r"\b(?:layers?|embeddings)\.[\w./]*\w")
SCRIPT_SETTINGS = {"engine_prompt": "prompt", "engine_revision": "revision", "environment": "env"}
SCRIPT_SETTINGS |= {"file": "python", "path": "part"}  # a file, and the name of a sampler path
MADE_IN_PYTHON = ("array", "python", "replay")  # kinds of engine that no spec can name
LISTED_TEXTS = ("texts", "queries")  # a file, or the texts themselves
TOKEN_KEY, TOKENS_KEY = re.compile(r"(^|_)(id|token)$"), re.compile(r"(^|_)(ids|tokens)$")  # one id; a list of them
IN_THE_TOKENIZER = {"special-tokens", "text-normalization"}
COLUMN = re.compile(r"\w{1,40}(, \w{1,40})?")  # anything longer may be a text that was taken for a header


@dataclass(frozen=True)
class Include:
    """What the user has asked to share as well."""

    texts: bool = False
    errors: bool = False


def _strings_in(stored: object) -> list[str]:
    """Of an input as a result holds it."""
    return [str(side) for side in stored] if isinstance(stored, (list, tuple)) else [str(stored)]


@functools.cache
def _bundled_texts() -> frozenset[str]:
    texts = [text for path in bundled("data").glob("*.jsonl") for text in read_with_origin(path)[0]]
    return frozenset(["", *(side for text in as_inputs(texts) for side in text.strings)])


def _holds_token_ids(key: str, value: Any) -> bool:
    """Under a key such as `tokens`, a single number is a count."""
    if isinstance(value, (list, tuple)):
        return bool(TOKENS_KEY.search(key))
    return value is not None and bool(TOKEN_KEY.search(key))


class PublicView:
    """`result` is the public counterpart of `original`."""

    def __init__(self, original: Result, include: Include = Include()) -> None:
        self.original, self.include, self.inputs = original, include, original.known_inputs()
        self.specs = named_specs(original.parameters)
        self.hosts = hosts_in(original.parameters)
        self._sort_prompts()
        self.subjects = self._subjects()
        self.sentences = Sentences(self._names(), self.hosts, include.errors)
        self.result = self._result()

    def _sort_prompts(self) -> None:
        """The model's own prompt is public, and so are the usual ones, unless the user typed them.

        Any other is private, whether it was typed, used by an engine, or recovered from an engine's outputs.
        """
        original = self.original
        given = given_prompts(original.parameters)
        engines = original.environment.get("engines", {}).values()
        used = [prompt for engine in engines if isinstance(prompt := engine.get("settings", {}).get("prompt"), str)]
        known = [prompt for prompt in (*USUAL_PROMPTS, self.inputs.prompt) if prompt and prompt not in given]
        self.shown_prompts = known + (given + used if self.include.texts else [])
        self.private_prompts = [p for p in given + used if p not in self.shown_prompts and not is_plain_prompt(p)]
        causes = [cause for finding in original.findings for cause in finding.causes if cause.id == "prompt"]
        quoted = [match[0][1:-1] for cause in causes for match in QUOTATION.finditer(cause.detail)]
        self.recovered_prompts = [prompt for prompt in quoted if not (prompt in given or self._may_quote(prompt))]
        self.private_prompts += self.recovered_prompts

    def _subjects(self) -> dict[str, str]:
        """Engines that differ only in what is left out are told apart by a number."""
        original, public = self.original, dict[str, str]()
        subjects = [finding.subject for finding in (*original.findings, *original.controls)]
        compared = [[side["subject"] for side in f.metrics.get("sides", [])] for f in original.findings]
        pairs, sides = {" against ".join(pair): pair for pair in compared}, [side for pair in compared for side in pair]
        for subject in dict.fromkeys([*sides, *original.environment.get("engines", {}), *subjects]):
            engine = next((known for known in reversed(public) if subject.startswith(f"{known} / ")), None)
            shown = first = scrubbed(public_subject(subject, self.shown_prompts), self.hosts)
            if pair := pairs.get(subject):
                shown = first = " against ".join(public[side] for side in pair)
            elif engine:
                shown = first = f"{public[engine]} / {shown.split(' / ', engine.count(' / ') + 1)[-1]}"
            twins = 1
            while shown in public.values():
                twins += 1
                shown = f"{first} #{twins}"
            public[subject] = shown
        return public

    def _names(self) -> dict[str, str]:
        """Every name that the result's sentences may hold, with its public form."""
        original = self.original
        findings = [*original.findings, *original.controls]
        parts = [
            [finding.where, *(finding.metrics.get(key) for key in STAGE_METRICS + TRIAL_METRICS)]
            for finding in findings
        ]
        parts += [STAGE.findall(finding.summary) for finding in findings if original.notebook == "layer_trace"]
        machines = [original.environment.get("reference", {}), *original.environment.get("engines", {}).values()]
        names = {name: name for name in strings_in([parts, [m.get(key) for m in machines for key in MACHINE_KEYS]])}
        for values in (original.parameters, *(spec.options for spec in self.specs)):
            for key in (*FILE_KEYS, *MODEL_KEYS):
                if not (key in LISTED_TEXTS and isinstance(values.get(key), list)):
                    names |= {name: self._setting(key, name) for name in strings_in(values.get(key))}
        names |= {self.inputs.model: self._model(), self.inputs.file: file_name(self.inputs.file)}
        names |= {
            spec.subject: scrubbed(public_subject(spec.subject, self.shown_prompts), self.hosts) for spec in self.specs
        }
        return names | self.subjects

    def _model(self) -> str:
        is_folder = self.original.environment.get("model") and not self.inputs.commit
        return " and ".join(map(file_name if is_folder else model_name, self.inputs.model.split(" and ")))

    def _setting(self, key: str, value: Any) -> Any:
        if key == "engines":
            return [self._spec(spec) for spec in value]
        if key == "against" and value:
            return self._spec(value)
        if key in LISTED_TEXTS and isinstance(value, list):
            return value if self.include.texts else LEFT_OUT
        if key == "model" and value == self.original.parameters.get("model") and self.original.environment.get("model"):
            return self._model()
        return public_setting(key, value, self.shown_prompts)

    def _spec(self, spec: Any) -> Any:
        shown = public_spec(spec, self.shown_prompts)
        if isinstance(shown, str):
            return scrubbed(shown, self.hosts)
        return {key: scrubbed(value, self.hosts) if key == "label" else value for key, value in shown.items()}

    def _may_quote(self, quoted: str) -> bool:
        is_shown = any(quoted == excerpt(prompt, 120) for prompt in self.shown_prompts)
        return self.include.texts or is_shown or is_plain_prompt(quoted)

    def sentence(self, text: str, is_failure: bool = False) -> str:
        return self.sentences.public(text, is_failure, self._may_quote)

    def _cause(self, cause: Cause) -> Cause:
        detail, remedy = self.sentence(cause.detail), self.sentence(cause.remedy)
        if remedy == LEFT_OUT and cause.id in CATALOGUE:  # an earlier release used other words
            remedy = CATALOGUE[cause.id].remedy
        return Cause(cause.id, cause.evidence, detail, remedy)

    def _measure(self, key: str, value: Any) -> Any:
        """Numbers stay as they are, but for token ids. Any text, a key too, must be in numdrift's own words."""
        if key in ("name", *MACHINE_KEYS) or key in STAGE_METRICS + TRIAL_METRICS:
            return value
        if key in ("settings", "read_back", *MODEL_KEYS):
            return self._setting(key, value)
        if key == "script":
            return {name: self._script_fact(name, item) for name, item in value.items()}
        if key == "spec":
            kind = value.partition(":")[0]
            return kind if kind in MADE_IN_PYTHON else self._spec(value)
        if key in ("subject", "wrong_sides") and isinstance(value, str) and value in self.subjects:
            return self.subjects[value]
        if isinstance(value, dict):
            return self._measures(value)
        if _holds_token_ids(key, value) and not self.include.texts:
            return LEFT_OUT
        if isinstance(value, (list, tuple)):
            return [self._measure(key, item) for item in value]
        if key in ("capture", "repro") and value:  # these files are named after the spec as it was typed
            return value if self.include.texts else LEFT_OUT
        return self.sentence(value, key == "ended_early") if isinstance(value, str) else value

    def _measures(self, values: dict[Any, Any]) -> dict[Any, Any]:
        return {name: self._measure(str(name), value) for name, value in values.items() if self._may_name(str(name))}

    def _may_name(self, key: str) -> bool:
        """A key may be a field of the user's file, or a token."""
        return self.include.texts or self.sentences.names.get(key) == key or in_own_words(key.replace("_", " "))

    def _script_fact(self, key: str, value: Any) -> Any:
        """The script in issue.md is written from these, so each gets the treatment of the setting that it is."""
        if key == "texts":
            return [self._script_fact(key, t) if isinstance(t, list) else self._script_text(t) for t in value]
        if key in ("model", "engine_model", "served_model", "adapter", "engine_adapter"):
            return value and (self.sentences.names.get(value) or model_name(value))
        if key == "key_variable":  # whoever runs the script must name their own
            return ""
        if key == "route":
            return value if API_PATH.fullmatch(value) else LEFT_OUT
        if key in ("points", "token_tables", "stage"):  # names of a model's parts
            return value
        return self._setting(SCRIPT_SETTINGS.get(key, key), value)

    def _script_text(self, text: str | int) -> str | int:
        return text if isinstance(text, int) or self.include.texts or text in _bundled_texts() else stand_in(text)

    def _smallest_input(self, finding: Finding) -> dict[str, Any]:
        """Token ids give a text away too. The engine's may spell a prefix or a system prompt that nobody has found."""
        smallest = finding.metrics.get("smallest_input") or {}
        if self.include.texts:
            return smallest
        if self.private_prompts or not set(_strings_in(smallest.get("text"))) <= _bundled_texts():
            return {}
        shown = {key: smallest.get(key) for key in ("text", "reference_ids", "engine_ids")}
        is_explained = bool(finding.causes) and all(
            cause.evidence == "confirmed" and cause.id in IN_THE_TOKENIZER for cause in finding.causes
        )
        if not (is_explained or set(shown["engine_ids"] or []) <= set(shown["reference_ids"] or [])):
            shown["engine_ids"] = None
        return shown

    def _finding(self, finding: Finding) -> Finding:
        metrics = self._measures({key: value for key, value in finding.metrics.items() if key != "smallest_input"})
        if smallest := self._smallest_input(finding):
            metrics["smallest_input"] = smallest
        summary = self.sentence(finding.summary, finding.verdict == "not-run")
        if metrics.get("warning", "") not in summary:  # it followed outside text
            summary += f" {metrics['warning']}"
        causes = [self._cause(cause) for cause in finding.causes]
        return Finding(self.subjects[finding.subject], finding.verdict, summary, finding.where, metrics, causes)

    def _environment(self) -> dict[str, Any]:
        given = self.original.environment
        public = {
            key: self._measure(key, value) for key, value in given.items() if key not in ("engines", "model", "run")
        }
        if model := given.get("model"):
            facts = {key: model.get(key) for key in ("identity", "architecture")}
            public["model"] = {"name": self._model(), **facts}
        engines = given.get("engines", {})
        return public | {
            "engines": {self.subjects[subject]: self._measure("", engines[subject]) for subject in engines}
        }

    def _inputs(self) -> Inputs:
        inputs = self.inputs
        is_guess = any("as the header" in note for note in self.original.notes) and not in_own_words(inputs.column)
        is_named = COLUMN.fullmatch(inputs.column) and not is_guess
        is_named = is_named or inputs.column == self.original.parameters.get("column")
        return replace(
            inputs,
            model=self._model(),
            revision=inputs.revision
            if COMMIT.fullmatch(inputs.revision)
            else self._setting("revision", inputs.revision),
            prompt=self._setting("prompt", inputs.prompt),
            file=file_name(inputs.file),
            column=inputs.column if is_named or self.include.texts or not inputs.column else LEFT_OUT,
        )

    def private_figures(self) -> list[str]:
        """Pixels cannot be cleaned. The first release drew names almost as they were typed, and recovered prefixes."""
        original = self.original
        drawn = {self.inputs.model: self._model(), **self.subjects} if original.inputs is None else {}
        shows_more = any(
            set(WORD.findall(scrubbed(name))) - set(WORD.findall(shown)) or BARE_HOST.search(URL.sub("", name))
            for name, shown in drawn.items()
        )
        shows_more = shows_more or (original.inputs is None and bool(self.recovered_prompts))
        return [] if self.include.texts else original.figures if shows_more else original.private_figures

    def _result(self) -> Result:
        original, hidden = self.original, self.private_figures()
        figures = [path for path in original.figures if path not in hidden]

        def named(subjects: list[str]) -> list[str]:
            return [self.subjects.get(subject, LEFT_OUT) for subject in subjects]

        return Result(
            original.notebook,
            {key: self._setting(key, value) for key, value in original.parameters.items()},
            self._environment(),
            figures,
            [self._finding(finding) for finding in original.findings],
            [self._finding(finding) for finding in original.controls],
            # A caption is its figure's title, and so tells no more than the figure.
            {path: scrubbed(original.captions.get(path, ""), self.hosts) for path in figures},
            [self.sentence(note) for note in original.notes],
            named(original.failed_engines),
            original.private_figures,
            original.is_case,
            self._inputs(),
            named(original.unused_engines),
            [self.sentence(warning) for warning in original.warnings],
        )


def public_problems(problems: list[str], views: list[PublicView], include: Include = Include()) -> list[str]:
    """Why a run did not finish."""
    names = {name: shown for view in views for name, shown in view.sentences.names.items()}
    sentences = Sentences(names, {host for view in views for host in view.hosts}, include.errors)
    return [sentences.public(problem, is_failure=True) for problem in problems]
