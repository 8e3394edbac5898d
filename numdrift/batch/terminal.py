"""What a run prints at its end: what needs attention, and one line for the rest."""

from __future__ import annotations

import shutil
import textwrap
from collections import Counter

from numdrift.records.results import Result
from numdrift.records.sentences import Sentence
from numdrift.records.wording import count, excerpt, listing
from numdrift.report.summary import Group, Summary, by_reason, summarize

MOST_NAMED = 3  # of the checks that passed
MOST_EXPLAINED = 12
PASSES = {"rounding": "within rounding error", "identical": "identical"}


def closing_text(results: list[Result], problems: list[Sentence]) -> str:
    summary = summarize(results, problems)
    blocks = [[f"{summary.headline} {summary.meaning}".strip(), *inputs_lines(summary.results)]]
    blocks += [_described("defect", group) for group in summary.defects]
    blocks += [_described("inconclusive", group) for group in summary.inconclusive]
    lines = [
        f"not-run: {listing(subjects, len(subjects))}. {reason}"
        for reason, subjects in by_reason(summary.failed).items()
    ]
    lines += [f"not-run: {listing(subjects)}. {reason}" for reason, subjects in by_reason(summary.skipped).items()]
    lines += [f"failed control: {c.finding.subject}. {c.finding.summary}" for c in summary.failed_controls]
    lines += [f"warning: {warning}" for warning in summary.warnings]
    if len(summary.results) == 1:  # a single notebook's notes are part of its answer, such as the setting to use
        lines += [f"note: {note}" for note in summary.results[0].notes if note not in summary.warnings]
    blocks += [lines, _passed(summary) + _answers(summary)]
    text = "\n\n".join("\n".join(map(_wrapped, block)) for block in blocks if block)
    return f"\n{text}\n"


def inputs_lines(results: list[Result]) -> list[str]:
    """One line if the notebooks agree."""
    notebooks: dict[str, list[str]] = {}
    for result in results:
        notebooks.setdefault(result.known_inputs().phrase(), []).append(result.notebook)
    if len(notebooks) == 1:
        return [f"Inputs: {phrase}." for phrase in notebooks if phrase]
    return [f"Inputs of {listing(names, 9)}: {phrase}." for phrase, names in notebooks.items() if phrase]


def _described(verdict: str, group: Group) -> list[str]:
    finding = group.first.finding
    lines = [f"{verdict}: {finding.subject} ({group.first.result.notebook})", f"  {finding.summary}"]
    lines += [f"  Line: {place}  {text}" for place, text in finding.source_lines]
    lines += [f"  {line}" for line in finding.prompt_diff]
    for cause in finding.causes:
        lines += [f"  Cause ({cause.evidence}): {cause.id}. {cause.detail}", f"  What to do: {cause.remedy}"]
    if group.others:
        lines.append(f"  {group.also_seen()}")
    return lines


def _passed(summary: Summary) -> list[str]:
    if not summary.healthy:
        return []
    if len(summary.healthy) <= MOST_NAMED:
        passed = [f"{check.finding.subject} ({check.finding.verdict})" for check in summary.healthy]
        return [f"Passed: {listing(list(dict.fromkeys(passed)))}."]
    verdicts = Counter[str](check.finding.verdict for check in summary.healthy)
    kinds = [f"{verdicts[verdict]} {words}" for verdict, words in PASSES.items() if verdicts[verdict]]
    return [f"Passed: {count(len(summary.healthy), 'check')} ({', '.join(kinds)})."]


def _answers(summary: Summary) -> list[str]:
    """If one notebook finds nothing wrong, its passes are the answer: how large the difference is, and why."""
    if len(summary.results) != 1 or summary.defects or len(summary.healthy) > MOST_EXPLAINED:
        return []
    findings = [check.finding for check in summary.healthy]
    return [
        f"  {finding.subject}: {finding.summary}" if len(findings) > 1 else f"  {finding.summary}"
        for finding in findings
        if "advice" not in finding.metrics  # that is in a note already
    ]


def _wrapped(line: str) -> str:
    if line.endswith("`"):  # a command to paste stays on one line
        return line
    width = min(shutil.get_terminal_size((120, 24)).columns, 120)
    return textwrap.fill(
        excerpt(line, 2000), width, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )
