"""issue.md: a bug report for the engine's maintainers, made only of what may be shown in public."""

from __future__ import annotations

import json
import shlex
from dataclasses import replace
from typing import Any

import jinja2

import numdrift
from numdrift.records.errors import InputError
from numdrift.records.results import Result
from numdrift.records.sentences import LEFT_OUT
from numdrift.records.spec import named_specs, parse_spec
from numdrift.records.wording import listing
from numdrift.report.public import Include, PublicView, public_problems
from numdrift.report.rendering import render
from numdrift.report.script_text import script_text
from numdrift.report.summary import (
    FLOOR,
    Check,
    Group,
    Summary,
    by_reason,
    own_figures,
    own_results,
    ruled_out,
    summarize,
)

COMMENT_LIMIT = 65_536  # characters in a GitHub comment
DEFAULTS = Include()
OWN_FLAGS = ("model", "texts", "column", "header", "encoding", "against")  # other parameters are set with -p


def issue_text(results: list[Result], problems: list[str], include: Include = DEFAULTS) -> str:
    """Takes the results as they are stored. Long lists are shortened until the text fits a GitHub comment."""
    views = [PublicView(result, include) for result in own_results(results)]
    summary = summarize(results, public_problems(problems, views, include), [view.result for view in views])
    values = {"summary": summary, "version": numdrift.__version__, "floor": FLOOR, "left_out": LEFT_OUT}
    values |= {"include": include, "by_reason": by_reason, "topic": _topic, "script": _script}
    at_fault = list(dict.fromkeys(name for group in summary.defects for name in _software(group.first)))
    values |= {"software": _software, "at_fault": at_fault, "own_figures": own_figures}
    values |= {"command": _command, "setup_lines": _setup_lines, "ruled_out": ruled_out, "passing": _passing}
    for most in (None, 20, 8, 3, 1):
        issue = render("issue.md", **values, most=most) + "\n"
        if len(issue.encode(errors="replace")) <= COMMENT_LIMIT:
            return issue
    return issue.encode(errors="replace")[: COMMENT_LIMIT - 1].decode(errors="ignore").rpartition("\n")[0] + "\n"


def _software(check: Check) -> list[str]:
    """The engine, or both of a pair, for a title. A server's address means nothing to a maintainer."""
    names = []
    for engine in [replace(check, engine=side) for side in check.sides] or [check]:
        if program := engine.setup.get("server_software"):
            names.append(f"{program} server")
        elif engine.engine.startswith("openai:"):
            names.append("OpenAI-compatible server")
        else:
            names.append(engine.engine if check.sides else engine.software)
    return names


def _topic(check: Check) -> str:
    """Which title and which expected behaviour the template gives. Case studies mix notebooks, so metrics decide."""
    metrics, notebook = check.finding.metrics, check.result.notebook
    if check.sides:
        return "pair"
    if "advice" in metrics:
        return "index"
    if "side" in metrics:
        return f"{metrics['side']} side"
    if "wrong_rows" in metrics:
        return "filter"
    if "curve" in metrics:
        return "batch"
    if notebook == "endpoint_profile" or "wrong_values" in metrics:
        return "load"
    if check.finding.where in ("sampler", "tokenizer"):
        return check.finding.where
    if notebook == "logprob_parity" or "question" in metrics or "ratio_by_pass" in metrics:
        return "logprobs"
    if check.finding.where in metrics.get("stages_out_of_bounds", []):
        return "stage"
    if "score_activation" in metrics:
        return "scores"
    return "embeddings" if "min_cosine" in metrics else "outputs"


def _command(check: Check) -> str:
    """The command that checks this engine again. Empty if no notebook made the result."""
    result = check.result
    if result.is_case:
        return shlex.join(["numdrift", "run", result.notebook])
    try:
        parse_spec(check.spec)
    except InputError:
        return ""
    if "engines" not in result.parameters:
        return ""
    words = ["numdrift", "run", result.notebook, "--engine", check.spec]
    left_out = ["engines", "dtypes", "out"]
    baselines = named_specs({"against": result.parameters.get("against")})
    if not check.sides and any(spec.subject == check.engine for spec in baselines):
        left_out += ["against", "expect"]  # or it would be compared with itself
    for name, value in result.parameters.items():
        if value and name not in left_out:
            words += [f"--{name}"] if name in OWN_FLAGS else ["-p", name]
            words.append(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    return shlex.join(words)


def _script(check: Check) -> str:
    """Empty if the finding has none, or if another release wrote facts that do not fit this one's templates."""
    try:
        return script_text(check.finding.metrics["script"], whole=False)
    except (KeyError, jinja2.TemplateError):
        return ""


def _setup_lines(setup: dict[str, Any]) -> dict[str, str]:
    settings = {key: value for key, value in setup.get("settings", {}).items() if key != "production"}
    lines = {
        "Server": [setup["server_software"]] if setup.get("server_software") else [],
        "Versions": [f"{name} {version}" for name, version in setup.get("versions", {}).items()],
        "Hardware": [str(setup[key]) for key in ("gpu", "cpu", "system") if setup.get(key)],
        "Build": [str(setup[key]) for key in ("build", "cuda", "driver") if setup.get(key)],
        "Resolved settings": [f"{key}={value!r}" for key, value in settings.items() if value not in (None, {})],
    }
    return {name: ", ".join(parts) for name, parts in lines.items() if parts}


def _passing(group: Group, summary: Summary) -> str:
    """What passed on the same inputs: another path or dtype of the engine, or another engine."""
    findings = [check.finding for check in summary.healthy if check.result is group.first.result]
    return listing([finding.subject for finding in findings if not finding.metrics.get("wrong_sides")], 8)
