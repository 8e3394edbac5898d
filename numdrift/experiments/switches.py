"""An engine with one of its switches changed, and how to see that the change took effect."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from numdrift.engines.engine import Settings, Switch
from numdrift.engines.kinds import all_engines, made_by
from numdrift.engines.options import REMOVED, edited
from numdrift.engines.spec import EngineSpec
from numdrift.protocol.capture import Capture
from numdrift.protocol.devices import why_switch_is_skipped
from numdrift.records.errors import EngineError
from numdrift.records.public_names import marked_setting
from numdrift.records.sentences import Public, Sentence, say
from numdrift.records.wording import code

NAMES = tuple(dict.fromkeys(switch.name for engine in all_engines() for switch in engine.switches))
ABOUT_SPEED = ("dtype", "head", "max_num_seqs", "compile", "batch_invariant")  # what `remedies` tries unasked


def switches_of(spec: EngineSpec, names: Sequence[str]) -> list[Switch]:
    return [switch for switch in spec.engine.switches if switch.name in names]


@dataclass(frozen=True)
class Variant:
    spec: EngineSpec
    expected: dict[str, Any]  # settings that the engine must report
    skipped: Sentence = field(default_factory=Sentence)  # why it is not tried, if so
    is_yardstick: bool = False  # not the user's engine
    is_optional: bool = True  # false for a release that the user named

    @property
    def subject(self) -> Sentence:
        return self.spec.subject


def variants(spec: EngineSpec, settings: Settings, wanted: Sequence[str], releases: Sequence[str]) -> Iterator[Variant]:
    """Each differs from the user's engine in one switch. Those that need no new process come first."""
    settings = {"compiled": not settings.get("enforce_eager"), **settings}
    order = (*ABOUT_SPEED, *NAMES)
    for switch in sorted(switches_of(spec, wanted or ABOUT_SPEED), key=lambda switch: order.index(switch.name)):
        key = switch.argument.partition(".")[0]
        for value, reported in switch.others(settings):
            changed = spec.changed(**{key: edited(spec.options, switch.argument, value)[key]})
            skipped = _why_skipped(switch, settings, is_turned_on_unasked=bool(reported and not wanted))
            yield Variant(changed, {switch.setting: reported}, skipped)
            if skipped:  # the reason holds for its other positions too
                break
    for name in wanted:
        if not any(switch.others(settings) for switch in switches_of(spec, [name])):
            yield _not_tried(spec, name, say("this engine has no other position for that switch."))
    if spec.engine.has_releases:
        in_any_interpreter = replace(spec, options=edited(spec.options, "python", REMOVED))
        for version in releases:
            yield Variant(in_any_interpreter.changed(version=version), {"version": version}, is_optional=False)
    elif releases:
        yield _not_tried(spec, "releases", say("`releases` are those of vLLM, and this is another engine."))


def _why_skipped(switch: Switch, settings: Settings, is_turned_on_unasked: bool) -> Sentence:
    if switch.name == "head" and not settings.get("head_dtype"):
        return say("this release has no `head_dtype`.")
    if is_turned_on_unasked and (reason := why_switch_is_skipped(switch.name, str(settings.get("device")))):
        return say("{}. Name {} in `switches` to have it tried.", Public(reason), code(switch.name))
    return Sentence()


def _not_tried(spec: EngineSpec, name: str, why: Sentence) -> Variant:
    return Variant(replace(spec, subject=say("{} / {}", spec.subject, Public(name))), {}, why)


def read_back(capture: Capture, expected: dict[str, Any]) -> dict[str, Any]:
    """What the engine reports for each switch. Refuses one that did not take effect."""
    found: dict[str, Any] = {name: capture.settings.get(name) for name in expected}
    if "version" in expected:
        release = made_by(capture.origin).release_in(capture.environment["versions"]).partition("+")[0]
        is_repackaged = release.startswith(f"{expected['version']}.post")
        found["version"] = expected["version"] if is_repackaged else release
    if "max_num_seqs" in expected and capture.schedule is not None:  # by the steps that it really took
        found["max_num_seqs"] = max(found["max_num_seqs"] or 0, int(np.bincount(capture.schedule[:, 0]).max()))
    for name, value in expected.items():
        if name == "batch_invariant" and found[name] is None:
            raise EngineError(
                say("vLLM's workers could not be asked whether the switch took effect. See the engine's log.")
            )
        if found[name] != value:
            reported, wanted = (marked_setting(name, str(each)) for each in (found[name], value))
            raise EngineError(
                say("the switch had no effect. The engine reports {} = {}, not {}.", Public(name), reported, wanted)
            )
    return found
