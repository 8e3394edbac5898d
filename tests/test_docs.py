"""The manual must match the product: its commands are accepted, its links lead somewhere, nothing is left out."""

import re
import shlex

import pytest
from support import ROOT

import numdrift
from numdrift.causes.catalogue import CATALOGUE
from numdrift.cli import COMMANDS, _parse
from numdrift.engines.spec import parse_spec
from numdrift.notebook.definitions import check_names, find_notebooks

MANUAL = sorted(ROOT.glob("docs/*.md"))
OTHER_PAGES = [*ROOT.glob("*.md"), *ROOT.glob("upstream/*.md"), *ROOT.glob("data/**/*.md")]
PAGES = {path: path.read_text("utf-8") for path in [*MANUAL, *OTHER_PAGES]}
SOURCE_FOLDERS = ("numdrift", "notebooks", "benchmarks", "tests", "requirements")
SOURCE_SUFFIXES = (".py", ".ipynb", ".jinja", ".html", ".md", ".txt")
PAGE_NAMED_IN_SOURCE = re.compile(r"(?<![\w/])((?:docs|upstream|data)/[\w/-]+\.md)(?:#([\w-]+))?")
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
            notebook.parameters.checked(notebook.own({"against": arguments.against or "", **dict(arguments.values)}))
        assert all(map(parse_spec, arguments.engines or []))


def test_example_specs_are_accepted():
    examples = re.findall(r"```\n(.*?)```", PAGES[ROOT / "docs/engines.md"], re.DOTALL)[0].splitlines()
    assert len({parse_spec(example).kind for example in examples}) > 3 and len(LINES) > 20


def anchors_of(page):
    prose = re.sub(r"```.*?```", "", PAGES.get(page, ""), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def exists(page, anchor):
    return page.exists() and anchor in ["", *anchors_of(page)]


def source_files():
    in_folders = (path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*"))
    return [ROOT / "run_all.py", *(path for path in in_folders if path.suffix in SOURCE_SUFFIXES)]


def test_links_between_pages_lead_somewhere():
    broken = []
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            if not exists(target, anchor):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def test_pages_that_code_and_notebooks_name_exist():
    named = [(path, *link) for path in source_files() for link in PAGE_NAMED_IN_SOURCE.findall(path.read_text("utf-8"))]
    assert {".py", ".ipynb"} <= {path.suffix for path, _, _ in named}
    assert [f"{path.name}: {page}#{anchor}" for path, page, anchor in named if not exists(ROOT / page, anchor)] == []


def test_files_that_pages_name_exist():
    source_file = re.compile(r"\b(?:numdrift|tests|benchmarks|requirements)/[\w/-]+\.(?:py|txt|jinja)")
    named = [(page, path) for page, text in PAGES.items() for path in source_file.findall(text)]
    assert named and [f"{page.name}: {path}" for page, path in named if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in PAGES[ROOT / "README.md"]] == []


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("notebooks", {name for n in find_notebooks([], with_cases=True) for name in (n.name, *n.parameter_names)}),
        ("causes", CATALOGUE),
        ("python", numdrift.__all__),
    ],
)
def test_everything_offered_is_described(page, names):
    text = PAGES[ROOT / "docs" / f"{page}.md"]
    assert [name for name in names if f"`{name}`" not in text] == []
