"""issue.md: a bug report for the engine's maintainers, made only of what may be shown in public."""

from __future__ import annotations

import functools
import json
import shlex
from dataclasses import replace
from typing import Any
from urllib.parse import quote

import jinja2

import numdrift
from numdrift.causes.catalogue import CATALOGUE
from numdrift.engines.kinds import engine_named
from numdrift.engines.spec import named_specs, parse_spec
from numdrift.records.errors import InputError
from numdrift.records.results import Result
from numdrift.records.sentences import LEFT_OUT, Sentence
from numdrift.records.wording import code_span, count, excerpt, fenced, listing, markdown, size, times
from numdrift.report.public import NOTHING_MORE, Include, PublicView, rendered
from numdrift.report.script_text import script_text
from numdrift.report.summary import (
    EngineCheck,
    Group,
    Summary,
    by_reason,
    own_figures,
    own_results,
    ruled_out,
    summarize,
)

COMMENT_LIMIT = 65_536  # characters in a GitHub comment
OWN_FLAGS = ("model", "texts", "column", "header", "encoding", "against")  # other parameters are set with -p


def issue_text(results: list[Result], problems: list[Sentence], include: Include = NOTHING_MORE) -> str:
    """Takes the results as they are stored. Long lists are shortened until the text fits a GitHub comment."""
    views = [PublicView(result, include) for result in own_results(results)]
    hosts = {host for view in views for host in view.hosts}
    public_problems = [rendered(problem, include, hosts) for problem in problems]
    summary = summarize(results, public_problems, [view.result for view in views])
    at_fault = list(dict.fromkeys(name for group in summary.defects for name in _software(group.first)))
    values = {"summary": summary, "include": include, "at_fault": at_fault}
    values["has_plain_text"] = any(view.unmarked for view in views)
    for most in (None, 20, 8, 3, 1):
        issue = _template().render(values, most=most) + "\n"
        if len(issue.encode(errors="replace")) <= COMMENT_LIMIT:
            return issue
    return issue.encode(errors="replace")[: COMMENT_LIMIT - 1].decode(errors="ignore").rpartition("\n")[0] + "\n"


def _software(check: EngineCheck) -> list[str]:
    """The engine, or both of a pair, for a title. A server's address means nothing to a maintainer."""
    names = []
    for engine in [replace(check, engine=side) for side in check.sides] or [check]:
        if program := engine.setup.get("server_software"):
            names.append(f"{program} server")
        elif engine.declaration.is_server:
            names.append("OpenAI-compatible server")
        else:
            names.append(engine.engine if check.sides else engine.software)
    return names


def _engine(spec: str) -> str:
    """Its spec as Markdown, or what it is if only Python can make one."""
    declared = engine_named(spec)
    return declared.described if declared.is_given else code_span(spec)


def _topic(check: EngineCheck) -> str:
    """Which title and which expected behaviour the template gives. Case studies mix notebooks, so metrics decide."""
    metrics, notebook = check.finding.metrics, check.result.notebook
    if check.sides:
        return "pair"
    if "advice" in metrics:
        return "index"
    if "side" in metrics:
        return f"{metrics['side']} side"
    if metrics.get("question") in ("state", "end of text", "GGUF file"):
        return metrics["question"]
    if metrics.get("chat") or metrics.get("question") == "chat logprobs":
        return "chat"
    if "wrong_rows" in metrics:
        return "filter"
    if "curve" in metrics:
        return "batch"
    if notebook == "endpoint_profile" or "wrong_values" in metrics:
        return "load"
    # For vectors and scores, a cause in the tokenizer may be inferred without any ids from the engine.
    shows_in_ids = metrics.get("texts_with_other_token_ids") or "noise_ratio" not in metrics
    if check.finding.where == "sampler" or (check.finding.where == "tokenizer" and shows_in_ids):
        return check.finding.where
    if notebook == "logprob_parity" or "question" in metrics or "ratio_by_pass" in metrics:
        return "logprobs"
    if check.finding.where in metrics.get("stages_out_of_bounds", []):
        return "stage"
    if "score_activation" in metrics:
        return "scores"
    return "embeddings" if "min_cosine" in metrics else "outputs"


def _causes_in_words(check: EngineCheck) -> list[str]:
    return [CATALOGUE[name].suspect if name in CATALOGUE else name for name in check.confirmed]


def _command(check: EngineCheck) -> str:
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


def _script(check: EngineCheck) -> str:
    """Empty if the finding has none, or if another release wrote facts that do not fit this one's templates."""
    try:
        return script_text(check.finding.metrics["script"], whole=False)
    except (KeyError, jinja2.TemplateError):
        return ""


def _setup_lines(setup: dict[str, Any]) -> dict[str, str]:
    def known(*keys: str) -> list[str]:
        return [str(setup[key]) for key in keys if setup.get(key)]

    settings = {key: value for key, value in setup.get("settings", {}).items() if key != "production"}
    lines = {
        "Server": known("server_software"),
        "Versions": [f"{name} {version}" for name, version in setup.get("versions", {}).items()],
        "Hardware": known("gpu", "cpu", "system"),
        "Build": known("build", "cuda", "driver"),
        "Resolved settings": [f"{key}={value!r}" for key, value in settings.items() if value not in (None, {})],
    }
    return {name: ", ".join(parts) for name, parts in lines.items() if parts}


def _passing(group: Group, summary: Summary) -> str:
    """What passed on the same inputs: another path or dtype of the engine, or another engine."""
    checks = [check for check in summary.healthy if check.result is group.first.result]
    return listing([check.title for check in checks if not check.finding.metrics.get("wrong_sides")], 8)


@functools.cache
def _template() -> jinja2.Template:
    templates = jinja2.Environment(loader=jinja2.PackageLoader("numdrift.report"), trim_blocks=True, lstrip_blocks=True)
    templates.filters.update(
        md=lambda value: markdown(str(value)),
        brief=lambda value: excerpt(str(value), 600),
        link=quote,
        code=code_span,
        fenced=fenced,
        counted=count,
        listing=listing,
        size=size,
        times=times,
        zipped=zip,
    )
    templates.globals.update(
        version=numdrift.__version__,
        left_out=LEFT_OUT,
        by_reason=by_reason,
        causes_in_words=_causes_in_words,
        command=_command,
        engine=_engine,
        own_figures=own_figures,
        passing=_passing,
        ruled_out=ruled_out,
        script=_script,
        setup_lines=_setup_lines,
        software=_software,
        topic=_topic,
    )
    return templates.get_template("issue.md")
