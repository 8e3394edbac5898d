"""The engines, one module each. Any instance of `Software` in a module of this folder is found by itself."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numdrift.engines.engine import Engine, Settings, Software
from numdrift.records.sentences import say

if TYPE_CHECKING:
    from numdrift.protocol.capture import Capture
    from numdrift.records.captures import LogprobCapture
    from numdrift.records.results import Cause


class UnknownEngine(Engine):
    """It made outputs that do not tell what made them."""

    described = say("saved vectors")


UNKNOWN = UnknownEngine()


@functools.cache
def declared() -> dict[str, Software]:
    """By kind."""
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return {value.kind: value for module in modules for value in vars(module).values() if isinstance(value, Software)}


def all_engines() -> list[Engine]:
    engines = [software for software in declared().values() if isinstance(software, Engine)]
    return sorted(engines, key=lambda engine: engine.rank)


def kinds_that(suits: Callable[[Engine], object]) -> list[str]:
    """Of the kinds that a spec can name."""
    return [engine.kind for engine in all_engines() if suits(engine) and not engine.is_given]


def engine_named(kind: object) -> Engine:
    """A stored capture or result may name an engine that is not declared here."""
    found = declared().get(str(kind))
    return found if isinstance(found, Engine) else UNKNOWN


def made_by(origin: Mapping[str, Any]) -> Engine:
    """The engine that made a capture. For one that was read from a file, that is not the engine of its spec."""
    return engine_named(origin.get("kind"))


def software_of(capture: Capture | LogprobCapture) -> Software:
    """What ran the model, as far as is known. A server may have told."""
    return declared().get(str(capture.settings.get("server"))) or made_by(capture.origin)


def with_advice(causes: list[Cause], software: Software, settings: Settings) -> list[Cause]:
    """The causes, each remedy followed by what to set in this software, unless its `settings` have that already."""
    advised = []
    for cause in causes:
        if steps := software.steps_against(cause.id, settings):
            cause = replace(cause, remedy=say("{} In {}, {}.", cause.remedy, software.name, say(", or ").join(steps)))
        advised.append(cause)
    return advised


def script_beside(module_file: str) -> str:
    """The `script` of an engine that keeps it in a .jinja file beside its module."""
    return Path(module_file).with_suffix(".jinja").read_text("utf-8")
