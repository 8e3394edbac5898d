"""Only an engine's own module and the workers may tell engines apart by name. All other code asks the declaration."""

import ast
import re

import pytest
from support import ROOT

from numdrift.engines.kinds import declared

PACKAGE = ROOT / "numdrift"
MAY_KNOW_NAMES = ("engines/kinds/", "workers/")
NAMES = set(declared())
ORDINARY_WORDS = {"file", "array", "python", "function", "replay", "planted", "rollouts"}
ABOUT_AN_ENGINE = re.compile(r"kind|software|engine|spec", re.IGNORECASE)
IN_A_TEMPLATE = re.compile(rf"""\bkind (==|!=|in|not in) [(\[]?["']({"|".join(map(re.escape, NAMES))})["']""")


def names_in(node, constants):
    """The engines that a literal, a collection of them, or a constant of the module names."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return NAMES & {node.value.removesuffix(":")}
    if isinstance(node, ast.Name):
        return constants.get(node.id, set())
    if isinstance(node, ast.Starred):
        return names_in(node.value, constants)
    items = node.keys if isinstance(node, ast.Dict) else getattr(node, "elts", [])
    return {name for item in items for name in names_in(item, constants)}


def branches_on_names(source):
    tree, constants = ast.parse(source), {}
    for node in tree.body:
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            constants[node.targets[0].id] = names_in(node.value, constants)
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
        elif isinstance(node, ast.Subscript):
            sides = [node.value, node.slice]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("get", "startswith"):
            sides = [node.func.value, *node.args[:1]]
        else:
            continue
        # `spec.get("python")` and `origin["file"]` read a key that only happens to be an engine's name too.
        reads_a_key = not isinstance(node, ast.Compare) and names_in(sides[-1], constants) & ORDINARY_WORDS
        named = [side for side in sides if names_in(side, constants)]
        others = [ast.unparse(side) for side in sides if side not in named]
        if named and not reads_a_key and any(map(ABOUT_AN_ENGINE.search, others)):
            yield node.lineno


@pytest.mark.parametrize(
    "offence",
    [
        "spec.kind == 'vllm'",
        "origin.get('kind') not in ('file', 'array')",
        "LOCAL = ('hf', 'st')\nspec.kind in LOCAL",
        "COLOURS = {'vllm': 'blue'}\nCOLOURS[spec.kind]",
        "{'st': 1}.get(kind)",
        "check.engine.startswith('openai:')",
        "setup.software != 'llama.cpp'",
    ],
)
def test_the_rule_finds(offence):
    assert list(branches_on_names(offence))


def test_no_other_module_compares_with_an_engines_name():
    sources = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}
    found = {
        name: lines
        for name, source in sources.items()
        if not name.startswith(MAY_KNOW_NAMES) and (lines := list(branches_on_names(source)))
    }
    assert not found


def test_no_template_of_a_report_does():
    assert IN_A_TEMPLATE.search('{% if kind == "vllm" %}')
    templates = [path for folder in ("scripts", "templates") for path in (PACKAGE / "report" / folder).iterdir()]
    assert templates and not [path.name for path in templates if IN_A_TEMPLATE.search(path.read_text())]
