import os
from pathlib import Path

import pytest

from numdrift.engines import pool

os.environ.setdefault("OMP_NUM_THREADS", "1")  # two test processes share the cores
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def pytest_collection_modifyitems(items):
    for item in items:
        if not item.get_closest_marker("engine"):
            item.add_marker(pytest.mark.no_engine)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NUMDRIFT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
    pool.close()


@pytest.fixture(scope="session")
def out(tmp_path_factory):
    """One report folder for runs in this process, which lets them share warm workers."""
    return str(tmp_path_factory.mktemp("report"))


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from tiny_models import TinyModels

    return TinyModels(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def old_vllm():
    python = os.environ.get("NUMDRIFT_TEST_OLD_VLLM")
    if not python:
        pytest.skip("set NUMDRIFT_TEST_OLD_VLLM to an interpreter with vLLM 0.8.5; its recorded captures are tested")
    return str(Path(python).absolute())
