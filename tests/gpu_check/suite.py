"""The tests that the suite skips where there is no CUDA device. They need pytest, which is optional."""

import runpy
from collections import Counter
from importlib.util import find_spec

from tests.gpu_check.machine import ROOT
from tests.gpu_check.processes import Result


class CudaTests:
    """A pytest plugin that keeps the tests whose `skipif` names CUDA, and counts how they end."""

    def __init__(self) -> None:
        self.outcomes = Counter()

    def pytest_collection_modifyitems(self, items) -> None:
        items[:] = [
            item
            for item in items
            if any("CUDA" in mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif"))
        ]

    def pytest_runtest_logreport(self, report) -> None:
        if report.when == "call" or not report.passed:
            self.outcomes[report.outcome] += 1


def run(device: str) -> Result:
    if find_spec("pytest") is None:
        return Result("skipped", "pytest is not installed")
    import pytest

    files, notes = [], []
    for path in sorted(ROOT.glob("tests/**/test_*.py")):
        if "cuda.is_available()" in path.read_text():
            try:
                runpy.run_path(str(path))
                files.append(str(path))
            except ModuleNotFoundError as error:
                notes.append(f"{path.name} left out, as it needs {error.name}")
    assert files, f"no CUDA test can be imported: {notes}"
    plugin = CudaTests()
    code = pytest.main(["-q", "-p", "no:cacheprovider", *files], [plugin])
    detail = ", ".join([*(f"{count} {outcome}" for outcome, count in plugin.outcomes.items()), *notes])
    if code != 0 or (device == "cuda" and not plugin.outcomes["passed"]):
        return Result("FAILED", detail)
    return Result("ok" if plugin.outcomes["passed"] else "skipped", detail)
