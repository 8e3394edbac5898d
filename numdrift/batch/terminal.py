"""The table of verdicts that ends a run."""

from __future__ import annotations

import shutil
import textwrap

from tabulate import tabulate

from numdrift.records.results import HEALTHY, Finding, Result
from numdrift.records.wording import cosine, excerpt, listing, times


def verdict_table(results: list[Result]) -> str:
    cases = [result.notebook for result in results if result.is_case]
    results = [result for result in results if not result.is_case] or results
    findings = [(result.notebook, finding) for result in results for finding in result.findings]
    headers = ["notebook", "subject", "verdict", "noise ratio", "lowest cosine"]
    table = tabulate([[name, *_cells(finding)] for name, finding in findings], headers, disable_numparse=True)
    remarks = inputs_lines(results)
    for _, finding in findings:
        if finding.verdict not in HEALTHY:
            remarks.append(f"{finding.subject}: {finding.summary}")
            remarks += [f"  {c.id} ({c.evidence}): {c.detail} Remedy: {c.remedy}" for c in finding.causes]
    remarks += [f"Note: {note}" for result in results for note in result.notes]
    remarks += [f"Case studies of old releases, in the report: {', '.join(cases)}."] * bool(cases)
    width = min(shutil.get_terminal_size((120, 24)).columns, 120)
    paragraphs = [
        remark
        if remark.endswith("`")
        else textwrap.fill(  # a command to paste stays on one line
            excerpt(remark, 2000), width, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
        )
        for remark in dict.fromkeys(remarks)
    ]
    return "\n".join(["", *[table, ""] * bool(findings), *paragraphs, *([""] if paragraphs else [])])


def inputs_lines(results: list[Result]) -> list[str]:
    """One line where the notebooks agree."""
    notebooks: dict[str, list[str]] = {}
    for result in results:
        notebooks.setdefault(result.known_inputs().phrase(), []).append(result.notebook)
    return [
        f"Inputs{f' of {listing(names, 9)}' * (len(notebooks) > 1)}: {phrase}."
        for phrase, names in notebooks.items()
        if phrase
    ]


def _cells(finding: Finding) -> list[str]:
    ratio, lowest = finding.metrics.get("noise_ratio"), finding.metrics.get("min_cosine")
    return [
        excerpt(finding.subject, 200),
        finding.verdict,
        "" if ratio is None else times(ratio),
        "" if lowest is None else cosine(lowest),
    ]
