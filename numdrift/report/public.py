"""Results as they may be shown in public. Sentences are rendered from their marks, and data is rebuilt by name.

Whatever has neither marks nor a name that is listed here is private.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from numdrift.causes.families.tokens import USUAL_PROMPTS
from numdrift.engines.kinds import engine_named
from numdrift.engines.spec import given_prompts, marked_label, public_spec
from numdrift.inputs.texts import read_with_origin
from numdrift.protocol.inputs import as_inputs
from numdrift.records.files import bundled, plain
from numdrift.records.privacy import hosts_in, scrubbed, strings_in
from numdrift.records.public_names import (
    API_PATH,
    MODEL_KEYS,
    file_name,
    is_plain_prompt,
    model_name,
    public_setting,
)
from numdrift.records.results import COMMIT, Cause, Finding, Inputs, Result
from numdrift.records.sentences import LEFT_OUT, Public, Sentence, SentencePart, as_sentence, of_parts, say
from numdrift.report.restating import restated_cause, restated_part, restated_summary
from numdrift.report.script_facts import stand_in
from numdrift.report.summary import engine_of

# Plain text is public under these names: what numdrift's probes report of software and hardware,
MACHINE_KEYS = {"numdrift", "date", "system", "build", "server_software", "cpu", "cpu_flags", "gpu", "cuda", "driver"}
# choices that numdrift makes among its own words,
CHOICE_KEYS = {
    *("verdict", "question", "side", "shown_by", "next_notebook", "advice", "follows"),
    *("floor_dtype", "convention", "expected_convention", "logprob_mode", "score_activation"),
    *("factor", "curve", "levels", "ruled_out", "cause", "part", "failure", "problem"),
    *("backend", "request_rate", "burstiness", "outcome", "status_by_change"),
    *("covered", "conditions", "expected_from"),
}
# the names of a model's parts,
STAGE_KEYS = {"stages_out_of_bounds", "differing_weights", "largest_activation_at", "model_parts", "unseen"}
# and what a bisection has tried, which it names by public values.
TRIAL_KEYS = {"changes", "cured_by", "also_cured_by", "releases", "boundary", "skipped_releases", "changes_link"}
PLAIN_KEYS = MACHINE_KEYS | CHOICE_KEYS | STAGE_KEYS | TRIAL_KEYS

# Dicts whose keys numdrift chooses. Those of any other may be tokens, or fields of the user's file.
TABLE_KEYS = {
    *("sides", "tried", "trials", "workaround", "smallest_cases", "defaults", "not_reached"),
    *("ratio_by_pass", "ratio_by_part", "gap", "gap_of_rounding", "gap_by_convention"),
    *("wrong_by_kind", "failures_by_kind", "exercised"),
}
TABLES_OF_TABLES = {"importance"}
SETTING_KEYS = {"settings", "read_back", *MODEL_KEYS}
FILES_NAMED_AFTER_A_SPEC = ("capture", "repro")
LISTED_TEXTS = ("texts", "queries")  # parameters that name a file, or hold the texts themselves
CHECK_PARAMETERS = ("factors", "paths")
METRIC_NAME = re.compile(r"[\w.]+", re.ASCII)  # a finding of the user's own may name a metric after a text
ONE_TOKEN = re.compile(r"(^|_)(id|token)$")
SEVERAL_TOKENS = re.compile(r"(^|_)(ids|tokens)$")

# By a script's fact, the setting that it is.
SCRIPT_SETTINGS = {"engine_prompt": "prompt", "engine_revision": "revision", "environment": "env", "file": "python"}
SCRIPT_MODELS = ("model", "engine_model", "served_model", "adapter", "engine_adapter")
SCRIPT_CHOICES = ("kind", "convention", "points", "token_tables", "stage")  # our own, or parts of the model

TOKENIZER_CAUSES = {"special-tokens", "text-normalization"}


@dataclass(frozen=True)
class Include:
    """What the user has asked to share as well."""

    texts: bool = False
    errors: bool = False


NOTHING_MORE = Include()


def rendered(text: str, include: Include, hosts: Collection[str] = ()) -> Sentence:
    """What is shown keeps its marks, so that whoever gets it can share it further with less."""
    parts = []
    for part in as_sentence(text).parts:
        if part.audience == "public" or (part.audience == "texts" and include.texts):
            parts.append(part)
        elif part.audience == "errors" and include.errors:
            parts.append(part._replace(text=scrubbed(part.text, hosts)))
        elif part.text:
            parts.append(SentencePart(part.stand_in, "public"))
    return of_parts(parts)


def _is_marked(text: str) -> bool:
    return as_sentence(text).is_marked


class PublicView:
    """`result` is the public counterpart of `original`."""

    def __init__(self, original: Result, include: Include = NOTHING_MORE) -> None:
        self.original, self.include, self.inputs = original, include, original.known_inputs()
        self.hosts = hosts_in(original.parameters)
        self.unmarked: list[str] = []  # texts that were left out because nothing is known of them
        self.hides_errors = False
        self._sort_prompts()
        self._pairs = _pairs_in(original)
        self._engines: dict[str, Sentence] = {}  # public names, by the original ones
        self.result = self._result()

    def sentence(self, text: str) -> Sentence:
        if text and not _is_marked(text):
            self.unmarked.append(str(text))
        elif text and not self.include.errors:
            self.hides_errors |= any(part.audience == "errors" for part in as_sentence(text).parts)
        return rendered(text, self.include, self.hosts)

    def private_figures(self) -> list[str]:
        """Pixels cannot be cleaned. The first release drew names almost as they were typed, and recovered prefixes."""
        original = self.original
        if self.include.texts:
            return []
        if original.inputs is None:
            names = {self.inputs.model: self._model(), **self._engines}
            has_prefix = any(cause.id == "prompt" for finding in original.findings for cause in finding.causes)
            if has_prefix or any(name != shown for name, shown in names.items()):
                return original.figures
        return original.private_figures

    def _result(self) -> Result:
        original = self.original
        findings = [self._finding(finding) for finding in original.findings]  # first, since subjects hold the marks
        controls = [self._finding(finding) for finding in original.controls]
        environment, hidden = self._environment(), self.private_figures()
        figures = [path for path in original.figures if path not in hidden]
        return Result(
            original.notebook,
            parameters={key: self._setting(key, value) for key, value in original.parameters.items()},
            environment=environment,
            figures=figures,
            findings=findings,
            controls=controls,
            captions={path: self.sentence(original.captions.get(path, "")) for path in figures},
            notes=[shown for note in original.notes if (shown := self.sentence(note)) != LEFT_OUT],
            failed_engines=[self._engine(name) for name in original.failed_engines],
            private_figures=original.private_figures,
            is_case=original.is_case,
            inputs=self._inputs(),
            unused_engines=[self._engine(name) for name in original.unused_engines],
            warnings=[self.sentence(warning) for warning in original.warnings],
        )

    def _finding(self, finding: Finding) -> Finding:
        names = [name for name in finding.metrics if self.include.texts or METRIC_NAME.fullmatch(str(name))]
        metrics = self._table({name: finding.metrics[name] for name in names if name != "smallest_input"})
        if smallest := self._smallest_input(finding):
            metrics["smallest_input"] = smallest
        summary = self.sentence(finding.summary)
        if not _is_marked(finding.summary):
            summary = restated_summary(replace(finding, metrics=metrics)) or summary
        causes = [self._cause(cause) for cause in finding.causes]
        return Finding(self._subject(finding), finding.verdict, summary, finding.where, metrics, causes)

    def _cause(self, cause: Cause) -> Cause:
        detail, remedy = self.sentence(cause.detail), self.sentence(cause.remedy)
        if restated := restated_cause(cause):
            detail = detail if _is_marked(cause.detail) else restated.detail
            remedy = remedy if _is_marked(cause.remedy) else restated.remedy
        return Cause(cause.id, cause.evidence, detail, remedy)

    def _subject(self, finding: Finding) -> Sentence:
        engine, part = as_sentence(finding.subject).split_at(len(engine_of(self.original, finding)))
        if part and not _is_marked(finding.subject):
            part = say(" / {}", restated_part(part.removeprefix(" / "), finding) or self.sentence(part))
        return self._engine(engine) + self.sentence(part)

    def _engine(self, name: str) -> Sentence:
        """Engines that differ only in what is left out are told apart by a number."""
        if name in self._engines:
            return self._engines[name]
        if name in self._pairs:
            first = say(" against ").join(map(self._engine, self._pairs[name]))
        else:
            shown = self.sentence(name if _is_marked(name) else marked_label(str(name)))
            first = of_parts(part._replace(text=scrubbed(part.text, self.hosts)) for part in shown.parts)
        numbered = (say("{} #{}", first, number) for number in itertools.count(2))
        unused = (shown for shown in itertools.chain([first], numbered) if shown not in self._engines.values())
        self._engines[name] = next(unused)
        return self._engines[name]

    def _sort_prompts(self) -> None:
        """The model's own prompt is public, and so are the usual ones, unless the user typed them."""
        given = given_prompts(self.original.parameters)
        engines = self.original.environment.get("engines", {}).values()
        used = strings_in([engine.get("settings", {}).get("prompt") for engine in engines])
        self._shown_prompts = [
            prompt for prompt in (*USUAL_PROMPTS, self.inputs.prompt) if prompt and prompt not in given
        ]
        if self.include.texts:
            self._shown_prompts += given + used
        self._has_private_prompt = any(
            prompt not in self._shown_prompts and not is_plain_prompt(prompt) for prompt in given + used
        )

    def _model(self) -> str:
        is_folder = self.original.environment.get("model") and not self.inputs.commit
        return " and ".join(map(file_name if is_folder else model_name, self.inputs.model.split(" and ")))

    def _setting(self, key: str, value: Any) -> Any:
        if key == "engines":
            return [self._spec(spec) for spec in value]
        if key == "against" and value:
            return self._spec(value)
        if key in CHECK_PARAMETERS:
            return [self._check_name(name) for name in value]
        if key in LISTED_TEXTS and isinstance(value, list):
            return value if self.include.texts else LEFT_OUT
        if key == "model" and value == self.original.parameters.get("model") and self.original.environment.get("model"):
            return self._model()
        return public_setting(key, value, self._shown_prompts)

    def _check_name(self, name: str) -> str:
        """Ours may be several words. A sampler path may also be named after the user's function."""
        return restated_part(name) or public_setting("check", name)

    def _spec(self, spec: str | dict[str, Any]) -> str | dict[str, Any]:
        shown = public_spec(spec, self._shown_prompts)
        if isinstance(shown, str):
            return scrubbed(shown, self.hosts)
        return {key: scrubbed(value, self.hosts) if key == "label" else value for key, value in shown.items()}

    def _table(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: self._value(str(name), value) for name, value in values.items()}

    def _value(self, key: str, value: Any) -> Any:
        """Of the metrics or the environment. Numbers stay as they are, but for token ids."""
        if isinstance(value, dict) and (key, *value) == ("settings", "production"):  # our names of sampler paths
            return value
        if key in SETTING_KEYS:
            return self._setting(key, value)
        if key == "script":
            return {name: self._script_fact(name, fact) for name, fact in value.items()}
        if key == "versions":
            return value
        if _holds_token_ids(key, value) or (key in FILES_NAMED_AFTER_A_SPEC and value):
            return value if self.include.texts else LEFT_OUT
        if isinstance(value, (list, tuple, np.ndarray)):
            return [self._value(key, item) for item in value]
        if isinstance(value, dict):
            return self._nested_table(key, value)
        return value if value is None or isinstance(value, (Real, np.bool_)) else self._text(key, plain(value))

    def _nested_table(self, key: str, values: dict[str, Any]) -> dict[str, Any] | str:
        if key in TABLES_OF_TABLES:
            return {name: self._table(row) for name, row in values.items()}
        if key in TABLE_KEYS or self.include.texts or not values:
            return self._table(values)
        self.unmarked.append(f"the keys of `{key}`")
        return LEFT_OUT

    def _text(self, key: str, text: str) -> object:
        if key == "spec":
            kind = text.partition(":")[0]
            return kind if engine_named(kind).is_given else self._spec(str(text))
        if key in ("subject", "wrong_sides"):
            return self._engine(text)
        return text if key in PLAIN_KEYS and not isinstance(text, Sentence) else self.sentence(text)

    def _script_fact(self, key: str, value: Any) -> Any:
        """The script in issue.md is written from these, so each gets the treatment of the setting that it is."""
        if key == "texts":
            return [self._script_text(text) for text in value]
        if key in SCRIPT_MODELS:
            return value and (self._model() if value == self.inputs.model else model_name(value))
        if key == "key_variable":  # whoever runs the script must name their own
            return ""
        if key == "route":
            return value if API_PATH.fullmatch(value) else LEFT_OUT
        if key == "path":  # of a sampler
            return self._check_name(value)
        if key in SCRIPT_CHOICES:
            return value
        return self._setting(SCRIPT_SETTINGS.get(key, key), value)

    def _script_text(self, text: str | int | list[str | int]) -> object:
        """A number is a stand-in already, and a list is a pair."""
        if isinstance(text, (list, tuple)):
            return [self._script_text(side) for side in text]
        if isinstance(text, int) or self.include.texts or text in _bundled_texts():
            return text
        return text if as_sentence(text).public() == text else stand_in(text)

    def _smallest_input(self, finding: Finding) -> dict[str, Any]:
        """Token ids give a text away too. The engine's may spell a prefix or a system prompt that nobody has found."""
        smallest = finding.metrics.get("smallest_input") or {}
        if self.include.texts:
            return smallest
        prefixes = [cause.detail for cause in finding.causes if cause.id == "prompt"]
        has_private_prefix = any(rendered(detail, self.include) != detail for detail in prefixes)
        sides = set(strings_in(plain(smallest.get("text"))))
        if self._has_private_prompt or has_private_prefix or not (sides and sides <= _bundled_texts()):
            return {}
        shown = {key: smallest.get(key) for key in ("text", "reference_ids", "engine_ids")}
        is_explained = bool(finding.causes) and all(
            cause.evidence == "confirmed" and cause.id in TOKENIZER_CAUSES for cause in finding.causes
        )
        if not (is_explained or set(shown["engine_ids"] or []) <= set(shown["reference_ids"] or [])):
            shown["engine_ids"] = None
        return shown

    def _environment(self) -> dict[str, Any]:
        given = self.original.environment
        public = self._table({key: given[key] for key in given if key not in ("model", "reference", "engines", "run")})
        if model := given.get("model"):
            public["model"] = {"name": self._model(), **{key: model.get(key) for key in ("identity", "architecture")}}
        if "reference" in given:
            public["reference"] = self._table(given["reference"])
        engines = given.get("engines", {})
        return public | {"engines": {self._engine(name): self._table(setup) for name, setup in engines.items()}}

    def _inputs(self) -> Inputs:
        inputs = self.inputs
        is_typed = inputs.column == self.original.parameters.get("column")
        revision = inputs.revision if COMMIT.fullmatch(inputs.revision) else self._setting("revision", inputs.revision)
        return replace(
            inputs,
            model=self._model(),
            revision=revision,
            prompt=self._setting("prompt", inputs.prompt),
            file=file_name(inputs.file),
            column=Public(inputs.column) if is_typed else self.sentence(inputs.column),
        )


def _pairs_in(result: Result) -> dict[str, list[str]]:
    """The two engines of each pair, by the pair's name."""
    compared = [[side["subject"] for side in finding.metrics.get("sides", [])] for finding in result.findings]
    return {" against ".join(sides): sides for sides in compared if len(sides) == 2}


def _holds_token_ids(key: str, value: object) -> bool:
    """Under a key such as `tokens`, a single number is a count."""
    if isinstance(value, (list, tuple, np.ndarray)):
        return bool(SEVERAL_TOKENS.search(key))
    return value is not None and bool(ONE_TOKEN.search(key))


@functools.cache
def _bundled_texts() -> frozenset[str]:
    texts = [text for path in bundled("data").glob("*.jsonl") for text in read_with_origin(path)[0]]
    return frozenset(["", *(side for text in as_inputs(texts) for side in text.parts)])
