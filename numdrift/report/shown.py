"""Which of a folder's results belong to its report. Earlier runs may have left others there."""

from __future__ import annotations

import html
import re
from dataclasses import dataclass
from pathlib import Path

from numdrift.records.errors import InputError
from numdrift.records.results import Result, is_result, load_result, results_in

# As templates/index.html writes them. The first release wrote no `data-run`.
TITLE = "<title>numdrift: report</title>"
HEADING = re.compile(r'<h2 id="(\w+)"(?: data-run="(\w*)")?>')
PROBLEM = re.compile(r'<p class="problem">(.*?)</p>', re.DOTALL)


@dataclass
class Shown:
    results: list[Result]
    problems: list[str]
    others: list[str]  # notebooks whose results are from another run


def shown_in(folder: Path) -> Shown:
    index = folder / "index.html"
    page = index.read_text(errors="replace") if index.is_file() else ""
    names = [path.stem for path in sorted(folder.glob("*.json")) if path.is_file() and is_result(path)]
    if not names:
        raise InputError(f"{folder} holds no numdrift result. Give the folder that a run printed as its report.")
    if TITLE in page:
        runs = {name: run for name, run in HEADING.findall(page) if name in names}
        results = [load_result(folder / f"{name}.json") for name in runs]
        results = [result for result in results if result.environment.get("run", "") == runs[result.notebook]]
    else:  # no page names the run, so the last notebook's texts decide
        results = results_in(folder)
        texts = [result.parameters.get("texts") for result in results]
        results, page = [result for result, own in zip(results, texts) if own == texts[-1]], ""
    if not results:
        raise InputError(
            f"The results in {folder} are not from the run that its index.html shows. Run the notebooks again, or"
            " delete index.html to share those results."
        )
    others = [name for name in names if name not in {result.notebook for result in results}]
    problems = [html.unescape(re.sub("</?code>", "`", problem)) for problem in PROBLEM.findall(page)]
    return Shown(results, problems, others)
