"""Engine specs, `KIND[:key=value,...]` or a dict with `kind`, and what an engine is called."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from numdrift.engines.engine import Engine
from numdrift.engines.keys import OWN_KEYS
from numdrift.engines.kinds import engine_named, kinds_that
from numdrift.engines.options import (
    REMOVED,
    checked_options,
    flattened,
    marked_option,
    marked_value,
    parse_options,
    readable,
    split_items,
)
from numdrift.records.errors import InputError, suggestion
from numdrift.records.privacy import URL, scrubbed
from numdrift.records.public_names import is_plain_prompt, model_name, public_setting
from numdrift.records.sentences import LEFT_OUT, Private, Public, Sentence, say

PLAIN_WORDS = re.compile(r"[a-z0-9]+([ _-][a-z0-9]+){0,4}")
# Of the options that a name holds besides those that tell it from others: how many, and how many characters of each.
MOST_NAMED_OPTIONS = 2
LONGEST_NAMED_OPTION = 32


@dataclass(frozen=True)
class EngineSpec:
    kind: str
    options: dict[str, Any] = field(default_factory=dict)
    subject: Sentence = field(default_factory=Sentence)  # of its findings: the label, or the spec as written
    function: Callable[[list[Any]], Any] | None = None  # the engine, if the user gave a function
    values: Any = field(default=None, compare=False, repr=False)  # or its outputs, if they gave an array
    # What tells it from the engines that it is shown with: some of its options, or else a number.
    telling: tuple[str, ...] = field(default=(), compare=False)
    number: int = field(default=1, compare=False)

    def get(self, key: str, default: Any = None) -> Any:
        return self.options.get(key, default)

    @property
    def engine(self) -> Engine:
        return engine_named(self.kind)

    @property
    def is_live(self) -> bool:
        return self.engine.is_live

    @property
    def is_local(self) -> bool:
        return self.engine.is_local

    @property
    def arguments(self) -> dict[str, Any]:
        """The options that are passed on to the engine."""
        return {key: value for key, value in self.options.items() if key not in OWN_KEYS}

    @property
    def written(self) -> Sentence:
        """The whole spec, as `--engine` takes it."""
        return say("{}:{}", Public(self.kind), self._written(self.options)) if self.options else Public(self.kind)

    def _written(self, options: dict[str, Any]) -> Sentence:
        return say(",").join(self._marked(key, marked_option(key, value)) for key, value in flattened(options).items())

    def _marked(self, key: str, item: Sentence) -> Sentence:
        """A label is marked by what it holds, and not as a setting."""
        if key != "label":
            return item
        public = self._label.public()
        return Public(item) if public == self._label else Private(item, f"label={readable(public)}")

    @property
    def _label(self) -> Sentence:
        return marked_label(self.get("label"), [match[2] for match in URL.finditer(self.get("url", ""))])

    @property
    def name(self) -> Sentence:
        """Short and public, for prose and figures: "vLLM", "vLLM 0.8.5 (float32)", "transformers (pooling=max)"."""
        name, options = self._stem, flattened(self.options)
        details: list[Sentence] = []
        for key in self.telling:
            if key not in options:
                continue
            if key == "version" and name == self.engine.name:
                name = say("{} {}", name, Public(options[key]))
            elif key == "dtype":
                details.insert(0, Public(options[key]))
            else:
                details.append(marked_option(key, options[key]))
        details += self._departures()
        if details:
            name = say("{} ({})", name, say(", ").join(details))
        if self.number > 1:
            name = say("{} ({})", name, self.number)
        return name.public()

    def _departures(self) -> list[Sentence]:
        """The other options with which it is no longer the plain engine, so that a defect is not blamed on that."""
        if self.get("label") or not self.is_local:
            return []
        keys = [key for key in self.options if key in (*self.arguments, "model", "revision", "prompt")]
        shown = []
        for key in keys:
            if key in ("dtype", *self.telling, *self.engine.running_keys):
                continue
            option = marked_option(key, self.options[key])
            is_brief = option.public() == option and len(option) <= LONGEST_NAMED_OPTION
            shown.append(option if is_brief else say("{}=…", Public(key)))
        return [*shown[:MOST_NAMED_OPTIONS], say("…")] if len(shown) > MOST_NAMED_OPTIONS else shown

    @property
    def capitalized_name(self) -> Sentence:
        """For the start of a sentence. A program's name keeps its spelling."""
        return self.name.capitalize() if self.name.startswith("the ") else self.name

    @property
    def _stem(self) -> Sentence:
        return self._label.public() if self.get("label") else self.engine.name_of(self)

    def changed(self, **options: Any) -> EngineSpec:
        """The same engine with these settings changed. Its subject and its name tell them."""
        before = flattened(self.options)
        differing = [key for key, value in flattened(options).items() if before.get(key, REMOVED) != value]
        spec = replace(self, options=self.options | options, telling=tuple(dict.fromkeys([*self.telling, *differing])))
        if "label" in self.options:
            subject = say("{} ({})", self.subject, spec._written(options))
        elif options.keys() & self.options.keys():
            subject = spec.written
        elif self.options:
            subject = say("{},{}", self.subject, spec._written(options))
        else:
            subject = say("{}:{}", self.subject, spec._written(options))
        return replace(spec, subject=subject)

    def with_options(self, options: dict[str, Any]) -> EngineSpec:
        """The same engine with just these options. Its subject is the whole spec, and its name tells the changes."""
        spec = replace(self, options=options)
        telling = tuple(dict.fromkeys([*self.telling, *_differing([self, spec])]))
        return replace(spec, subject=spec.written, telling=telling)

    def numbered(self, number: int) -> EngineSpec:
        """One of several engines that would have the same subject."""
        return replace(self, subject=say("{} ({})", self.subject, number), number=number)

    def labelled(self, label: str) -> EngineSpec:
        spec = replace(self, options=self.options | {"label": label}, telling=(), number=1)
        return replace(spec, subject=spec._label)


def labelled_spec(kind: str, label: str, **options: Any) -> EngineSpec:
    """For outputs that no spec of the user's names."""
    return EngineSpec(kind, options).labelled(label)


def parse_spec(spec: str | dict[str, Any]) -> EngineSpec:
    if isinstance(spec, dict):
        engine = _engine_of(str(spec.get("kind", "")))
        options = checked_options(engine, [(str(key), value) for key, value in spec.items() if key != "kind"])
    else:
        kind, _, text = str(spec).partition(":")
        engine = _engine_of(kind)
        options = parse_options(engine, text)
    parsed = EngineSpec(engine.kind, options)
    if options.get("label"):
        return parsed.labelled(options["label"])
    return replace(parsed, subject=_as_typed(spec.strip(), options) if isinstance(spec, str) else parsed.written)


def _engine_of(name: str) -> Engine:
    kind, known = name.strip().lower(), kinds_that(lambda engine: True)
    if kind in known:
        return engine_named(kind)
    word = re.split(r"[^\w-]", kind)[0]  # what follows may hold a secret
    problem = f"A colon must follow `{word}`." if word in known else f"Unknown engine kind `{word}`."
    hint = "" if word in known else f" {suggestion(word, known)}"
    raise InputError(
        f"{problem}{hint} A spec is KIND:key=value,key=value, such as `vllm:dtype=bfloat16`, `file:path=vectors.npy`"
        " or `openai:url=http://127.0.0.1:8000/v1`."
    )


def _as_typed(text: str, options: dict[str, Any]) -> Sentence:
    """The text of a spec, with each value marked by what it was read as."""
    kind, colon, rest = text.partition(":")
    items: list[Sentence] = []
    for item in split_items(rest):
        key, equals, written = item.partition("=")
        if equals:
            value: Any = options
            for name in key.strip().split("."):
                value = value[name] if isinstance(value, dict) else value
            items.append(say("{}={}", Public(key), marked_value(key.strip(), value, written)))
        else:
            items.append(Public(item))  # only spaces
    return Public(kind + colon) + say(",").join(items)


def marked_label(label: str, hosts: Collection[str] = ()) -> Sentence:
    """A label is what its author chose to be shown. But an earlier run's subject may serve as one, and be a spec."""
    if isinstance(label, Sentence):
        return label
    public = scrubbed(_public_subject(label), hosts)
    return Public(label) if public == label else Private(label, public)


def told_apart(specs: Sequence[EngineSpec], ignoring: Collection[str] = ()) -> list[EngineSpec]:
    """The specs, each named with only what tells it from the others. `ignoring` are keys that make no difference."""
    named = []
    for spec in specs:
        namesakes = [other for other in specs if other._stem == spec._stem]
        named.append(
            replace(spec, telling=tuple(key for key in _differing(namesakes) if key not in ignoring), number=1)
        )
    # Engines may differ only in what is private, or be the same engine twice.
    bearers: dict[str, list[object]] = {}
    for index, (given, spec) in enumerate(zip(specs, named)):
        identity = (spec.kind, {key: value for key, value in spec.options.items() if key not in ignoring}, given.number)
        earlier = bearers.setdefault(spec.name, [])
        if identity not in earlier:
            earlier.append(identity)
        named[index] = replace(spec, number=earlier.index(identity) + 1)
    return named


def short_names(specs: Sequence[EngineSpec], ignoring: Collection[str] = ()) -> list[Sentence]:
    return [spec.name for spec in told_apart(specs, ignoring)]


def _differing(specs: Sequence[EngineSpec]) -> list[str]:
    """The keys in which not all agree."""
    options = [flattened(spec.options) for spec in specs]
    keys = dict.fromkeys(key for own in options for key in own if key != "label")
    return [key for key in keys if any(own.get(key, REMOVED) != options[0].get(key, REMOVED) for own in options)]


def with_unique_subjects(specs: list[EngineSpec]) -> list[EngineSpec]:
    """And with unique names."""
    unique: dict[str, EngineSpec] = {}
    for given in specs:
        spec = given
        while spec.subject in unique:
            spec = given.numbered(spec.number + 1)
        unique[spec.subject] = spec
    return told_apart(list(unique.values()))


# Specs as they are stored in results and captures, where they are plain text


def named_specs(parameters: dict[str, Any]) -> list[EngineSpec]:
    """The engines in a notebook's stored parameters, and the one that they are compared against."""
    specs = []
    for engine in filter(None, [*parameters.get("engines", []), parameters.get("against")]):
        with contextlib.suppress(InputError):
            specs.append(parse_spec(engine))
    return specs


def given_prompts(parameters: dict[str, Any]) -> list[str]:
    """The prompts that the user wrote, but for the plain ones."""
    prompts = [parameters.get("prompt", ""), *parameters.get("try_prompts", []), parameters.get("query_prompt", "")]
    prompts += [spec.get("prompt", "") for spec in named_specs(parameters)]
    return [prompt for prompt in prompts if not is_plain_prompt(prompt)]


def public_spec(spec: str | dict[str, Any], prompts: Collection[str] = ()) -> str | dict[str, Any]:
    """As it was written, if nothing in it is private. Of the prompts, the plain ones and `prompts` are shown."""
    try:
        parsed = parse_spec(spec)
    except InputError:
        return LEFT_OUT
    options = public_setting("", parsed.options, prompts)
    if parsed.get("label"):
        options["label"] = str(parsed.subject.public())
    if options == parsed.options:
        return spec
    if isinstance(spec, dict):
        return {"kind": parsed.kind, **options}
    return f"{parsed.kind}:{','.join(f'{key}={readable(value)}' for key, value in flattened(options).items())}"


def _public_subject(subject: str) -> str:
    """For a subject without marks: a label or a spec, a number among twins, what was checked: `hf (2) / slot`."""
    kind, colon, _ = subject.partition(":")
    if not (colon and kind.strip().lower() in kinds_that(lambda engine: True)):
        return subject
    head, *parts = subject.split(" / ")
    if "prompt=" in subject:  # it may hold a slash itself, so only plain words at the end are taken for parts
        while not all(map(PLAIN_WORDS.fullmatch, parts)):
            head += f" / {parts.pop(0)}"
    twin = "".join(re.findall(r"(?: \((?:\d+|\w+=\w+)\))+$", head))
    shown = str(public_spec(head.removesuffix(twin)))
    if shown == LEFT_OUT:
        shown = f"{kind}:{LEFT_OUT}"
    return " / ".join([shown + twin, *map(_public_part, parts)])


def _public_part(part: str) -> str:
    if PLAIN_WORDS.fullmatch(part):
        return part
    return LEFT_OUT if " " in part else model_name(part)
