"""Analyse a shared report again from its captures, without the engines."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from numdrift.notebook.definitions import find_notebooks
from numdrift.notebook.parameters import SearchParameters
from numdrift.records import sampler_captures
from numdrift.records.captures import capture_kind
from numdrift.records.errors import InputError
from numdrift.records.files import digest, inside
from numdrift.records.results import COMMIT, Result, results_in
from numdrift.report.folder import unpack

# Only these come from the zip. Others could run code (`engines`, `trust_remote_code`) or name files of this machine.
SAFE_PARAMETERS = ("model", "revision", "prompt", "prompt_name", "truncate", "try_prompts", "seed", "logprob_mode")
OF_PAIRS = ("reference", "expect")


def is_report(name: str) -> bool:
    return name.lower().endswith(".zip") or (Path(name).is_dir() and bool(results_in(Path(name))))


def _parameters(folder: Path, result: Result) -> dict[str, Any] | None:
    engines = [
        {"kind": "file", "path": str(path), "label": subject}
        | ({"tolerance": engine["tolerance"]} if engine.get("tolerance") else {})
        for subject, engine in result.environment.get("engines", {}).items()
        if (path := inside(folder, str(engine.get("capture") or "none"))).is_file()
    ]
    if not engines:
        return None
    kept = {name: result.parameters[name] for name in SAFE_PARAMETERS + OF_PAIRS if name in result.parameters}
    baselines = {finding.metrics["sides"][1]["subject"] for finding in result.findings if "sides" in finding.metrics}
    if result.parameters.get("against") and engines[1:]:
        kept["against"] = next((engine for engine in engines if engine["label"] in baselines), "")
        engines = [engine for engine in engines if engine is not kept["against"]]
    if COMMIT.fullmatch(commit := str(result.environment.get("model", {}).get("identity"))):
        kept["revision"] = commit  # the branch may have moved since
    if capture_kind(Path(engines[0]["path"])) != sampler_captures.KIND:  # that holds logits, and no texts
        kept["texts"] = engines[0]["path"]
    return {**kept, "engines": engines}


def replay_parameters(source: Path, out: Path, wanted: list[str]) -> dict[str, dict[str, Any]]:
    """By notebook, the parameters that analyse the captures of a zip or a report's folder."""
    folder = source.absolute()
    if not source.is_dir():
        if not source.is_file():
            raise InputError(f"{source} does not exist. Check the path.")
        folder = out / "received" / digest(source.name, source.stat().st_size, source.stat().st_mtime_ns)[:8]
        unpack(source, folder, (".json", ".safetensors"))
    found = {r.notebook: values for r in results_in(folder) if (values := _parameters(folder, r))}
    able = {name: _notebooks_for(Path(values["engines"][0]["path"])) for name, values in found.items()}
    own = {name: values for name, values in found.items() if name in able[name]}
    # Captures of another notebook, or of a script, go to the first notebook that can analyse them.
    names = wanted or list(own) or [notebooks[0] for notebooks in able.values() if notebooks][:1] or ["triage"]
    chosen = {}
    for name in names:
        values = own.get(name) or next((found[maker] for maker in found if name in able[maker]), None)
        if values is None:
            raise InputError(
                f"{source} holds no captures for {name}. Ask for a zip made with `numdrift share DIR --include-texts`."
            )
        chosen[name] = values
    return chosen


def _notebooks_for(capture: Path) -> list[str]:
    """Those that can analyse it without the engine: first one that looks inside, then one that looks for a cause."""
    able = [notebook for notebook in find_notebooks([]) if notebook.can_analyse(capture)]
    able.sort(key=lambda notebook: (not notebook.looks_inside, not issubclass(notebook.parameters, SearchParameters)))
    return [notebook.name for notebook in able]
