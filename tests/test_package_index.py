"""Other releases of vLLM come from pip's index. Here that is a folder, which tells no upload dates."""

import zipfile

import pytest

from numdrift.engines import releases, wheels
from numdrift.records.errors import EngineError


@pytest.fixture
def index_in_pip_conf(tmp_path, monkeypatch):
    """With two empty wheels that are named like releases."""
    (folder := tmp_path / "simple" / "vllm").mkdir(parents=True)
    for version in ("0.0.1", "0.0.2"):
        with zipfile.ZipFile(folder / f"vllm-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(
                f"vllm-{version}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n"
            )
    (folder / "index.html").write_text("".join(f'<a href="{p.name}">{p.name}</a>' for p in folder.glob("*.whl")))
    (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = {folder.parent.as_uri()}\nextra-index-url =\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS", "UV_DEFAULT_INDEX", "UV_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    wheels.pips_settings.cache_clear()
    yield
    wheels.pips_settings.cache_clear()


def test_releases_are_listed_and_installed_from_the_same_index(index_in_pip_conf):
    assert releases.published() == ["0.0.1", "0.0.2"]
    assert wheels.run_uv("pip", "compile", "-", "--no-header", "--no-annotate", text="vllm").split() == ["vllm==0.0.2"]


def test_without_upload_dates_only_the_newest_release_gets_todays_packages(index_in_pip_conf):
    with pytest.raises(EngineError, match="no upload dates"):
        releases.interpreter("0.0.1")
    assert releases._date_limit("0.0.2") == []
