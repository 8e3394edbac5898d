"""Rules about the source that no type checker holds. Each gives the nodes that break it."""

import ast
from collections import Counter

import pytest
from support import ROOT

PACKAGE = ROOT / "numdrift"
FORMAT_1_READER = "records/captures.py"
FINDING_FIELDS = {"verdict", "summary", "where", "metrics", "causes", "evidence", "detail", "remedy"}
CHANGING_METHODS = {"append", "extend", "insert", "remove", "pop", "update", "setdefault", "clear", "sort"}
SEARCHING_METHODS = {"startswith", "endswith", "partition", "rpartition", "split", "find", "index", "removeprefix"}
REGEX_METHODS = {"search", "match", "fullmatch", "findall", "finditer", "sub"}
PROSE = {"summary", "detail", "remedy", "note", "warning", "caption"}
LISTS_OF_PROSE = {"notes", "warnings"}
BOOLEAN_FUNCTIONS = {"bool", "any", "all", "isinstance", "startswith", "endswith"}
SEQUENCES = (ast.List, ast.Tuple, ast.ListComp, ast.JoinedStr)


def name_of(node):
    """Of a variable or an attribute, or of the function that is called."""
    if isinstance(node, ast.Call):
        return name_of(node.func)
    return getattr(node, "id", None) or getattr(node, "attr", "")


def name_or_source(node):
    return node.name if isinstance(node, ast.ClassDef) else ast.unparse(node)


def nodes(tree, kinds):
    return [node for node in ast.walk(tree) if isinstance(node, kinds)]


def names_of_type(tree, annotation):
    """The arguments, fields and functions that are annotated so."""
    typed = [(node.arg, node.annotation) for node in nodes(tree, ast.arg)]
    typed += [(name_of(node.target), node.annotation) for node in nodes(tree, ast.AnnAssign)]
    typed += [(node.name, node.returns) for node in nodes(tree, ast.FunctionDef)]
    return {name for name, stated in typed if name_of(stated) == annotation}


def is_finding_field(node):
    """`finding.metrics`, but not `self.metrics`: other classes have attributes of these names."""
    return isinstance(node, ast.Attribute) and node.attr in FINDING_FIELDS and name_of(node.value) != "self"


def edited_findings(tree):
    for node in nodes(tree, (ast.Attribute, ast.Subscript)):
        is_stored = not isinstance(node.ctx, ast.Load)
        if is_stored and is_finding_field(node):
            yield node
        is_changing = name_of(node) in CHANGING_METHODS or (is_stored and isinstance(node, ast.Subscript))
        if is_changing and is_finding_field(node.value):
            yield node


def prose_names(function):
    """Beside the usual names, a function's sentences, and its variables that take their value from prose."""
    names = PROSE | names_of_type(function.args, "Sentence")
    for node in nodes(function, (ast.For, ast.comprehension)):
        if name_of(node.iter) in LISTS_OF_PROSE:
            names.add(name_of(node.target))
    for node in nodes(function, ast.Assign):
        if name_of(node.value) in names:
            names.add(name_of(node.targets[0]))
    return names - {""}


def searched_values(node):
    if isinstance(node, ast.Compare):
        sides = [node.left, *node.comparators]
        if isinstance(node.ops[0], (ast.In, ast.NotIn)):
            return node.comparators
        if any(isinstance(side, ast.Constant) and isinstance(side.value, str) for side in sides):
            return sides
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        if node.func.attr in SEARCHING_METHODS:
            return [node.func.value]
        if node.func.attr in REGEX_METHODS:
            return node.args[-1:]
    return []


def prose_read_as_data(tree):
    for function in nodes(tree, ast.FunctionDef):
        names = prose_names(function)
        for node in ast.walk(function):
            if any(name_of(value) in names for value in searched_values(node)):
                yield node


def verdicts_from_limits(tree):
    """A conditional that picks a verdict by comparing with a limit is another verdict rule."""
    for node in nodes(tree, (ast.If, ast.IfExp)):
        branch = node.body if isinstance(node, ast.IfExp) else getattr(node.body[0], "value", None)
        names_limit = any(part.attr in ("rounding", "defect") for part in nodes(node.test, ast.Attribute))
        if names_limit and getattr(branch, "value", None) in ("rounding", "defect", "inconclusive"):
            yield node


def templates_that_are_no_literals(tree):
    """A template is public, so nothing that is known only at run time may get into one."""
    calls = [call for call in nodes(tree, ast.Call) if call.args and isinstance(call.args[0], ast.Constant)]
    with_a_literal = {call.func for call in calls}
    for node in nodes(tree, (ast.Name, ast.Attribute)):
        if name_of(node) == "say" and node not in with_a_literal:
            yield node


def sequences_times_booleans(tree):
    booleans = BOOLEAN_FUNCTIONS | names_of_type(tree, "bool")

    def is_sequence(node):
        return isinstance(node, SEQUENCES) or isinstance(getattr(node, "value", None), str) or name_of(node) == "say"

    def is_boolean(node):
        if isinstance(node, ast.BoolOp):
            return any(map(is_boolean, node.values))
        if isinstance(node, ast.UnaryOp):
            return isinstance(node.op, ast.Not)
        name = name_of(node)
        return isinstance(node, ast.Compare) or name in booleans or name.startswith(("is_", "has_", "can_"))

    for node in nodes(tree, ast.BinOp):
        sides = (node.left, node.right)
        if isinstance(node.op, ast.Mult) and any(map(is_sequence, sides)) and any(map(is_boolean, sides)):
            yield node


def classes_that_share_a_name(tree):
    classes = nodes(tree, ast.ClassDef)
    uses = Counter(node.name for node in classes)
    return [node for node in classes if uses[node.name] > 1]


def pair_separators(tree):
    """Format 1 stored a pair as one string, joined by U+FDD0."""
    for node in nodes(tree, ast.Constant):
        if node.value == 0xFDD0 or (isinstance(node.value, str) and "\ufdd0" in node.value):
            yield node


OFFENCES = {
    edited_findings: [
        "f.summary += 'x'",
        "f.metrics['a'] = 1",
        "f.causes.append(c)",
        "x.finding.verdict = 'defect'",
    ],
    prose_read_as_data: [
        "def f(finding): return stage in finding.summary",
        "def f(finding): return finding.summary.partition(':')",
        "def f(result): return [line for line in result.notes if 'as the header' in line]",
        "def f(finding): text = finding.summary; return 'floor' in text",
        "def f(text: Sentence): return re.search('floor', text)",
    ],
    verdicts_from_limits: ["v = 'defect' if r > limits.defect else 'rounding'"],
    templates_that_are_no_literals: ["say(f'in {folder}')", "say(template, 1)", "say('in ' + folder)", "map(say, x)"],
    sequences_times_booleans: [
        "[f'top-k {k}'] * bool(k)",
        "', cut' * (length > limit)",
        "(not exact) * ('a',)",
        "['alone'] * spec.is_live",
        "def f(chat: bool): return ['--chat'] * chat",
    ],
    classes_that_share_a_name: ["class Case: pass\nclass Case: pass"],
    pair_separators: [r"text.split('\ufdd0')", "chr(0xFDD0)"],
}
# Where what a rule forbids is done once.
HOMES = {verdicts_from_limits: {"measure/verdict.py"}, pair_separators: {FORMAT_1_READER}}
each_rule = pytest.mark.parametrize("rule", OFFENCES, ids=lambda rule: rule.__name__)


@pytest.fixture(scope="module")
def package():
    """One tree of all modules, in which every node knows its file."""
    modules = []
    for path in sorted(PACKAGE.rglob("*.py")):
        modules.append(ast.parse(path.read_text("utf-8")))
        file = path.relative_to(PACKAGE).as_posix()
        for node in ast.walk(modules[-1]):
            node.file = file
    return ast.Module([statement for module in modules for statement in module.body], [])


@each_rule
def test_the_rule_can_fail(rule):
    assert [offence for offence in OFFENCES[rule] if not list(rule(ast.parse(offence)))] == []


@each_rule
def test_the_package_keeps_the_rule(package, rule):
    found = list(rule(package))
    places = sorted({f"{node.file}:{node.lineno}: {name_or_source(node)}" for node in found})
    assert {node.file for node in found} == HOMES.get(rule, set()), "\n".join(places)
