"""What a run found, sorted by what the reader has to do about it. Every page and the terminal start from this."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from numdrift.causes.catalogue import CATALOGUE
from numdrift.engines.engine import Engine
from numdrift.engines.kinds import all_engines, engine_named
from numdrift.engines.spec import EngineSpec, named_specs, parse_spec
from numdrift.records.errors import InputError
from numdrift.records.results import HEALTHY, LONG_NAME, Finding, Result
from numdrift.records.sentences import Sentence
from numdrift.records.wording import count, excerpt, listing

FLOOR = (
    'The "floor" is the error that rounding alone gives. It is measured by running the reference (the Hugging Face'
    " model, normally in float64) in the engine's dtype."
)
IS_A_RESULT = "A defect is a result: numdrift found it in the engine. It does not mean that the installation failed."


@dataclass(eq=False)
class EngineCheck:
    """A finding with the result and the engine that it belongs to."""

    result: Result
    finding: Finding
    engine: str  # its key in the result's environment
    family: str  # the same for all dtypes and variants of an engine that the user asked for

    @property
    def setup(self) -> dict[str, Any]:
        return self.result.environment.get("engines", {}).get(self.engine, {})

    @property
    def part(self) -> str:
        """What was checked, where a notebook has several findings for an engine: `triton`, `token ids`."""
        return self.finding.subject.removeprefix(self.engine).removeprefix(" / ")

    @property
    def spec(self) -> str:
        return written_spec_of(self.result, self.engine)

    @property
    def sides(self) -> list[str]:
        """The two engines, if the finding compares one with another."""
        return [side["subject"] for side in self.finding.metrics.get("sides", [])]

    @property
    def title(self) -> str:
        return title_of(self.result, self.finding)

    @property
    def declaration(self) -> Engine:
        return engine_named(self.spec.partition(":")[0])

    @property
    def software(self) -> str:
        """The engine's name and release where they are known. The user's label means nothing to a maintainer."""
        # A file may hold the capture of an engine, which then shows in the versions.
        engines = [self.declaration, *(engine for engine in all_engines() if engine.has_releases)]
        names = (engine.name_and_release(self.setup.get("versions", {})) for engine in engines)
        return next(filter(None, names), excerpt(self.engine, 80))

    @property
    def confirmed(self) -> list[str]:
        return [cause.id for cause in self.finding.causes if cause.evidence == "confirmed"]

    @property
    def area(self) -> str:
        """A fault in one of these does not explain a fault in another."""
        if "side" in self.finding.metrics:
            return f"{self.part} side"
        if self.finding.where == "sampler":
            return "sampler"
        is_load = self.result.notebook == "endpoint_profile" or "wrong_values" in self.finding.metrics
        return "serving" if is_load else "model"


@dataclass
class Group:
    """Findings that show the same fault, the most informative first."""

    checks: list[EngineCheck]

    @property
    def first(self) -> EngineCheck:
        return self.checks[0]

    @property
    def others(self) -> list[EngineCheck]:
        return self.checks[1:]

    def also_seen(self) -> str:
        places = [check.title if check.result is self.first.result else check.result.notebook for check in self.others]
        return f"It also shows in {listing(list(dict.fromkeys(places)))}." if places else ""


@dataclass
class Summary:
    results: list[Result]
    problems: list[Sentence]  # why the run did not finish
    defects: list[Group] = field(default_factory=list)
    inconclusive: list[Group] = field(default_factory=list)
    failed: list[EngineCheck] = field(default_factory=list)  # an engine could not run, or an input was not judged
    skipped: list[EngineCheck] = field(default_factory=list)  # a check does not apply, or this machine cannot run it
    healthy: list[EngineCheck] = field(default_factory=list)
    failed_controls: list[EngineCheck] = field(default_factory=list)

    @property
    def warnings(self) -> list[Sentence]:
        return list(dict.fromkeys(note for result in self.results for note in result.warnings))

    @property
    def inputs(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (result.known_inputs().phrase() for result in self.results))))

    @property
    def unjudged(self) -> list[EngineCheck]:
        return [check for check in self.failed if check.finding.is_unjudged]

    @property
    def not_judged(self) -> str:
        """A sentence that names those; empty if there are none."""
        subjects = dict.fromkeys(check.finding.subject for check in self.unjudged)
        return f"Not judged: {listing([_shortened(subject) for subject in subjects])}." if subjects else ""

    @property
    def status(self) -> str:
        """`passed` only if everything that was asked for ran, and found nothing."""
        if self.defects:
            return "defect"
        is_open = self.inconclusive or self.failed or self.failed_controls or self.problems
        return "incomplete" if is_open or not self.healthy else "passed"

    @property
    def headline(self) -> str:
        parts: list[str] = []
        if self.defects:
            parts.append(f"{count(len(self.defects), 'defect')} found.")
        if engines := {check.engine for check in self.failed if not check.finding.is_unjudged}:
            parts.append(f"{count(len(engines), 'engine')} could not run.")
        if self.unjudged:
            parts.append(self.not_judged)
        if self.problems:
            parts.append("The run is incomplete.")
        if self.inconclusive:
            parts.append(f"{count(len(self.inconclusive), 'result is', 'results are')} inconclusive.")
        if self.failed_controls:
            parts.append(f"{count(len(self.failed_controls), 'control')} failed.")
        if not (self.defects or self.inconclusive or self.healthy):
            parts.append("Nothing was judged.")
        return " ".join(parts) or f"No defect in {count(len(self.healthy), 'check')}."

    @property
    def meaning(self) -> str:
        """For someone who has only tried the defaults, and may take a defect for numdrift's own."""
        is_trial = all(result.parameters.get("engines") == [] for result in self.results)
        return IS_A_RESULT if self.defects and is_trial and not self.problems else ""

    def number_of(self, finding: Finding) -> int | None:
        """Which defect a finding shows, from 1."""
        for number, group in enumerate(self.defects, 1):
            if any(check.finding is finding for check in group.checks):
                return number
        return None


def _shortened(subject: str) -> str:
    """What was checked comes last, and must survive a long spec."""
    return " / ".join(excerpt(part) for part in subject.split(" / "))


def never_used(results: list[Result]) -> list[str]:
    """The engines that the user named and that no notebook could use, in any dtype."""
    unused = {engine: _family_of(result, engine) for result in results for engine in result.unused_engines}
    return [engine for engine, family in unused.items() if not any(_uses(result, family) for result in results)]


def _uses(result: Result, family: str) -> bool:
    """Notebooks that share a folder may have been given other engines."""
    if family in {_family_of(result, engine) for engine in result.unused_engines}:
        return False
    named = {_family_of(result, spec.subject) for spec in named_specs(result.parameters)}
    return family in named or "engines" not in result.parameters


def own_results(results: list[Result]) -> list[Result]:
    """Case studies are about other engines than the user's, so they count only where there is nothing else."""
    return [result for result in results if not result.is_case] or results


def summarize(results: list[Result], problems: list[Sentence], shown: list[Result] | None = None) -> Summary:
    """`shown` are the results' public forms. Those have lost what tells some engines apart, so the originals group."""
    results, shown = own_results(results), own_results(shown or results)
    summary, unclear, wrong = Summary(shown, problems), [], []
    of_no_use = never_used(results)
    for original, result in zip(results, shown):
        engines = [engine_of(original, finding) for finding in original.findings]
        families = {engine: _family_of(original, engine) for engine in set(engines)}
        judged = {families[e] for e, finding in zip(engines, original.findings) if finding.verdict != "not-run"}
        for engine, finding in zip(engines, result.findings):
            check = EngineCheck(result, finding, engine_of(result, finding), families[engine])
            if finding.verdict in HEALTHY:
                summary.healthy.append(check)
            elif finding.verdict == "defect":
                wrong.append(check)
            elif finding.verdict == "inconclusive":
                unclear.append(check)
            elif finding.is_unjudged:
                summary.failed.append(check)
            elif engine in original.unused_engines:
                listed = summary.failed if engine in of_no_use else summary.skipped
                listed.append(check)
            elif engine in original.failed_engines or (check.family not in judged and not check.part):
                summary.failed.append(check)
            else:
                summary.skipped.append(check)
        missed = [control for control in result.controls if not control.metrics.get("caught")]
        summary.failed_controls += [EngineCheck(result, control, control.subject, "") for control in missed]
    summary.defects, summary.inconclusive = _grouped(wrong), _grouped(unclear)
    return summary


def by_reason(checks: list[EngineCheck]) -> dict[str, list[str]]:
    """The subjects for each summary. An engine that cannot start says the same in every notebook."""
    subjects: dict[str, dict[str, None]] = {}
    for check in checks:
        subjects.setdefault(check.finding.summary, {})[check.finding.subject] = None
    return {reason: list(names) for reason, names in subjects.items()}


def written_spec_of(result: Result, engine: str) -> str:
    """Older results do not store it. There it is among the parameters, or is the engine's name."""
    if stored := result.environment.get("engines", {}).get(engine, {}).get("spec"):
        return str(stored)
    for given in [*result.parameters.get("engines", []), result.parameters.get("against")]:
        for spec in named_specs({"engines": [given]}):
            if spec.subject == engine:
                return given if isinstance(given, str) else spec.written
    return engine


def short_names_in(result: Result) -> dict[str, str]:
    """By engine, for those whose spec is too long to repeat, and whose name is theirs alone."""
    names = {engine: setup.get("name") for engine, setup in result.environment.get("engines", {}).items()}
    bearers = Counter(names.values())
    return {engine: name for engine, name in names.items() if len(engine) > LONG_NAME and name and bearers[name] == 1}


def title_of(result: Result, finding: Finding) -> str:
    """The finding's subject, with its engine's short name."""
    engine = engine_of(result, finding)
    return short_names_in(result).get(engine, engine) + finding.subject.removeprefix(engine)


def engine_of(result: Result, finding: Finding) -> str:
    """A subject is an engine's name, then perhaps ` / ` and what was checked. The name may hold ` / ` too."""
    parts = finding.subject.split(" / ")
    for length in range(len(parts), 0, -1):
        name = " / ".join(parts[:length])
        if name in result.environment.get("engines", {}) or name in (*result.failed_engines, *result.unused_engines):
            return name
    return parts[0]


def _settings(spec: EngineSpec) -> dict[str, Any]:
    return {key: value for key, value in spec.options.items() if key not in ("dtype", "label")}


def _family_of(result: Result, engine: str) -> str:
    """The requested engine that this one was made from: notebooks try it in other dtypes and with added settings."""
    try:
        spec = parse_spec(written_spec_of(result, engine))
    except InputError:
        return engine
    own = _settings(spec)
    sources = [_settings(other) for other in named_specs(result.parameters) if other.kind == spec.kind]
    if result.parameters.get("engines") == []:  # the notebook's default engines
        sources = [{}]
    source = max((settings for settings in sources if settings.items() <= own.items()), key=len, default=own)
    return f"{spec.kind} {sorted(source.items())}"


def _information(check: EngineCheck) -> tuple[int, ...]:
    """A cause tells most, then a place in the model. A suspect that was only weighed, like the kernel, tells least."""
    finding = check.finding
    cases = len(finding.metrics.get("smallest_cases") or [])
    weighs_a_suspect = "kernel_share" in finding.metrics
    has_script = "repro" in finding.metrics
    return not check.sides, len(check.confirmed), len(finding.causes), cases, not weighs_a_suspect, has_script


def _grouped(checks: list[EngineCheck]) -> list[Group]:
    """One engine's findings join if they share a cause, or if one of them has no confirmed cause of its own."""
    groups: list[Group] = []
    by_family: dict[str, list[Group]] = {}
    for check in sorted(checks, key=_information, reverse=True):
        candidates = by_family.setdefault(check.family, [])
        causes = {cause.id for cause in check.finding.causes}
        matches = [group for group in candidates if causes & {cause.id for cause in group.first.finding.causes}]
        if check.sides:  # a defect of either engine explains why they differ
            related = (*check.sides, check.engine)
            matches = [group for group in groups if any(other.engine in related for other in group.checks)]
        elif check.confirmed:
            matches = [group for group in matches if set(check.confirmed) <= set(group.first.confirmed)]
        else:
            matches += [group for group in candidates if group.first.area == check.area]
        if matches:
            matches[0].checks.append(check)
        else:
            groups.append(Group([check]))
            candidates.append(groups[-1])
    return groups


def ruled_out(group: Group) -> list[str]:
    """The suspects that were cleared, in plain words.

    What one check has cleared does not count if another check of the same defect names it as a cause.
    """
    findings = [check.finding for check in group.checks]
    named = {cause.id for finding in findings for cause in finding.causes}
    cleared = [words for finding in findings for words in _cleared(finding.metrics, named)]
    return list(dict.fromkeys(cleared))


def _cleared(metrics: dict[str, Any], named: set[str]) -> list[str]:
    """`tried` says which parts of a cause were searched. A test that needs no search gives only the cause."""
    tried = metrics.get("tried") or [{"cause": name} for name in metrics.get("ruled_out") or []]
    return [_in_words(**entry) for entry in tried if entry["cause"] not in named]


def _in_words(cause: str, part: str = "", edits: int = 1, ran: int = 1) -> str:
    words = part or (CATALOGUE[cause].suspect if cause in CATALOGUE else cause)
    if ran < edits:
        return f"{words} (the {ran} of {edits} variants that the model could run)"
    return f"{words} ({ran} variants)" if ran > 1 else words


def control_figures(result: Result) -> list[str]:
    """Without its explanation, such a figure reads as a defect of the user's."""
    return [path for path in result.figures if path == f"figures/{result.notebook}-control.png"]


def own_figures(result: Result) -> list[str]:
    return [path for path in result.figures if path not in control_figures(result)]
