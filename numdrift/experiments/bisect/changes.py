"""What can be changed about a failing engine: its own arguments, the usual switches, or what a good engine has."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from numdrift.experiments.switches import NAMES, SWITCHES, switches_of
from numdrift.protocol.devices import why_switch_is_skipped
from numdrift.records.public_names import public_setting
from numdrift.records.spec import REMOVED, EngineSpec, edited

NOT_SETTINGS = ("label", "tolerance", "api_key_env", "timeout", "retries")
RELEASE = ("version", "python")  # either one chooses it
# Without its dtype an engine may round more coarsely, which would hide a fault and not cure it.
NEEDED = (*NOT_SETTINGS, *RELEASE, "dtype", "trust_remote_code", "adapter", "url", "served_model")
UNCHUNKED = (
    "vLLM warns that a generator may crash or give wrong outputs without chunked prefill, so check that engine with"
    " `logprob_parity` before you use it."
)


@dataclass(frozen=True, eq=False)
class Change:
    argument: str  # in a spec; `env.A` is a key inside another
    value: Any
    setting: str  # by which the engine shows the change
    key_variable: Any = REMOVED  # for a change of `url`: the `api_key_env` that was named for that address
    risk: str = ""  # why it is a workaround of last resort

    @property
    def label(self) -> str:
        """Without private values, since figures and issue.md show it."""
        if self.value is REMOVED:
            return f"remove {self.argument}"
        outer, _, inner = self.argument.partition(".")
        value = public_setting(outer, {inner: self.value})[inner] if inner else public_setting(outer, self.value)
        return f"{self.argument}={value if isinstance(value, str) else json.dumps(value, default=str)}"

    def __repr__(self) -> str:
        return self.label


def with_changes(spec: EngineSpec, changes: Sequence[Change]) -> EngineSpec:
    options = edited(spec.options, "label", REMOVED)
    for change in changes:
        for rival in RELEASE if change.argument in RELEASE else ():
            options = edited(options, rival, REMOVED)
        options = edited(options, change.argument, change.value)
        if change.argument == "url":  # a key goes only to its own server
            options = edited(options, "api_key_env", change.key_variable)
    changed = replace(spec, options=options)
    return replace(changed, subject=changed.written)


def _arguments(spec: EngineSpec) -> dict[str, Any]:
    """The keys inside an argument such as `hf_overrides` count one by one."""
    found: dict[str, Any] = {}
    for name, value in spec.options.items():
        is_split = isinstance(value, dict) and value and not any("." in str(key) for key in value)
        found |= {f"{name}.{key}": item for key, item in value.items()} if is_split else {name: value}
    return found


def _change(argument: str, value: Any) -> Change:
    setting = next((switch.setting for switch in SWITCHES if switch.argument == argument), argument)
    return Change(argument, value, setting)


def removals(spec: EngineSpec) -> list[Change]:
    return [_change(name, REMOVED) for name in _arguments(spec) if name not in NEEDED]


def differences(bad: EngineSpec, good: EngineSpec) -> list[Change]:
    """What turns one into the other. None if they are not the same kind of engine."""
    own, theirs = _arguments(bad), _arguments(good)
    names = [name for name in {**own, **theirs} if own.get(name, REMOVED) != theirs.get(name, REMOVED)]
    names = [name for name in names if name not in NOT_SETTINGS] if bad.kind == good.kind else []
    if set(RELEASE) <= set(names):
        names = [name for name in names if name not in RELEASE or name in theirs]
    names.sort(key=lambda name: name in ("dtype", *RELEASE))  # the dearest workarounds
    key_variable = theirs.get("api_key_env", REMOVED)
    return [replace(_change(name, theirs.get(name, REMOVED)), key_variable=key_variable) for name in names]


def own_and_usual(
    spec: EngineSpec, settings: dict[str, Any], wanted: Sequence[str], generates: bool
) -> tuple[list[Change], list[Change], dict[str, str]]:
    """Changes to the user's arguments, changes to the usual switches, and by switch why it is not tried."""
    own, usual, skipped = {change.argument: change for change in removals(spec)}, [], {}
    for switch in switches_of(spec, wanted or NAMES):
        outer, positions = spec.get(switch.argument.partition(".")[0], {}), switch.plainer(settings)
        reason = "" if wanted else why_switch_is_skipped(switch.name, str(settings.get("device")))
        if not positions:
            skipped[switch.name] = "nothing to turn off"
        elif "." in switch.argument and not isinstance(outer, dict):
            skipped[switch.name] = "your own argument sets it"
        elif reason and switch.name != "compile":  # turning it off costs nothing
            skipped[switch.name] = reason
        elif switch.argument in own and switch.has_plainest:  # its default may be what the user wrote
            own[switch.argument] = _change(switch.argument, positions[0][0])
        elif switch.argument not in own:
            usual.append(_change(switch.argument, positions[0][0]))
    return _safest_first(own.values(), generates), _safest_first(usual, generates), skipped


def _safest_first(changes: Iterable[Change], generates: bool) -> list[Change]:
    marked = [
        replace(change, risk=UNCHUNKED)
        if generates and (change.argument, change.value) == ("enable_chunked_prefill", False)
        else change
        for change in changes
    ]
    return sorted(marked, key=lambda change: bool(change.risk))
