"""What can be changed about a failing engine: its own arguments, the usual switches, or what a good engine has."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from numdrift.engines.engine import Settings, Switch
from numdrift.engines.options import REMOVED, edited, marked_option
from numdrift.engines.spec import EngineSpec
from numdrift.experiments.switches import NAMES, switches_of
from numdrift.protocol.devices import why_switch_is_skipped
from numdrift.records.sentences import Public, Sentence, say

NOT_SETTINGS = ("label", "tolerance", "api_key_env", "timeout", "retries")
RELEASE = ("version", "python")  # either one chooses it
# Without its dtype an engine may round more coarsely, which would hide a fault and not cure it.
NEEDED = (*NOT_SETTINGS, *RELEASE, "dtype", "trust_remote_code", "adapter", "url", "served_model")


@dataclass(frozen=True, eq=False)
class Change:
    argument: str  # in a spec; `env.A` is a key inside another
    value: Any  # or REMOVED
    switch: Switch | None = None  # if the argument is one of the engine's usual switches
    key_variable: Any = REMOVED  # for a change of `url`: the `api_key_env` that was named for that address
    risk: Sentence | None = None  # why it is a workaround of last resort

    @property
    def setting(self) -> str:
        """By which the engine shows the change."""
        return self.switch.setting if self.switch else self.argument

    @property
    def label(self) -> Sentence:
        """Without private values, since figures show it."""
        if self.value is REMOVED:
            return say("remove {}", Public(self.argument))
        return marked_option(self.argument, self.value).public()

    def __repr__(self) -> str:
        return str(self.label)


class CandidateChanges(NamedTuple):
    """The changes that may cure an engine."""

    own: list[Change]  # to the user's arguments; these are tried first
    usual: list[Change]  # to the usual switches
    skipped: dict[str, Sentence]  # by switch, why it is not among them


def with_changes(spec: EngineSpec, changes: Sequence[Change]) -> EngineSpec:
    options = edited(spec.options, "label", REMOVED)
    for change in changes:
        if change.argument in RELEASE:
            options = {name: value for name, value in options.items() if name not in RELEASE}
        options = edited(options, change.argument, change.value)
        if change.argument == "url":  # a key goes only to its own server
            options = edited(options, "api_key_env", change.key_variable)
    return spec.with_options(options)


def _arguments(spec: EngineSpec) -> dict[str, Any]:
    """The keys inside an argument such as `hf_overrides` count one by one."""
    found: dict[str, Any] = {}
    for name, value in spec.options.items():
        if isinstance(value, dict) and value and not any("." in str(key) for key in value):
            found |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            found[name] = value
    return found


def _change(spec: EngineSpec, argument: str, value: Any) -> Change:
    switch = next((switch for switch in spec.engine.switches if switch.argument == argument), None)
    return Change(argument, value, switch)


def removals(spec: EngineSpec) -> list[Change]:
    return [_change(spec, name, REMOVED) for name in _arguments(spec) if name not in NEEDED]


def differences(bad: EngineSpec, good: EngineSpec) -> list[Change]:
    """What turns one into the other. Nothing does if they are not the same kind of engine."""
    if bad.kind != good.kind:
        return []
    own, theirs = _arguments(bad), _arguments(good)
    names = [name for name in own | theirs if own.get(name, REMOVED) != theirs.get(name, REMOVED)]
    names = [name for name in names if name not in NOT_SETTINGS]
    if set(RELEASE) <= set(names):  # setting one of the two removes the other
        names = [name for name in names if name not in RELEASE or name in theirs]
    names.sort(key=lambda name: name in ("dtype", *RELEASE))  # the dearest workarounds come last
    key_variable = theirs.get("api_key_env", REMOVED)
    return [replace(_change(bad, name, theirs.get(name, REMOVED)), key_variable=key_variable) for name in names]


def own_and_usual(spec: EngineSpec, settings: Settings, wanted: Sequence[str], generates: bool) -> CandidateChanges:
    """Remove each of the user's arguments, and put the `wanted` switches, or all, in their plainest position."""
    own = {change.argument: change for change in removals(spec)}
    usual, skipped = [], {}
    for switch in switches_of(spec, wanted or NAMES):
        if why := _why_skipped(spec, switch, settings, is_named=bool(wanted)):
            skipped[switch.name] = why
            continue
        plainest, _ = switch.plainer(settings)[0]
        change = Change(switch.argument, plainest, switch, risk=switch.risk_for_generators if generates else None)
        if switch.argument not in own:
            usual.append(change)
        elif switch.has_plainest:  # removing it would do nothing if the user wrote its default
            own[switch.argument] = change
    return CandidateChanges(_safest_first(own.values()), _safest_first(usual), skipped)


def _why_skipped(spec: EngineSpec, switch: Switch, settings: Settings, is_named: bool) -> Sentence | None:
    if not switch.plainer(settings):
        return say("nothing to turn off")
    outer, _, inner = switch.argument.partition(".")
    if inner and not isinstance(spec.get(outer, {}), dict):
        return say("your own argument sets it")
    if is_named or switch.name == "compile":  # turning compilation off costs nothing
        return None
    return Public(why_switch_is_skipped(switch.name, str(settings.get("device")))) or None


def _safest_first(changes: Iterable[Change]) -> list[Change]:
    return sorted(changes, key=lambda change: bool(change.risk))
