"""Rules about the source that no type checker holds."""

import ast

import pytest
from support import ROOT

SOURCES = {path.relative_to(ROOT / "numdrift").as_posix(): path.read_text() for path in ROOT.glob("numdrift/**/*.py")}
FIELDS = {"verdict", "summary", "where", "metrics", "causes", "evidence", "detail", "remedy"}
CHANGING = {"append", "extend", "insert", "remove", "pop", "update", "setdefault", "clear", "sort"}
SEARCHING = {"startswith", "endswith", "partition", "rpartition", "split", "find", "index", "removeprefix"}
PROSE = {"summary", "detail", "remedy"}


def is_field(node, names):
    """`finding.metrics`, but not `self.metrics`: other classes have attributes of these names."""
    is_own = isinstance(getattr(node, "value", None), ast.Name) and node.value.id == "self"
    return isinstance(node, ast.Attribute) and node.attr in names and not is_own


def edits(source):
    for node in ast.walk(ast.parse(source)):
        is_stored = isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del))
        if is_stored and is_field(node.value if isinstance(node, ast.Subscript) else node, FIELDS):
            yield node.lineno
        if isinstance(node, ast.Attribute) and node.attr in CHANGING and is_field(node.value, FIELDS):
            yield node.lineno


def prose_read(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and node.attr in SEARCHING and is_field(node.value, PROSE):
            yield node.lineno
        if isinstance(node, ast.Compare) and any(is_field(side, PROSE) for side in (node.left, *node.comparators)):
            yield node.lineno


def verdicts_from_limits(source):
    """A conditional that picks a verdict by comparing with a limit is another verdict rule."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, (ast.If, ast.IfExp)):
            branch = node.body if isinstance(node, ast.IfExp) else getattr(node.body[0], "value", None)
            names_limit = any(getattr(part, "attr", "") in ("rounding", "defect") for part in ast.walk(node.test))
            if names_limit and getattr(branch, "value", None) in ("rounding", "defect", "inconclusive"):
                yield node.lineno


@pytest.mark.parametrize(
    ("rule", "offences", "allowed"),
    [
        (
            edits,
            ["f.summary += 'x'", "f.metrics['a'] = 1", "f.causes.append(c)", "x.finding.verdict = 'defect'"],
            set(),
        ),
        (prose_read, ["'limit' in f.summary", "f.summary.partition(':')"], set()),
        (verdicts_from_limits, ["v = 'defect' if r > limits.defect else 'rounding'"], {"measure/verdict.py"}),
    ],
)
def test_the_source_keeps_the_rule(rule, offences, allowed):
    assert all(list(rule(offence)) for offence in offences)
    found = {name: lines for name, source in SOURCES.items() if (lines := list(rule(source)))}
    assert found.keys() == allowed, found
