"""A report as a zip for an issue thread."""

from __future__ import annotations

import contextlib
import io
import json
import shlex
import tempfile
import zipfile
import zlib
from pathlib import Path

from numdrift.inputs.texts import read_texts
from numdrift.protocol.inputs import Given, Input
from numdrift.records.captures import LOGPROBS, capture_kind, load_logprob_capture, save_logprob_capture
from numdrift.records.errors import InputError
from numdrift.records.files import inside, json_text, user_path, write_atomically
from numdrift.records.results import Finding, Result
from numdrift.records.sentences import LEFT_OUT
from numdrift.records.wording import count, listing
from numdrift.report.folder import ShownRun, shown_in
from numdrift.report.issue import issue_text
from numdrift.report.public import Include, PublicView

LIMIT = 25_000_000  # GitHub's, for an attachment
ROOM = LIMIT - 500_000  # less the zip's own directory
NOUNS = {".json": "result", ".png": "figure", ".safetensors": "capture", ".ipynb": "notebook", ".py": "script"}


def _read(folder: Path, name: str) -> bytes | None:
    path = inside(folder, name)
    return path.read_bytes() if path.is_file() else None


def _script(folder: Path, finding: Finding) -> bytes | None:
    """Without the name of the key's variable: a reader who has one of that name would send it to the reporter."""
    script, variable = _read(folder, finding.metrics["repro"]), finding.metrics.get("script", {}).get("key_variable")
    return script.replace(repr(variable).encode(), b"''") if script and variable else script


def _captures(result: Result) -> list[str]:
    return [engine["capture"] for engine in result.environment.get("engines", {}).values() if engine.get("capture")]


def _users_texts(folder: Path, result: Result) -> list[Given]:
    """From the captures, or else from their file if that has not changed since they were judged."""
    given = result.parameters.get("texts")
    if not isinstance(given, str) or not given:
        return list(given or [])
    for path in [inside(folder, capture) for capture in _captures(result)]:
        with contextlib.suppress(InputError):
            return load_logprob_capture(path).texts if _holds_logprobs(path) else read_texts(path)
    with contextlib.suppress(InputError, OSError):
        if user_path(given).stat().st_ctime <= (folder / f"{result.notebook}.json").stat().st_mtime:
            return read_texts(
                given, **{key: result.parameters.get(key, "") for key in ("column", "encoding", "header")}
            )
    return []


def _record(text: Given) -> dict[str, str]:
    parts = Input.of(text).parts
    return dict(zip(("query", "document") if len(parts) == 2 else ("text",), parts))


def _holds_logprobs(path: Path) -> bool:
    return capture_kind(path) == LOGPROBS


def _capture(folder: Path, name: str, view: PublicView) -> bytes | None:
    """One of logprobs also records what the server said when it refused a request."""
    path = inside(folder, name)
    if view.include.errors or not _holds_logprobs(path):
        return _read(folder, name)
    capture = load_logprob_capture(path)
    capture.unavailable = {part: view.sentence(said) for part, said in capture.unavailable.items()}
    with tempfile.TemporaryDirectory() as scratch:
        save_logprob_capture(Path(scratch, "capture"), capture)
        return Path(scratch, "capture").read_bytes()


def _notebook(folder: Path, view: PublicView, has_problems: bool) -> bytes | None:
    """Without its outputs, if those may repeat an error message that the result leaves out."""
    content = _read(folder, f"{view.result.notebook}.ipynb")
    if not content or view.include.errors or not (has_problems or view.hides_errors or view.unmarked):
        return content
    with contextlib.suppress(ValueError, KeyError, TypeError):
        notebook = json.loads(content)
        for cell in notebook["cells"]:
            if "outputs" in cell:
                cell["outputs"] = []
        return json_text(notebook).encode(errors="backslashreplace")
    return None


def _with_texts(folder: Path, views: list[PublicView], has_problems: bool) -> dict[str, bytes | None]:
    """In the order in which they are worth their room."""
    results = [view.original for view in views]
    texts = next(filter(None, (_users_texts(folder, result) for result in results)), [])
    files: dict[str, bytes | None] = {}
    if texts:
        files["texts.jsonl"] = "".join(json.dumps(_record(text)) + "\n" for text in texts).encode()
    scripted = [finding for result in results for finding in result.findings if finding.metrics.get("repro")]
    if scripted:
        files["repro.py"] = _script(folder, scripted[0])
    files |= {finding.metrics["repro"]: _script(folder, finding) for finding in scripted}
    files |= {name: _capture(folder, name, view) for view in views for name in _captures(view.original)}
    return files | {f"{view.result.notebook}.ipynb": _notebook(folder, view, has_problems) for view in views}


def _left_out(shown: ShownRun, views: list[PublicView], include: Include) -> list[str]:
    if include.texts:
        lines = [
            "Left out: logs, HTML pages and keys. Captures, notebooks and scripts hold your texts, and the paths and"
            " URLs that you typed."
        ]
    else:
        lines = [
            "Left out: your texts and prompts, captures, notebooks, repro.py, logs, keys, host names and folders."
            " --include-texts adds the texts."
        ]
    if include.errors:
        lines.append(
            "But error messages are in, and may quote your texts or name hosts. Read issue.md before you post it."
        )
    elif shown.problems or any(view.hides_errors for view in views):
        lines.append(f"What servers, engines and exceptions said reads {LEFT_OUT}. --include-errors adds it.")
    if any(view.unmarked for view in views):
        lines.append("Left out, since they may hold anything: sentences from an earlier release or from your own code.")
    if hidden := [path for view in views for path in view.private_figures()]:
        lines.append(f"Left out, since they may show your prompt or a private setting: {listing(hidden)}.")
    if shown.others:
        lines.append(f"Left out, since they are from another run into this folder: {listing(shown.others, 11)}.")
    return lines


def _files(folder: Path, shown: ShownRun, views: list[PublicView], include: Include) -> dict[str, bytes | None]:
    """By name. None stands for one that is missing from the folder."""
    issue = issue_text(shown.results, shown.problems, include)
    files: dict[str, bytes | None] = {"issue.md": issue.encode(errors="backslashreplace")}
    for view in views:
        content = view.result.as_dict()
        if include.texts and "model" in view.original.parameters:  # analysing it again needs the folder's real path
            content["parameters"]["model"] = view.original.parameters["model"]
        files[f"{view.result.notebook}.json"] = json_text(content).encode(errors="backslashreplace")
    files |= {path: _read(folder, path) for view in views for path in view.result.figures}
    if include.texts:
        files |= _with_texts(folder, views, bool(shown.problems))
    return files


def _write_zip(target: Path, files: dict[str, bytes]) -> list[str]:
    """Returns the names of the files that had room."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            if buffer.tell() + len(zlib.compress(content)) <= ROOM:
                archive.writestr(name, content)
        names = archive.namelist()
    write_atomically(target, buffer.getvalue())
    return names


def _contents(names: list[str]) -> str:
    held: list[str] = ["issue.md"]
    for suffix, noun in NOUNS.items():
        if number := sum(name.endswith(suffix) for name in names):
            held.append(count(number, noun))
    if "texts.jsonl" in names:
        held.append("texts.jsonl")
    return listing(held, len(held))


def share(folder: Path, target: Path | None, include_texts: bool, include_errors: bool = False) -> str:
    """Write the zip. Returns what went in and what was left out, in words."""
    shown, include = shown_in(folder), Include(include_texts, include_errors)
    target = target or folder / ("share-with-texts.zip" if include_texts else "share.zip")
    if target.exists() and not zipfile.is_zipfile(target):
        raise InputError(f"{target} exists and is not a zip. Choose another name with --out.")
    views = [PublicView(result, include) for result in shown.results]
    wanted = _files(folder, shown, views, include)
    found = {name: content for name, content in wanted.items() if content is not None}
    names = _write_zip(target, found)
    lines = [f"Wrote {target} ({target.stat().st_size / 1e6:.1f} MB).", f"In: {_contents(names)}."]
    lines += _left_out(shown, views, include)
    if include_texts:
        lines.append(f"To analyse it again without the engine: numdrift run {shlex.quote(target.name)}")
    if too_large := [name for name in found if name not in names]:
        lines.append(
            f"Left out, to stay under {LIMIT // 10**6} MB: {listing(too_large)}. A run on fewer texts would fit."
        )
    if missing := [name for name in wanted if name not in found and not name.endswith(".ipynb")]:
        lines.append(f"Missing from the report's folder: {listing(missing)}.")
    return "\n".join(lines)
