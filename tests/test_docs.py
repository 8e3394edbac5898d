"""The manual must match the product: its commands are accepted, its links lead somewhere, nothing is left out."""

import re
import shlex

import pytest
from support import ROOT

import numdrift
from numdrift.batch.notebooks import check_names, find_notebooks
from numdrift.causes.catalogue import CATALOGUE
from numdrift.cli import COMMANDS, _parse
from numdrift.records.spec import parse_spec

PAGES = {path: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("d[oa][ct]*/**/*.md")]}
SHELL = "\n".join(block for text in PAGES.values() for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
LINES = re.findall(r"(?:^|&& )(?:numdrift|python3 run_all\.py)\b([^&\n]*)", SHELL.replace("\\\n", ""), re.MULTILINE)


@pytest.mark.parametrize("line", [line for line in LINES if not re.search("--(test|lab|setup)", line)], ids=str.strip)
def test_commands_are_accepted(line):
    words = shlex.split(line, comments=True)
    arguments = _parse(words if words[:1] and words[0] in COMMANDS else ["run", *words])
    if hasattr(arguments, "notebooks"):
        notebooks = find_notebooks([name for name in arguments.notebooks if not name.endswith(".zip")])
        check_names(notebooks, dict(arguments.values))
        for notebook in notebooks:
            notebook.parameter_class().checked(
                notebook.own({"against": arguments.against or "", **dict(arguments.values)})
            )
        assert all(map(parse_spec, arguments.engines or []))


def test_example_specs_are_accepted():
    examples = re.findall(r"```\n(.*?)```", PAGES[ROOT / "docs/engines.md"], re.DOTALL)[0].splitlines()
    assert len({parse_spec(example).kind for example in examples}) > 3 and len(LINES) > 20


def test_links_and_named_files_exist():
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert target.exists() and anchor in ["", *anchors], f"{page.name}: {file}#{anchor}"
        for path in re.findall(r"\b(?:numdrift|tests|benchmarks|requirements)/[\w/-]+\.(?:py|txt)", text):
            assert (ROOT / path).exists(), f"{page.name}: {path}"


@pytest.mark.parametrize(
    ("pages", "names"),
    [
        (["notebooks"], {name for n in find_notebooks([], with_cases=True) for name in (n.name, *n.parameter_names)}),
        (["causes", "generators", "samplers", "scores"], CATALOGUE),
        (["python"], numdrift.__all__),
    ],
)
def test_everything_offered_is_described(pages, names):
    text = "".join(PAGES[ROOT / "docs" / f"{page}.md"] for page in pages)
    assert [name for name in names if f"`{name}`" not in text] == []
