import gc
import os
from pathlib import Path

import pytest

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["MPLBACKEND"] = "Agg"
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Forking would take most of the time of thousands of tiny epochs, and hide the calls that tests count.
# The tests that have the fixture `forked` get worker processes, as users do.
os.environ["JAGGRAPH_WORKERS"] = "threads"


def pytest_addoption(parser):
    parser.addoption("--few-seeds", action="store_true", help="run only the first six seeds of each test")


def pytest_collection_modifyitems(config, items):
    def is_late(item):
        return hasattr(item, "callspec") and item.callspec.params.get("seed") in range(6, 1000)

    if config.getoption("--few-seeds"):
        config.hook.pytest_deselected(items=[item for item in items if is_late(item)])
        items[:] = [item for item in items if not is_late(item)]


def pytest_collection_finish():
    """Or every full garbage collection would walk through all that torch and the rest have imported."""
    gc.freeze()


@pytest.fixture(scope="session")
def real():
    """The folder of real sample files."""
    if not os.environ.get("JAGGRAPH_TEST_DATA"):
        pytest.skip("JAGGRAPH_TEST_DATA is not set")
    return Path(os.environ["JAGGRAPH_TEST_DATA"])


@pytest.fixture
def forked(monkeypatch):
    """Workers are processes, as in a new program: earlier tests may have started polars' threads."""
    monkeypatch.delenv("JAGGRAPH_WORKERS")
    monkeypatch.setattr("jaggraph._loader.forking._has_thread_pools", lambda: False)
    gc.collect()  # which ends the threads of loaders that were dropped


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("JAGGRAPH_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def _no_seed():
    """`seed_everything` leaves its value in the environment, where it would decide the next test's order."""
    yield
    os.environ.pop("PL_GLOBAL_SEED", None)
