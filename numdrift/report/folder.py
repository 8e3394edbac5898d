"""A report's folder: which files in it are numdrift's, which run they belong to, and its lock."""

from __future__ import annotations

import contextlib
import itertools
import json
import sys
import zipfile
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Self

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from numdrift.protocol.capture import Capture
from numdrift.records.captures import LogprobCapture, save_capture, save_logprob_capture
from numdrift.records.errors import InputError
from numdrift.records.files import digest, inside, slug, write_atomically, write_json
from numdrift.records.results import Result, is_result, load_result, results_in
from numdrift.records.sampler_captures import SamplerCapture, save_sampler_capture
from numdrift.records.sentences import Private, Sentence, say, with_marks, with_sentences

AnyCapture = Capture | LogprobCapture | SamplerCapture
MANIFEST = ".numdrift-report.json"
JOURNAL = ".numdrift-unfinished.json"
MOST_UNPACKED_BYTES = 2**32
MOST_UNPACKED_FILES = 10_000


class Journal:
    """Its file exists only while the work is unfinished, so a finished run is never resumed."""

    def __init__(self, folder: Path, work: str) -> None:
        self.path, self.work = folder / JOURNAL, work
        self.lock = FileLock(folder / ".numdrift.lock")
        self.done: list[str] = []
        self.how_to_start_afresh = say("To start afresh, delete {}.", Private(self.path, f"…/{JOURNAL}"))

    def __enter__(self) -> Self:
        try:
            self.lock.acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"Another run is writing to {self.path.parent}. Wait for it, or choose another `out`."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path.parent}: {error.strerror}. Choose another `out`.") from None
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            earlier = json.loads(self.path.read_bytes())
            self.done = list(earlier["done"]) if earlier["work"] == self.work else []
        return self

    def __exit__(self, *_: object) -> None:
        self.lock.release()

    def note_done(self, name: str) -> None:
        self.done.append(name)
        write_json(self.path, {"work": self.work, "done": self.done})

    def finish(self) -> None:
        self.path.unlink(missing_ok=True)


def claim_files(folder: Path, names: list[str]) -> None:
    """Rename any file of these names that numdrift has not written, so that it is not overwritten."""
    record, ours = folder / ".numdrift-files.json", list[str]()
    with contextlib.suppress(OSError, ValueError, TypeError):
        ours = list(json.loads(record.read_bytes()))
    for path in (folder / name for name in names if name not in ours):
        if path.is_file() and not is_result(path):
            others = (path.with_stem(f"{path.stem}.yours{number or ''}") for number in itertools.count())
            kept = path.rename(next(other for other in others if not other.exists()))
            print(f"{path} was in the report's way, and is now {kept.name}.", file=sys.stderr)
    write_json(record, [*ours, *(name for name in names if name not in ours)])


@dataclass
class Manifest:
    """What index.html shows. Earlier runs may have left other results in the folder."""

    runs: dict[str, str]  # by notebook
    problems: list[Sentence]  # why the run did not finish


@dataclass
class ShownRun:
    results: list[Result]
    problems: list[Sentence]
    others: list[str]  # notebooks whose results are from another run


def write_manifest(folder: Path, results: list[Result], problems: list[Sentence]) -> None:
    manifest = Manifest({result.notebook: _run_of(result) for result in results}, problems)
    write_json(folder / MANIFEST, with_marks(asdict(manifest)))


def shown_in(folder: Path) -> ShownRun:
    names = [path.stem for path in sorted(folder.glob("*.json")) if path.is_file() and is_result(path)]
    if not names:
        raise InputError(f"{folder} holds no numdrift result. Give the folder that a run printed as its report.")
    has_page = (folder / MANIFEST).is_file() and (folder / "index.html").is_file()
    manifest = _read_manifest(folder / MANIFEST) if has_page else _last_run(folder)
    named = [load_result(folder / f"{name}.json") for name in manifest.runs if name in names]
    results = [result for result in named if _run_of(result) == manifest.runs.get(result.notebook)]
    if not results:
        raise InputError(
            f"The results in {folder} are not from the run that its index.html shows. Run the notebooks again, or"
            " delete index.html to share those results."
        )
    others = [name for name in names if name not in {result.notebook for result in results}]
    return ShownRun(results, manifest.problems, others)


def _run_of(result: Result) -> str:
    """Empty for a result from JupyterLab or a script, and for one of the first release."""
    return str(result.environment.get("run", ""))


def _read_manifest(path: Path) -> Manifest:
    try:
        return TypeAdapter(Manifest).validate_python(with_sentences(json.loads(path.read_bytes())))
    except (AttributeError, OSError, RecursionError, ValueError):
        raise InputError(f"{path} is damaged. Delete it, and the last run in that folder is taken.") from None


def _last_run(folder: Path) -> Manifest:
    """For a folder without a page, or of a release that wrote no manifest. Without a run's id, the texts decide."""
    results = results_in(folder)
    last = results[-1]
    if _run_of(last):
        results = [result for result in results if _run_of(result) == _run_of(last)]
    else:
        results = [result for result in results if result.parameters.get("texts") == last.parameters.get("texts")]
    problems = [say("The run was stopped before its end.")] if (folder / JOURNAL).exists() else []
    return Manifest({result.notebook: _run_of(result) for result in results}, problems)


class Attachments:
    """A result's figures and scripts. One that it no longer names would pass for its own, if it stayed."""

    def __init__(self, out: Path, name: str) -> None:
        self.out, self.name, self.paths = out, name, set[str]()
        with contextlib.suppress(InputError):  # no earlier result, or a damaged one
            self.paths = self._named_in(load_result(out / f"{name}.json"))

    def _named_in(self, result: Result) -> set[str]:
        paths = [*result.figures, *(str(finding.metrics.get("repro")) for finding in result.findings)]
        own = (f"figures/{self.name}-", f"repro/{self.name}-")
        return {path for path in paths if path.startswith(own) and path.count("/") == 1}

    def keep_only_those_of(self, result: Result) -> None:
        earlier, self.paths = self.paths, self._named_in(result)
        for path in earlier - self.paths:
            with contextlib.suppress(InputError, OSError):
                inside(self.out, path).unlink()


def save_any_capture(path: Path, capture: AnyCapture) -> None:
    if isinstance(capture, LogprobCapture):
        save_logprob_capture(path, capture)
    elif isinstance(capture, SamplerCapture):
        save_sampler_capture(path, capture)
    else:
        save_capture(path, capture)


def capture_path(out: Path, name: str, subject: str) -> Path:
    return out / "captures" / f"{name}-{slug(subject)}-{digest(subject)[:6]}.safetensors"


def keep_capture(out: Path, name: str, capture: AnyCapture, subject: str) -> str:
    """Returns the path within the report. Notebooks of one run share the file of a capture that they share."""
    path = getattr(capture, "path", None)
    if not (path and path.is_relative_to(out)):
        path = capture_path(out, name, subject)
    save_any_capture(path, capture)
    return str(path.relative_to(out))


def unpack(source: Path | IO[bytes], folder: Path, suffixes: tuple[str, ...] = ("",)) -> None:
    """The zip may come from anyone. Only plain files are written, and only inside `folder`."""
    name = source if isinstance(source, Path) else "The zip"
    try:
        with zipfile.ZipFile(source) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            if len(members) > MOST_UNPACKED_FILES or sum(member.file_size for member in members) > MOST_UNPACKED_BYTES:
                raise InputError(
                    f"{name} holds more than {MOST_UNPACKED_FILES:,} files or {MOST_UNPACKED_BYTES // 2**30} GB, so it"
                    " is not a numdrift report. Ask for it again."
                )
            targets = [inside(folder, member.filename) for member in members]
            for member, target in zip(members, targets):
                if member.filename.endswith(suffixes):
                    write_atomically(target, archive.read(member))
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, NotImplementedError, RuntimeError) as error:
        raise InputError(f"{name} is not a whole zip ({error}). Download it again.") from None
