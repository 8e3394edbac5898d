"""What an engine declares about itself. Other code asks these questions, and never for an engine's name.

Each engine is a subclass of `Engine` with one instance, in a module of `kinds/`. It overrides what it can do.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from numdrift.engines.keys import COMMON_KEYS, Key
from numdrift.records.errors import InputError
from numdrift.records.sentences import Public, Sentence, say
from numdrift.records.wording import code

if TYPE_CHECKING:
    from numdrift.engines.bench import Bench
    from numdrift.engines.spec import EngineSpec
    from numdrift.inputs.model import Model
    from numdrift.protocol.capture import Answer, Capture, Continuation
    from numdrift.protocol.inputs import Input
    from numdrift.records.captures import LogprobCapture
    from numdrift.records.sampler_captures import SamplerCapture

Settings = Mapping[str, Any]  # as an engine reports them
Facts = dict[str, Any]  # what a script's template needs to know, as plain data
Positions = list[tuple[Any, Any]]  # an argument's value and what the engine then reports, the plainest first
DECLARED_CONVENTIONS = {"raw_logprobs": "raw", "processed_logprobs": "processed"}  # by the setting `logprobs_mode`


class Embedder(Protocol):
    """A running engine that gives vectors or scores. Like a generator, it raises `EngineError` where it cannot."""

    def embed(self, texts: list[Input], keep_caches: bool = False) -> Capture:
        """Only `vectors` and `inputs` are required. Token ids and a schedule give a diagnosis more to go on."""


class TextGenerator(Protocol):
    """A running engine that generates."""

    def describe(self) -> dict[str, Any]:
        """Its `settings` and its `environment`, and perhaps the model's `config` as it has read that."""

    def answer(self, prompts: list[Input], tokens: int = 1) -> list[Answer]:
        """Each text or conversation through the engine's own tokenizer and template. A server writes `tokens`."""

    def generate(
        self, prompts: list[list[int]], tokens: int, settings: dict[str, float], keep_caches: bool = False
    ) -> list[Continuation]:
        """So many new `tokens` after each prompt, with these sampling `settings`."""

    def score(self, sequences: list[list[int]]) -> list[list[float]]:
        """For each sequence, the logprob of every token but the first."""


class ServingGenerator(TextGenerator, Protocol):
    """That of an engine which `serves_requests`."""

    def stops_at(self, prompt: Input, token: int) -> bool | None:
        """Whether its answer ends when it is made to write this token. None if it cannot be made to."""

    def abort(self, prompt: list[int], tokens: int) -> bool:
        """Asks for so many, and gives up. Returns whether the engine was still writing then."""


@dataclass(frozen=True)
class Switch:
    """A setting that `bisect` and `remedies` may change."""

    name: str  # in the parameter `switches`
    argument: str  # in a spec
    positions: Callable[[Settings], Positions]
    reported_as: str = ""  # among the engine's settings, if not as the argument
    has_plainest: bool = True  # false where one position is as good as another, as with two backends
    may_fall_back: bool = False  # it is reported as set, also for layers on which it has no effect
    risk_for_generators: Sentence | None = None  # of the plainest position

    @property
    def setting(self) -> str:
        return self.reported_as or self.argument

    def others(self, settings: Settings) -> Positions:
        return [position for position in self.positions(settings) if position[1] != settings.get(self.setting)]

    def plainer(self, settings: Settings) -> Positions:
        """The position in which a fault is likeliest to vanish, unless the engine is there already."""
        others = self.others(settings)[:1]
        return [] if self.has_plainest and others != self.positions(settings)[:1] else others


def as_set(*values: object) -> Callable[[Settings], Positions]:
    """The positions of a switch that the engine reports as it was set."""
    return lambda _: [(value, value) for value in values]


class HookSetting(NamedTuple):
    """A change that an engine needs so that hooks on its modules fire."""

    argument: str
    value: object
    effect: Sentence


class Software:
    """A program that runs models. It may be known only as what a server has turned out to be."""

    kind = ""  # in front of the colon of a spec, and in the captures that it has made
    name = say("the engine")
    advice: Mapping[str, Sentence] = {}  # by cause: what completes "In NAME, ..."

    def steps_against(self, cause: str, settings: Settings) -> list[Sentence]:
        """What to do about a cause, for someone who has these `settings` already."""
        return [self.advice[cause]] if cause in self.advice else []


class Engine(Software):
    """As it stands here, it is an engine of which nothing is known."""

    rank = 100  # its place in lists
    colour = "#999933"  # the others are from Okabe and Ito's palette, which is safe for colour-blind readers
    described = say("an engine")  # what outputs came from, where no versions are known
    package = ""  # the distribution whose version is the engine's

    keys: dict[str, Key] = COMMON_KEYS
    required_key = ""
    passes_on_any_key = False  # to the engine, which checks it, and can tell how it has resolved it

    outputs: tuple[str, ...] = ()  # of "embeddings", "scores", "logprobs" and "filters"
    is_live = True  # it can be asked again
    is_server = False  # it runs already, at the spec's `url`
    reads_file = False  # at the spec's `path`
    is_given = False  # only Python can make its spec
    is_planted = False  # it is wrong on purpose
    is_hugging_face = False
    is_yardstick = False  # for the speed of other embedders
    has_releases = False  # the key `version` chooses one, in an environment of its own
    serves_requests = False  # it keeps a cache between them, and ends a text by itself
    can_trace = False  # its worker can put hooks on its modules

    worker = ""  # the module of `numdrift.workers` that runs the model, if numdrift starts it
    server_worker = ""  # the one that starts it as a server

    cuts_long_texts = True  # unasked
    makes_own_batches = False  # of one request, which is otherwise cut into batches by `batch_key`
    batch_key = "batch_size"
    running_keys: tuple[str, ...] = ()  # they say how it runs and not what it computes, so its name omits them
    parallel_keys: tuple[str, ...] = ()  # above 1, each splits the model over processes
    switches: tuple[Switch, ...] = ()
    decoding_advice = say(
        "turn off what only decoding uses, one at a time: CUDA graphs, speculative decoding and a quantized KV cache"
    )

    # Jinja macros for the scripts that show a defect. report/scripts/engine.jinja lists them.
    script = ""
    is_scripted_from_capture = False  # a script may start it in place of a capture that it has made
    no_top_k = 0  # the value that turns top-k off

    @property
    def is_local(self) -> bool:
        return bool(self.worker)

    @property
    def can_serve(self) -> bool:
        return bool(self.server_worker)

    @property
    def refuses_long_texts(self) -> bool:
        """At a length that is known before it starts."""
        return self.is_local and not self.cuts_long_texts

    # Names

    def name_of(self, spec: EngineSpec) -> Sentence:
        """Public, for a spec without a label."""
        return self.name

    def release_in(self, versions: Mapping[str, str]) -> str:
        return versions.get(self.package, "")

    def name_and_release(self, versions: Mapping[str, str]) -> Sentence:
        """Empty if the release is unknown."""
        release = self.release_in(versions)
        return say("{} {}", self.name, Public(release)) if release else say("")

    def build_in(self, versions: Mapping[str, str], origin: Settings) -> Sentence:
        """The very package that ran, with its version."""
        package = self.package or "torch"
        return Public(f"{package} {versions.get(package, '')}")

    # Its spec

    def check(self, options: Settings) -> None:
        """Refuse options that cannot be used together."""

    def require_files(self, spec: EngineSpec) -> None:
        """Refuse a spec that names a file which is not there."""

    def length_limit(self, spec: EngineSpec) -> int | None:
        """In tokens, if the spec has it refuse longer texts."""
        return None

    def is_asked_to_chat(self, spec: EngineSpec) -> bool:
        """Whether the spec itself says that prompts are a user's turns."""
        return False

    def config_overrides(self, spec: EngineSpec) -> dict[str, Any]:
        """The fields of the model's config that the spec changes."""
        return {}

    def coarsest_dtype(self, spec: EngineSpec) -> str:
        """Of those that it may compute in. Empty if unknown."""
        return str(spec.get("dtype", ""))

    def to_paste(self, spec: EngineSpec, settings: Settings, model: str) -> dict[str, Sentence]:
        """How a user starts it with these settings, `offline` and for `serving`."""
        return {}

    # Running it

    def embedder(self, bench: Bench, spec: EngineSpec) -> Embedder:
        raise InputError(say("A {} engine cannot be asked for vectors. Name another.", code(self.kind)))

    def generator(self, bench: Bench, spec: EngineSpec, seed: int, processed: bool, plant: bool) -> TextGenerator:
        """`processed` asks for logprobs after the filters, and `plant` for the mistakes of a control."""
        raise InputError(say("A {} engine cannot generate. Name another.", code(self.kind)))

    def read(self, bench: Bench, spec: EngineSpec, texts: list[Input]) -> Capture:
        """The vectors or scores of an engine that is not live."""
        raise InputError(say("A {} engine holds no vectors. Name another.", code(self.kind)))

    def capture(self, embedder: Embedder, texts: list[Input], with_token_ids: bool) -> Capture:
        """An engine for which token ids are extra work may leave them out, unless they are asked for."""
        return embedder.embed(texts)

    def interpreter(self, spec: EngineSpec) -> str | None:
        """The Python of its worker, where that is neither the spec's `python` nor numdrift's own."""
        return None

    def end_trial(self) -> None:
        """End whatever would carry choices from one trial of a bisection into the next."""

    def hook_settings(self, settings: Settings, in_batches: bool) -> list[HookSetting]:
        """One sequence at a time needs less: nothing is cached for it, and its tokens need not be found in a batch."""
        return []

    def filter_source(self, spec: EngineSpec) -> tuple[str, str]:
        """The path of its filters' code, if that is not installed, and a stamp that changes when the code does."""
        return "", ""

    # Reading its outputs

    def tf32_precision(self, settings: Settings) -> str | None:
        """The emulated TF32 precision whose rounding error is normal for it in float32, if any."""
        return "tf32" if settings.get("tf32") else None

    def logprob_convention(self, stated: str, settings: Settings) -> str:
        """The one that its logprobs must follow, given the one that the user has `stated`. Empty if any will do."""
        return stated or DECLARED_CONVENTIONS.get(str(settings.get("logprobs_mode")), "")

    def why_no_prompt_logprobs(self, spec: EngineSpec, settings: Settings) -> Sentence | None:
        return None

    def filter_name(self, path: str) -> Sentence:
        """The code behind one of its sampler paths."""
        return say("the filter")

    # Scripts

    def script_facts(self, spec: EngineSpec, model: Model, capture: Capture | LogprobCapture) -> Facts:
        """What its `script` needs besides the facts that every script has."""
        return {}

    def filter_facts(self, spec: EngineSpec, capture: SamplerCapture, path: str) -> Facts:
        """The same, for the script of a sampler path."""
        return {}
