"""A folder of findings, figures and captures. It is written as they come, so that a later failure loses nothing."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import numdrift
from numdrift.compare.measurement import Measurement, with_warning
from numdrift.engines.reference import Reference
from numdrift.engines.spec import EngineSpec, parse_spec
from numdrift.experiments.control import Control
from numdrift.inputs.guard import Guard
from numdrift.lab import AnyEngine
from numdrift.protocol.capture import Capture
from numdrift.records.errors import ENGINE_FAILURES, InputError
from numdrift.records.files import RUN_VARIABLE, bundled, digest, output_folder, write_atomically
from numdrift.records.progress import progress
from numdrift.records.results import COMMIT, Finding, Inputs, Result, Verdicts, results_in, unjudged
from numdrift.records.sentences import Private, Public, Sentence, UserText, as_sentence, said_by, say
from numdrift.records.wording import excerpt, listing
from numdrift.report import pages
from numdrift.report.folder import AnyCapture, Attachments, claim_files, keep_capture, save_any_capture
from numdrift.report.repro import script_for

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from numdrift.figures.style import Picture

NOT_REACHED = say("The run has not reached this engine. Run it again, to its end.")
UNFINISHED = say("The run was stopped before these checks ended, or is still going on. Run it again, to its end.")


class Report:
    """Findings and figures in the folder `out`, with index.html to read and issue.md to post.

    >>> report = Report("out")
    >>> report.add(lab.diagnose(comparison))

    The findings go into `<name>.json`, so reports with different names can share a folder. Each is about one model.
    """

    def __init__(self, out: str | os.PathLike[str] = "", name: str = "report") -> None:
        self.name, self.out = _checked_name(name), output_folder(os.fspath(out))
        today, run = datetime.now(UTC).date().isoformat(), os.environ.get(RUN_VARIABLE, "")
        environment = {"numdrift": numdrift.__version__, "date": today, "engines": {}, "run": run}
        self.result = Result(name, environment=environment, inputs=Inputs())
        self.writes_pages = True  # in a batch run the runner writes them, for all notebooks together
        self.failures_count = True  # false if the engines are a notebook's defaults, which nobody asked for
        self.guard: Guard | None = None  # of the live kernel whose notebook this report belongs to
        self._reference: Reference | None = None
        self._findings: dict[str, Finding] = {}
        self._notes: dict[str, list[Sentence]] = {}  # by topic, which is a finding's subject if they belong to it
        self._warnings: dict[str, list[Sentence]] = {}
        self._added_under: dict[Sentence, list[str]] = {}  # the subjects of each `trying` block
        self._block: list[str] = []
        self._awaited: list[Sentence] = []  # engines that have no finding yet
        self._unfinished: list[Sentence] = []  # blocks that have begun and not ended
        self._topics: set[str] = set()  # of the remarks that cells have drawn from the results
        self._attachments = Attachments(self.out, name)

    def expect(self, engines: Iterable[AnyEngine]) -> None:
        """The report does not pass before each of `engines` has a finding."""
        self._awaited = [_subject_of(engine) for engine in engines]

    def add(self, *values: Measurement | Finding) -> None:
        """Add comparisons, diagnoses or bare findings. One with the same subject as an earlier one replaces it.

        Its capture is kept too, and a defect gets a script that shows it without numdrift.
        """
        for value in values:
            if isinstance(value, Finding):
                self._adopt(value)
                self._add_finding(_with_private_metrics(value))
            elif isinstance(value, Measurement):
                self._add_value(value, keeps_capture=True)
            else:
                raise InputError("`add` takes a comparison, a diagnosis or a finding. Use `lab.compare(capture)`.")
        self.save()

    def _add_value(self, value: Measurement, keeps_capture: bool, step: Sentence | None = None) -> list[Finding]:
        self._adopt(value, value.findings, value.by_engine)
        if value.reference:
            self.use(value.reference)
        self._reach(value.spec.subject)
        self._count_texts(value)
        is_kept = keeps_capture and value.keeps_capture
        if value.is_pair:
            for side in (value.capture, value.against):
                self._add_engine(side.spec.subject, side.spec.name, side, side if is_kept else None)
            self._add_engine(value.subject, value.name, value, None)
        else:
            self._add_engine(value.subject, value.name, value, value.capture if is_kept else None)
        warnings = list(value.warnings)
        suffix = say(" / {}", step) if step else Sentence()
        findings = [self._with_script(value, finding, finding.subject + suffix, warnings) for finding in value.findings]
        for finding in findings:
            self._add_finding(finding)
        self._notes[findings[0].subject], self._warnings[findings[0].subject] = value.notes, warnings
        if not value.could_run:
            self._note_failure(value.subject)
        return findings

    def _adopt(self, *values: object) -> None:
        if self.guard:
            self.guard.adopt(*values)

    def _reach(self, engine: str) -> None:
        self._awaited = [subject for subject in self._awaited if subject != engine]

    def _add_engine(
        self, subject: str, name: Sentence, source: Measurement | Capture, capture: AnyCapture | None
    ) -> None:
        engine = {**source.environment, "settings": source.settings, "spec": str(source.spec.written), "name": name}
        if capture is not None:
            path = keep_capture(self.out, self.name, capture, subject)
            engine |= {"capture": path, "tolerance": source.spec.get("tolerance")}
        self.result.environment["engines"][subject] = engine

    def _count_texts(self, value: Measurement) -> None:
        inputs, texts = self.result.known_inputs(), getattr(value.capture, "inputs", None)
        probes = max(finding.metrics.get("probe_texts", 0) for finding in value.findings)
        if texts and not inputs.source:  # a notebook has said where its texts come from
            inputs = replace(inputs, source="list", texts=len(texts) - getattr(value.capture, "probes", 0))
        self.result.inputs = replace(inputs, probes=max(inputs.probes, probes))

    def _with_script(
        self, value: Measurement, finding: Finding, subject: Sentence, warnings: list[Sentence]
    ) -> Finding:
        try:
            script = script_for(value, finding) if finding.verdict == "defect" else None
        except ENGINE_FAILURES as error:  # a script may need the reference again, and the defect stands without it
            script = None
            warnings.append(say("No script could be written for {}: {}", subject, said_by(error)))
        if script is None:
            return replace(finding, subject=subject)
        name = f"repro/{self.name}-{digest(subject)[:6]}.py"
        write_atomically(self.out / name, script.text)
        return replace(finding, subject=subject, metrics={**finding.metrics, **script.metrics, "repro": name})

    def _add_finding(self, finding: Finding) -> None:
        earlier = self._findings.get(finding.subject)
        if not earlier or earlier.verdict != finding.verdict:
            reason = f". {excerpt(finding.summary, 1000)}" if finding.verdict == "not-run" else ""
            progress(f"{finding.subject}: {finding.verdict}{reason}")
        self._reach(finding.subject)
        warning = self._reference.model.warning if self._reference else Sentence()
        self._findings[finding.subject] = with_warning(finding, warning)
        self._block.append(finding.subject)

    def use(self, reference: Reference) -> None:
        """State the model and the reference that the findings are about."""
        model, known = reference.model, self.result.environment.get("model")
        if known and known["identity"] != model.identity:
            raise InputError(f"This report is about {known['name']}. Start one with another `name` for another model.")
        if known:
            return
        self._reference, source = reference, model.source
        prompt = reference.recipe.prompt if reference.recipe.output != "logits" else None
        if not self.result.parameters:  # enough to analyse the captures again
            self.result.parameters = {"model": source.name, "revision": source.revision or "", "prompt": prompt or ""}
        name = self.result.parameters.get("model", source.name)
        self.result.environment["model"] = {
            "name": name,
            "identity": model.identity,
            "architecture": model.architecture,
        }
        if reference.runs:
            self.result.environment["reference"] = reference.facts["environment"]
        commit = model.identity if COMMIT.fullmatch(model.identity) else ""
        self.result.inputs = replace(
            self.result.known_inputs(), model=source.name, revision=source.revision or "", commit=commit, prompt=prompt
        )
        if reference.why_on_cpu:
            self.note(reference.why_on_cpu)

    @contextlib.contextmanager
    def trying(self, engine: AnyEngine, part: str = "", optional: bool = False) -> Iterator[None]:
        """A block that measures `engine`. If the engine fails, that becomes a `not-run` finding, and the code goes on.

        What the block added when it last ran is dropped first. Until it ends, the report says that it has not, so an
        interrupted run never passes. `part` tells two blocks of one engine apart. The failure of an `optional` engine
        does not make the run incomplete.
        """
        subject = say("{} / {}", _subject_of(engine), as_sentence(part)) if part else _subject_of(engine)
        self._forget(subject)
        self._block = self._added_under[subject] = []
        self._unfinished = [*(other for other in self._unfinished if other != subject), subject]
        self._reach(_subject_of(engine))
        try:
            self.save()
            with self.guard.measuring(subject) if self.guard else contextlib.nullcontext():
                yield
        except ENGINE_FAILURES as error:
            why = say("{}: {}", say("Not measured") if optional else say("Could not run"), said_by(error))
            rest = self._rest_of(subject)
            self._add_finding(unjudged(rest, why) if self._block and not optional else Finding(rest, "not-run", why))
            if not optional:
                self._note_failure(subject)
            self._unfinished.remove(subject)
        else:
            self._unfinished.remove(subject)
        finally:
            self._block = []
            self.save()

    def _rest_of(self, subject: Sentence) -> Sentence:
        """The subject for what a block has not done."""
        return say("{} / remaining checks", subject) if self._added_under[subject] else subject

    def _forget(self, subject: Sentence) -> None:
        """With a block's verdicts go the figures and remarks, which may have been drawn from them."""
        dropped = self._added_under.get(subject, [])
        if not all(map(self._could_not_run, dropped)):
            self.result.captions, self.result.private_figures = {}, []
            dropped = [*dropped, *self._topics]
        for earlier in dropped:
            for kept in (self._findings, self._notes, self._warnings):
                kept.pop(earlier, None)
        self.result.environment["engines"].pop(subject, None)
        self.result.failed_engines = [name for name in self.result.failed_engines if name != subject]

    def _note_failure(self, subject: str) -> None:
        if self.failures_count and subject not in self.result.failed_engines:
            self.result.failed_engines.append(subject)

    def add_control(self, control: Control) -> Control | None:
        """Keep what a planted fault showed, and display it if it ran. It says nothing about the user's engines."""
        if control.findings:
            self._adopt(control, control.values)
        self.result.controls = list(control.findings)
        self.save()
        return control if control.findings else None

    def note(self, *texts: str, topic: str = "") -> None:
        """Add remarks. Those on a `topic` replace the earlier ones on it, so that a cell can run again.

        Those that you write yourself stay out of issue.md and of what is shared.
        """
        self._remark(self._notes, texts, topic)

    def warn(self, *texts: str, topic: str = "") -> None:
        """Like `note`, for remarks that need attention."""
        self._remark(self._warnings, texts, topic)

    def _remark(self, by_topic: dict[str, list[Sentence]], texts: Iterable[str], topic: str) -> None:
        if topic:
            self._topics.add(topic)
            by_topic[topic] = []
        by_topic.setdefault(topic, []).extend(map(as_sentence, texts))
        self.save()

    def show(self, name: str, figure: Figure) -> Picture | None:
        """Add a matplotlib figure, and display it. It replaces an earlier one of that name, even if it is empty."""
        from numdrift.figures import style  # matplotlib is slow to import

        path = f"figures/{self.name}-{_checked_name(name)}.png"
        self.result.private_figures = [other for other in self.result.private_figures if other != path]
        if not figure:
            self.result.captions.pop(path, None)
            self.save()
            return None
        self._adopt(figure)
        if isinstance(figure, style.Chart):
            if failed := self._not_run():
                names = [Public(style.shortened(subject, 70)) for subject in failed]
                figure.add_remark(say("Not run: {}", listing(names)))
            caption, is_private = figure.caption, figure.is_private
        else:  # the user has drawn it, and it may show anything
            caption, is_private = UserText(figure.get_label() or name), True
        picture = style.Picture(figure)
        write_atomically(self.out / path, picture.png)
        self.result.captions[path] = caption
        if is_private:
            self.result.private_figures.append(path)
        self.save()
        return picture

    def _not_run(self) -> list[Sentence]:
        failed = [subject for subject in self._added_under if self._could_not_run(subject)]
        return failed + [finding.subject for finding in self.result.findings if finding.is_unjudged]

    def _could_not_run(self, subject: str) -> bool:
        return subject in self._findings and self._findings[subject].verdict == "not-run"

    def _outstanding(self) -> list[Finding]:
        """A notebook's default engines are awaited only by a run that was stopped, since a user may swap them."""
        awaited = self._awaited if self.failures_count or self._unfinished else []
        unfinished = [unjudged(self._rest_of(subject), UNFINISHED) for subject in self._unfinished]
        return unfinished + [unjudged(subject, NOT_REACHED) for subject in awaited]

    def save(self) -> None:
        """Every other method calls this."""
        result = self.result
        result.findings = [*self._findings.values(), *self._outstanding()]
        result.figures, result.warnings = list(result.captions), _distinct(self._warnings)
        result.notes = list(dict.fromkeys(result.warnings + _distinct(self._notes)))
        if self.writes_pages:
            claim_files(self.out, ["index.html", "issue.md", f"{self.name}.json"])
        self._attachments.keep_only_those_of(result)
        result.save(self.out)
        if self.writes_pages:
            pages.write_report(self.out, results_in(self.out), [])

    def verdicts(self) -> Verdicts:
        """The findings and notes, as the report displays itself."""
        notes = list(self.result.notes)
        if self.writes_pages and self.result.findings:
            index = Private(self.out / "index.html")
            notes.append(say("The report is {}. issue.md, beside it, is for an issue thread.", index))
        return Verdicts(self.result.findings, notes, self.result.known_inputs().phrase())

    def __repr__(self) -> str:
        verdicts = [f"{finding.subject} {finding.verdict}" for finding in self.result.findings]
        return f"<Report in {self.out}: {listing(verdicts) or 'empty'}>"

    def __str__(self) -> str:
        return repr(self.verdicts())

    def _repr_markdown_(self) -> str:
        return self.verdicts()._repr_markdown_()


def _checked_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w -]*", name):
        raise InputError(f'"{excerpt(name)}" cannot be part of a file name. Use letters, digits, spaces, `_` and `-`.')
    return name


def _with_private_metrics(finding: Finding) -> Finding:
    """A finding of the user's own may hold their text under a name that is public in ours, such as `question`."""
    if as_sentence(finding.summary).is_marked:
        return finding

    def marked(value: object) -> object:
        if isinstance(value, list):
            return [marked(item) for item in value]
        return UserText(value) if type(value) is str else value

    return replace(finding, metrics={name: marked(value) for name, value in finding.metrics.items()})


def _subject_of(engine: AnyEngine) -> Sentence:
    if isinstance(engine, (str, dict)):
        return parse_spec(engine).subject
    return as_sentence(getattr(engine, "subject", None) or Public(getattr(engine, "__name__", "array")))


def _distinct(by_topic: dict[str, list[Sentence]]) -> list[Sentence]:
    return list(dict.fromkeys(text for texts in by_topic.values() for text in texts if text))


class CaseReport(Report):
    """With `record`, the real releases run, and the folder `recorded` gets what `data` holds."""

    def __init__(self, out: str | os.PathLike[str], name: str, record: bool) -> None:
        super().__init__(out, name)
        self.record, self.data = record, bundled("data") / "cases" / name
        self.folder = self.out / "cases" / name  # for logs and other working files
        self.recorded = self.folder / "recorded"
        self.result.is_case, self.result.inputs = True, Inputs(source="capture")

    def engines(self, releases: dict[str, str], recording: str) -> list[EngineSpec]:
        """The `releases`, given by label: live, or as their captures of that name."""
        if self.record:
            return [parse_spec(f"{spec},label={label}") for label, spec in releases.items()]
        paths = {label: self.data / _file(recording, label) for label in releases}
        return [parse_spec({"kind": "file", "path": path, "label": label}) for label, path in paths.items()]

    def add_step(self, title: str, values: Sequence[Measurement], recording: str = "") -> Verdicts:
        """Add the values under the step's title, and display their findings. Live captures become the `recording`."""
        added = []
        for value in values:
            if value.spec.function:
                self.result.inputs = replace(self.result.known_inputs(), source="list")
            if recording and value.spec.is_live:
                save_any_capture(self.recorded / _file(recording, value.subject), value.capture)
            added += self._add_value(value, keeps_capture=False, step=Public(title))
        self.save()
        return Verdicts(added)


def _file(recording: str, label: str) -> str:
    return f"{recording}-{label.lower().replace(' ', '-')}.safetensors"
