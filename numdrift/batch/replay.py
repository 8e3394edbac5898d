"""Analyse a shared report again from its captures, without the engines."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from numdrift.records.errors import InputError
from numdrift.records.files import digest, inside
from numdrift.records.inputs import COMMIT
from numdrift.records.results import Result, results_in
from numdrift.report.archives import unpack

# Only these come from the zip. Others could run code (`engines`, `trust_remote_code`) or name files of this machine.
SAFE_PARAMETERS = ("model", "revision", "prompt", "prompt_name", "truncate", "try_prompts", "seed", "logprob_mode")
NEED_NO_ENGINE = ("embedding_parity", "triage", "sampler_paths", "logprob_parity")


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
    kept = {name: result.parameters[name] for name in SAFE_PARAMETERS if name in result.parameters}
    if COMMIT.fullmatch(commit := str(result.environment.get("model", {}).get("identity"))):
        kept["revision"] = commit  # the branch may have moved since
    return {**kept, "engines": engines, **({} if result.notebook == "sampler_paths" else {"texts": engines[0]["path"]})}


def replay_parameters(source: Path, out: Path, wanted: list[str]) -> dict[str, dict[str, Any]]:
    """By notebook, the parameters that analyse the captures of a zip or a report's folder."""
    folder = source.absolute()
    if not source.is_dir():
        if not source.is_file():
            raise InputError(f"{source} does not exist. Check the path.")
        folder = out / "received" / digest(source.name, source.stat().st_size, source.stat().st_mtime_ns)[:8]
        unpack(source, folder, (".json", ".safetensors"))
    found = {r.notebook: values for r in results_in(folder) if (values := _parameters(folder, r))}
    embeddings = next((values for name, values in found.items() if name not in NEED_NO_ENGINE[2:]), None)
    names = wanted or [name for name in found if name in NEED_NO_ENGINE] or ["triage"]
    chosen = {name: found.get(name) or (embeddings if name in NEED_NO_ENGINE[:2] else None) for name in names}
    if missing := [name for name, values in chosen.items() if not values]:
        raise InputError(
            f"{source} holds no captures for {missing[0]}. Ask for a zip made with `numdrift share DIR"
            " --include-texts`."
        )
    return {name: values for name, values in chosen.items() if values}
