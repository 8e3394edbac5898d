"""Findings, what was judged, and the result file that holds them for a notebook."""

from __future__ import annotations

import json
import os
import re
import textwrap
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from numdrift.records.captures import from_format_1
from numdrift.records.errors import InputError
from numdrift.records.files import write_json
from numdrift.records.sentences import LEFT_OUT, Sentence, say, with_marks, with_sentences
from numdrift.records.wording import code_span, count, excerpt, fenced, markdown

FORMAT = 2
Verdict = Literal["identical", "rounding", "defect", "inconclusive", "not-run"]
HEALTHY: tuple[Verdict, ...] = ("rounding", "identical")
LONG_NAME = 48  # characters; an engine with a longer spec is not named by it again and again
COMMIT = re.compile(r"[0-9a-f]{40}")
Evidence = Literal["confirmed", "suspected"]


@dataclass
class Cause:
    """Why an engine differs. `confirmed`: the reference with this bug put in reproduces it. `suspected`: a hint."""

    id: str
    evidence: Evidence
    detail: Sentence
    remedy: Sentence


@dataclass(repr=False)
class Finding:
    """One verdict about one engine. `str()` gives it in full sentences, with its causes and their fixes."""

    subject: Sentence
    verdict: Verdict
    summary: Sentence
    where: str | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    causes: list[Cause] = field(default_factory=list)

    @property
    def is_unjudged(self) -> bool:
        """Whether it stands for something that the user gave or asked for, which then keeps the run from passing."""
        return self.verdict == "not-run" and bool(self.metrics.get("unjudged"))

    @property
    def source_lines(self) -> list[tuple[str, str]]:
        """Each place in `metrics["source"]` with its code, where a trace has found them."""
        return list(zip(self.metrics.get("source") or [], self.metrics.get("source_code") or []))

    @property
    def prompt_diff(self) -> list[str]:
        """The smallest prompt that gets other token ids, and the lines that differ. Empty for other findings."""
        prompt, lines = self.metrics.get("smallest_prompt"), self.metrics.get("diff")
        heading = ["--- the model's files", "+++ the engine", *lines] if lines else []
        return [f"Smallest case: {excerpt(prompt, 600)}", *heading] if prompt else []

    def __repr__(self) -> str:
        causes = "".join(f", {cause.id} {cause.evidence}" for cause in self.causes)
        return f"<Finding {self.subject}: {self.verdict}{causes}>"

    def __str__(self) -> str:
        causes = [f"  Cause: {c.id} ({c.evidence}). {c.detail}\n  Fix: {c.remedy}" for c in self.causes]
        lines = [f"  Line: {place}  {text}" for place, text in self.source_lines]
        lines += [f"  {line}" for line in self.prompt_diff]
        return "\n".join([f"{self.subject}: {self.verdict}. {self.summary}", *lines, *causes])

    def _repr_markdown_(self) -> str:
        causes = [
            f"    - Cause: `{c.id}` ({c.evidence}). {markdown(c.detail)} *Fix:* {markdown(c.remedy)}"
            for c in self.causes
        ]
        lines = [f"    - Line {code_span(place)}: {code_span(text)}" for place, text in self.source_lines]
        if self.prompt_diff:
            lines.append(textwrap.indent(fenced("\n".join(self.prompt_diff), "diff"), "    "))
        first = f"- **{self.verdict}** · {markdown(self.subject)}: {markdown(self.summary)}"
        return "\n".join([first, *lines, *causes])


def unjudged(subject: Sentence, why: Sentence) -> Finding:
    """For what the user gave or asked for. A check that merely does not apply is a plain `not-run`."""
    return Finding(subject, "not-run", why, metrics={"unjudged": True})


@dataclass
class Verdicts:
    """Findings and notes, as a notebook or a terminal shows them."""

    findings: list[Finding] = field(default_factory=list)
    notes: list[Sentence] = field(default_factory=list)
    inputs: str = ""

    @property
    def _heading(self) -> list[str]:
        return [f"Inputs: {self.inputs}."] if self.inputs else []

    def _without_repeats(self) -> list[Finding]:
        """A long spec is spelt out for the first of its findings only."""
        shown, previous = [], ""
        for finding in self.findings:
            engine, _, check = finding.subject.rpartition(" / ")
            if engine == previous and len(engine) > LONG_NAME:
                shown.append(replace(finding, subject=say("as above / {}", Sentence(check))))
            else:
                shown.append(finding)
            previous = engine or finding.subject
        return shown

    def _repr_markdown_(self) -> str:
        listed = "\n".join(finding._repr_markdown_() for finding in self._without_repeats())
        return "\n\n".join([*map(markdown, self._heading), listed, *map(markdown, self.notes)])

    def __repr__(self) -> str:
        return "\n".join([*self._heading, *map(str, self._without_repeats()), *self.notes])


def remark(text: Sentence) -> Verdicts:
    """Stands in for a table that would be empty."""
    return Verdicts(notes=[text])


@dataclass
class Inputs:
    """What a notebook judged, as every summary states it."""

    model: str = ""  # empty where none was needed
    revision: str = ""  # as asked for
    commit: str = ""  # empty for a local folder
    prompt: str | None = None  # None where a notebook takes none
    source: str = ""  # of the texts: bundled, list, file, capture, rollouts or synthetic
    file: str = ""
    column: Sentence = field(default_factory=Sentence)
    encoding: str = ""  # empty for UTF-8
    texts: int | None = None  # how many were used
    texts_read: int | None = None
    probes: int = 0  # texts that numdrift added

    def phrase(self) -> str:
        return "; ".join(filter(None, [self._model(), self._prompt(), self._texts()]))

    def _model(self) -> str:
        if not self.model:
            return ""
        revisions = []
        if not self.commit.startswith(self.revision):
            revisions.append(self.revision)
        if self.commit:
            revisions.append(self.commit[:12])
        return f"model {self.model} (revision {', '.join(revisions)})" if revisions else f"model {self.model}"

    def _prompt(self) -> str:
        if self.prompt is None:
            return ""
        if self.prompt == LEFT_OUT:
            return f"prompt {LEFT_OUT}"
        return f'prompt "{excerpt(self.prompt, 200)}"' if self.prompt else "no prompt"

    def _texts(self) -> str:
        if not self.source:
            return ""
        if self.source == "rollouts":
            return "saved rollouts"
        places = {"file": f" from {self.file}", "list": " given as a list", "capture": " held by the captures"}
        parts = [self._amount() + places.get(self.source, "")]
        if self.column.isdecimal() or self.column == LEFT_OUT:
            parts.append(f"column {self.column}")
        elif self.column:
            parts.append(f'column "{excerpt(self.column)}"')
        if self.encoding:
            parts.append(f"read as {self.encoding}")
        if self.probes:
            parts.append(f"and {count(self.probes, 'probe text')}")
        return ", ".join(parts)

    def _amount(self) -> str:
        noun = f"{self.source} text" if self.source in ("bundled", "synthetic") else "text"
        if self.texts_read is None or self.texts == self.texts_read:
            return f"{noun}s" if self.texts is None else str(count(self.texts, noun))
        used = "the first" if self.texts is None else f"{self.texts:,}"
        return f"{used} of {count(self.texts_read, noun)}"


@dataclass
class Result:
    """What one notebook found: the content of a report's `<notebook>.json`."""

    notebook: str
    parameters: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
    figures: list[str] = field(default_factory=list)  # relative to the report's folder
    findings: list[Finding] = field(default_factory=list)
    controls: list[Finding] = field(default_factory=list)  # about faults that the notebook planted itself
    captions: dict[str, Sentence] = field(default_factory=dict)  # by figure
    notes: list[Sentence] = field(default_factory=list)
    failed_engines: list[str] = field(default_factory=list)  # named by the user, and could not run
    private_figures: list[str] = field(default_factory=list)  # those that show the user's own text
    is_case: bool = False  # a case study, which never affects `--check`
    inputs: Inputs | None = None  # None in results of the first release
    unused_engines: list[str] = field(default_factory=list)  # named by the user, and of no use to this notebook
    warnings: list[Sentence] = field(default_factory=list)  # those of the notes that need attention

    def known_inputs(self) -> Inputs:
        """The inputs, or as much of them as an older result tells."""
        if self.inputs or self.is_case:
            return self.inputs or Inputs()
        given, identity = self.parameters, str(self.environment.get("model", {}).get("identity"))
        texts = given.get("texts")
        if not (self.environment.get("model") or self.notebook == "endpoint_profile"):
            return Inputs()
        counts = {f.metrics["texts"] - f.metrics.get("probe_texts", 0) for f in self.findings if "texts" in f.metrics}
        if isinstance(texts, list):
            source = "list"
        elif texts:
            source = "file"
        else:
            source = "bundled" if counts else ""
        return Inputs(
            model=str(given.get("model", "")),
            revision=str(given.get("revision", "")),
            commit=identity if COMMIT.fullmatch(identity) else "",
            prompt=given.get("prompt") or None,
            source=source,
            file=texts if isinstance(texts, str) else "",
            column=Sentence(str(given.get("column", ""))),
            texts=counts.pop() if len(counts) == 1 else None,
        )

    def as_dict(self) -> dict[str, Any]:
        return with_marks({"format": FORMAT, **asdict(self)})

    def save(self, folder: Path) -> Path:
        path = folder / f"{self.notebook}.json"
        write_json(path, self.as_dict())
        return path


def load_result(path: str | os.PathLike[str]) -> Result:
    """Open a report's `<notebook>.json`."""
    try:
        content = json.loads(Path(path).read_bytes())
        if content["format"] <= FORMAT:
            result = TypeAdapter(Result).validate_python(with_sentences(content))
            if content["format"] == 1:
                _split_pairs(result)
            return result
    except (OSError, KeyError, RecursionError, TypeError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"{path} is not a whole numdrift result ({reason}). Run the notebook again.") from None
    raise InputError(f"{path} has format {content['format']}, newer than this numdrift reads. Upgrade numdrift.")


def _split_pairs(result: Result) -> None:
    """Format 1 held a query and its document as one string."""
    for name in ("texts", "queries"):
        if isinstance(listed := result.parameters.get(name), list):
            result.parameters[name] = [from_format_1(item) for item in listed]
    for finding in result.findings + result.controls:
        smallest = finding.metrics.get("smallest_input")
        if isinstance(smallest, dict) and "text" in smallest:
            smallest["text"] = from_format_1(smallest["text"])


def is_result(path: Path) -> bool:
    """By its first bytes, so that a damaged result still counts as one."""
    with path.open("rb") as file:
        start = file.read(200)
    return bool(re.match(rb'\s*{\s*"format": ?\d+,\s*"notebook": ?"%s"' % re.escape(os.fsencode(path.stem)), start))


def results_in(folder: Path) -> list[Result]:
    """A report's results, oldest first. Other JSON files in the folder are not ours."""
    paths = sorted(folder.glob("*.json"), key=lambda path: path.lstat().st_mtime_ns)
    return [load_result(path) for path in paths if path.is_file() and is_result(path)]


def exit_status(findings: Collection[Finding], check: bool, could_not_run: bool) -> int:
    verdicts = {finding.verdict for finding in findings}
    if check and "defect" in verdicts:
        return 1
    is_open = "inconclusive" in verdicts or verdicts <= {"not-run"} or any(finding.is_unjudged for finding in findings)
    return 2 if could_not_run or (check and is_open) else 0
