"""A report as a zip for an issue thread."""

from __future__ import annotations

import io
import json
import shlex
import zipfile
import zlib
from pathlib import Path

from numdrift.records import privacy
from numdrift.records.errors import InputError
from numdrift.records.files import inside, json_text, write_atomically
from numdrift.records.results import Result, results_in
from numdrift.records.wording import count, listing
from numdrift.report import pages
from numdrift.report.public import made_public, users_texts

LIMIT = 25_000_000  # GitHub's, for an attachment
ROOM = LIMIT - 500_000  # less the zip's own directory


def _read(folder: Path, name: str) -> bytes | None:
    path = inside(folder, name)
    return path.read_bytes() if path.is_file() else None


def _with_texts(folder: Path, results: list[Result]) -> dict[str, bytes | None]:
    """In the order in which they are worth their room."""
    texts = next(filter(None, (users_texts(folder, result) for result in results)), [])
    files: dict[str, bytes | None] = (
        {"texts.jsonl": "".join(json.dumps({"text": t}) + "\n" for t in texts).encode()} if texts else {}
    )
    scripts = [
        finding.metrics["repro"] for result in results for finding in result.findings if finding.metrics.get("repro")
    ]
    files |= {"repro.py": _read(folder, scripts[0])} if scripts else {}
    engines = [engine for result in results for engine in result.environment.get("engines", {}).values()]
    files |= {name: _read(folder, name) for name in [*scripts, *(e["capture"] for e in engines if e.get("capture"))]}
    return files | {f"{result.notebook}.ipynb": _read(folder, f"{result.notebook}.ipynb") for result in results}


def share(folder: Path, target: Path | None, include_texts: bool) -> str:
    """Write the zip. Returns what went in and what was left out, in words."""
    results = results_in(folder)
    if not results:
        raise InputError(f"{folder} holds no numdrift result. Give the folder that a run printed as its report.")
    target = target or folder / ("share-with-texts.zip" if include_texts else "share.zip")
    if target.exists() and not zipfile.is_zipfile(target):
        raise InputError(f"{target} exists and is not a zip. Choose another name with --out.")
    public = [made_public(folder, result, include_texts) for result in results]
    files: dict[str, bytes | None] = {"issue.md": pages.issue_text(public, []).encode(errors="backslashreplace")}
    for original, result in zip(results, public):
        if include_texts and "model" in original.parameters:  # analysing it again needs the folder's real path
            result.parameters["model"] = original.parameters["model"]
    files |= {
        f"{result.notebook}.json": json_text(result.as_dict()).encode(errors="backslashreplace") for result in public
    }
    files |= {path: _read(folder, path) for result in public for path in result.figures}
    files |= _with_texts(folder, results) if include_texts else {}
    buffer, too_large = io.BytesIO(), []
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            if content is not None and buffer.tell() + len(zlib.compress(content)) > ROOM:
                too_large.append(name)
            elif content is not None:
                archive.writestr(name, content)
        names = archive.namelist()
    write_atomically(target, buffer.getvalue())
    groups = {"result": ".json", "figure": ".png", "capture": ".safetensors", "notebook": ".ipynb", "script": ".py"}
    held = [count(n, noun) for noun, end in groups.items() if (n := sum(name.endswith(end) for name in names))]
    lines = [
        f"Wrote {target} ({buffer.tell() / 1e6:.1f} MB).",
        f"In: {listing(['issue.md', *held, *['texts.jsonl'] * ('texts.jsonl' in names)], 9)}.",
    ]
    if include_texts:
        lines.append(
            "Left out: logs, HTML pages and keys. Captures, notebooks and scripts hold your texts, and the paths and"
            " URLs that you typed."
        )
        lines.append(f"To analyse it again without the engine: numdrift run {shlex.quote(target.name)}")
    else:
        lines.append(
            "Left out: your texts, captures, notebooks, repro.py and logs. Keys, host names, user names and folders"
            f" are replaced, and quotations of your texts read {privacy.LEFT_OUT}. --include-texts adds the texts."
        )
        if hidden := [path for result in results for path in result.private_figures]:
            lines.append(f"Left out, since they show your text: {listing(hidden)}.")
    if too_large:
        lines.append(
            f"Left out, to stay under {LIMIT // 10**6} MB: {listing(too_large)}. A run on fewer texts would fit."
        )
    if missing := [name for name, content in files.items() if content is None and not name.endswith(".ipynb")]:
        lines.append(f"Missing from the report's folder: {listing(missing)}.")
    return "\n".join(lines)
