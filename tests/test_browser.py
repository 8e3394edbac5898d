"""The report and the notebooks as a reader sees them, in Chromium. Needs the `browser` extra, and `chromium`."""

import contextlib
import html
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from urllib.parse import unquote, urlsplit

import psutil
import pytest
from servers import free_port
from support import MINILM, ROOT, SHORT, numdrift_run

pytestmark = [pytest.mark.engine, pytest.mark.slow]
PHONE = {"width": 390, "height": 844}
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
GREEN = "rgb(0, 105, 76)"
IDLE = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
WRONG_POOLING = "hf:dtype=float32,pooling=cls"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="install playwright to test in a browser")
    chromium = shutil.which("chromium") or pytest.skip("install chromium to test in a browser")
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=chromium, args=QUIET) as opened:
        yield opened


@pytest.fixture
def phone(browser):
    with browser.new_page(viewport=PHONE) as page:
        yield page


def report_of(folder, notebooks, *engines):
    (folder / "texts.txt").write_text("\n".join(SHORT))
    flags = [word for engine in engines for word in ("--engine", engine)]
    done = numdrift_run(*notebooks, "--model", MINILM, "--texts", folder / "texts.txt", *flags, "--out", folder / "out")
    assert (folder / "out/index.html").exists(), done.stderr
    return folder / "out"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return report_of(tmp_path_factory.mktemp("defect"), ["embedding_parity", "triage"], WRONG_POOLING, "st")


@pytest.mark.parametrize("name", ["index", "embedding_parity", "triage"])
def test_a_page_fits_a_phone_and_reads_as_prose(phone, report, name):
    requests = []
    phone.on("request", lambda request: requests.append(request.url))
    phone.goto((report / f"{name}.html").as_uri())
    phone.evaluate("document.querySelectorAll('details').forEach(folded => folded.open = true)")
    assert phone.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    phone.evaluate("document.querySelectorAll('pre.file').forEach(file => file.remove())")
    text = phone.inner_text("body")
    assert "`" not in text and "**" not in text
    assert "1 defect found." in phone.inner_text(".lead") and phone.locator(".lead").bounding_box()["y"] < 200
    assert text[text.index("floor") - 5 :].startswith('The "floor" is the error that rounding alone gives.')
    assert not re.search(r": (embedding \d|trying known|loading|starting)|it/s", text)
    assert phone.evaluate("document.images.length && [...document.images].every(image => image.naturalWidth)")
    assert all(url.startswith(("file:", "data:")) for url in requests)


def test_the_report_links_the_issue_the_script_and_every_figure(phone, report):
    phone.goto((report / "index.html").as_uri())
    links = {Path(unquote(urlsplit(url).path)) for url in phone.evaluate("[...document.links].map(link => link.href)")}
    assert phone.inner_text(".lead") == "1 defect found." and all(link.is_file() for link in links)
    assert links >= {report / "issue.md", *report.glob("figures/*.png"), *report.glob("repro/*.py")}


def test_an_engine_that_failed_is_never_under_a_green_headline(phone, tmp_path):
    phone.goto((report_of(tmp_path, ["embedding_parity"], "st", "hf:device=cuda:99") / "index.html").as_uri())
    headline = phone.locator(".lead")
    assert headline.inner_text() == "1 engine could not run."
    assert headline.evaluate("lead => getComputedStyle(lead).color") != GREEN
    assert "hf:device=cuda:99" in phone.locator(".card").first.inner_text()


class Notebook:
    """An open notebook. JupyterLab draws only the cells in view, so outputs are read from its model."""

    def __init__(self, page, folder):
        self.page, self.folder = page, folder
        tags = [cell["metadata"].get("tags", []) for cell in self.cells()]
        self.parameters = next(index for index, own in enumerate(tags) if "parameters" in own)

    def _panel(self, expression, argument=None):
        return self.page.evaluate(f"argument => (panel => {expression})(jupyterapp.shell.currentWidget)", argument)

    def cells(self):
        return self._panel("panel.model.toJSON().cells")

    def write(self, index, source):
        self._panel(f"panel.model.cells.get({index}).sharedModel.setSource(argument)", source)

    def set(self, **values):
        source = self.cells()[self.parameters]["source"]
        for name, value in values.items():
            source, found = re.subn(rf"(?m)^{name} = .*", f"{name} = {value!r}".replace("\\", "\\\\"), source)
            assert found
        self.write(self.parameters, source)

    def run(self, command, index=0):
        """Returns what the cells from `index` on show afterwards."""
        self._panel("(panel.content.deselectAll(), panel.content.activeCellIndex = argument)", index)
        self.page.evaluate("command => jupyterapp.commands.execute(command).then(() => {}, () => {})", command)
        self.page.wait_for_function(IDLE)
        return self.shown(index)

    def run_all(self):
        return self.run("notebook:run-all-cells")

    def shown(self, first=0):
        lines = []
        for output in (output for cell in self.cells()[first:] for output in cell.get("outputs", [])):
            data = output.get("data", {})
            lines += [output.get("text", ""), data.get("text/markdown") or data.get("text/plain", "")]
            lines += output.get("traceback", [])
        return "\n".join(lines)

    def code_cells(self):
        return [n for n, cell in enumerate(self.cells()) if cell["cell_type"] == "code"]


@contextlib.contextmanager
def jupyterlab(folder):
    port, token = free_port(), secrets.token_hex()
    env = {**os.environ, "PYTHONPATH": str(ROOT), "JUPYTER_TOKEN": token}
    env |= {name: str(folder / name) for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")}
    command = [sys.executable, "-m", "numdrift", "lab", "--no-browser", "--port", str(port)]
    command += ["--", "--expose-app-in-browser"]
    with (folder / "lab.log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
    try:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for _ in range(240):
            with contextlib.suppress(OSError), direct.open(f"http://127.0.0.1:{port}/api", timeout=5):
                break
            assert server.poll() is None, (folder / "lab.log").read_text()
            time.sleep(0.5)
        addresses = {c.laddr.ip for c in psutil.Process(server.pid).net_connections() if c.status == "LISTEN"}
        assert addresses == {"127.0.0.1"}
        yield f"http://127.0.0.1:{port}/lab/tree/01_embedding_parity.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait(60)


@pytest.fixture(scope="module")
def opened(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    with jupyterlab(folder) as url, browser.new_page(viewport={"width": 1200, "height": 900}) as page:
        page.set_default_timeout(300_000)
        page.goto(url)
        page.wait_for_function(IDLE)
        yield Notebook(page, folder / "numdrift-notebooks")


@pytest.fixture
def notebook(opened):
    """After one good run. All tests share the kernel, as a user's attempts do."""
    opened.set(model=MINILM, texts=SHORT, engines=[WRONG_POOLING])
    assert "defect" in opened.run_all()
    return opened


def test_a_run_in_jupyterlab_writes_a_report_and_shows_where(notebook):
    index = Path(re.search(r"The report is\s+(\S+index\.html)", html.unescape(notebook.shown()))[1])
    assert "1 defect found." in (notebook.folder / index).read_text()
    assert "```python" in (notebook.folder / index).with_name("issue.md").read_text()


def test_the_report_can_be_read_inside_jupyterlab(notebook):
    index = Path(re.search(r"The report is\s+(\S+index\.html)", html.unescape(notebook.shown()))[1])
    page, path = notebook.page, str((notebook.folder / index).relative_to(notebook.folder))
    page.evaluate("path => jupyterapp.commands.execute('docmanager:open', {path}).then(() => {})", path)
    viewer = page.frame_locator(".jp-HTMLViewer iframe")
    try:
        for name, words in (("Show the script", "def from_engine"), ("Show issue.md", "**Actual:**")):
            viewer.get_by_text(name, exact=True).click()
            assert words in viewer.locator("body").inner_text()
        for link in viewer.locator("a:visible").all():
            link.click(force=True)
        assert viewer.locator(".lead").inner_text() == "1 defect found."
    finally:
        page.evaluate("jupyterapp.shell.currentWidget.close()")


@pytest.mark.parametrize(
    ("bad", "advice"), [({"engines": ["vlm"]}, "Did you mean `vllm`?"), ({"model": f"{MINILM}-typo"}, f"{MINILM}-typo")]
)
def test_after_a_bad_parameter_no_cell_shows_the_old_verdict(notebook, bad, advice):
    notebook.set(**bad)
    shown = notebook.run_all()
    assert advice in shown and "defect" not in shown
    for index in notebook.code_cells()[2:]:  # and none does when the user runs on, cell by cell
        assert "defect" not in notebook.run("notebook:run-cell", index)
    assert "`report` was cleared" in notebook.shown()


def test_a_changed_parameter_is_refused_until_all_cells_have_run(notebook):
    notebook.set(engines=["hf:dtype=float32"])
    notebook.run("notebook:run-cell", notebook.parameters)
    shown = notebook.run("notebook:run-all-below", notebook.code_cells()[2])
    assert "you changed `engines`" in shown and "defect" not in shown
    shown = notebook.run_all()
    assert "rounding" in shown and "defect" not in shown.lower().replace("no defect", "") and WRONG_POOLING not in shown
