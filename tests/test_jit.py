"""Kernels run and stay right whatever happens to their cache. A failure here may mean that Numba changed."""

import os
import runpy
import subprocess
import sys
from types import ModuleType

import numba
import numpy as np
import pytest

SOURCE = "from jaggraph._jit import kernel\n@kernel\ndef first(values):\n    return values[0] + STEP\n"
INTEGERS, FLOATS = np.array([1]), np.array([1.5])


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    return lambda: [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


@pytest.fixture
def fresh(tmp_path, cache):
    """Gives the kernel as a new process would have it."""
    path = tmp_path / "kernels.py"
    path.write_text(SOURCE)
    return lambda step=1: runpy.run_path(str(path), {"STEP": step}, "<dynamic>")["first"]


def was_cached(kernel):
    return not kernel.stats.cache_misses


def test_the_next_process_loads_what_numba_compiled(fresh):
    assert fresh()(INTEGERS) == 2
    kernel = fresh()
    assert kernel(INTEGERS) == 2 and was_cached(kernel)


def test_a_changed_file_or_constant_is_compiled_again(fresh, tmp_path):
    assert (fresh()(INTEGERS), fresh(step=2)(INTEGERS)) == (2, 3)
    (tmp_path / "kernels.py").write_text(SOURCE.replace("[0]", "[-1]"))
    assert fresh(step=2)(np.array([1, 7])) == 9


def test_a_change_to_an_imported_module_is_compiled_again(cache, tmp_path):
    (tmp_path / "kernels.py").write_text(SOURCE.replace("STEP", "steps.STEP"))
    steps = ModuleType("jaggraph.steps")
    steps.__file__ = str(tmp_path / "steps.py")
    for steps.STEP in (1, 2):
        (tmp_path / "steps.py").write_text(f"STEP = {steps.STEP}")
        kernel = runpy.run_path(str(tmp_path / "kernels.py"), {"steps": steps}, "<dynamic>")["first"]
        assert kernel(INTEGERS) == 1 + steps.STEP


def test_a_kernel_runs_on_a_full_disk_and_leaves_nothing_behind(fresh, cache):
    resource = pytest.importorskip("resource")
    kernel, limits = fresh(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        result = kernel(INTEGERS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (result, cache()) == (2, [])


@pytest.mark.parametrize("length", [0, 1000])
def test_a_damaged_file_is_replaced(fresh, cache, length):
    fresh()(INTEGERS)
    for path in cache():
        path.write_bytes(path.read_bytes()[:length])
    assert fresh()(INTEGERS) == 2
    kernel = fresh()
    assert kernel(INTEGERS) == 2 and was_cached(kernel)


@pytest.mark.parametrize("step", [0, 1])
def test_two_signatures_saved_at_once_are_both_sound(fresh, monkeypatch, step):
    # A second kernel compiles and saves just as the first has renamed a file, or is about to.
    replace, waiting = os.replace, [fresh()]

    def interrupted(source, target):
        if step:
            replace(source, target)
        if waiting:
            waiting.pop()(FLOATS)
        if not step:
            replace(source, target)

    monkeypatch.setattr(os, "replace", interrupted)
    fresh()(INTEGERS)
    kernel = fresh()
    assert (kernel(INTEGERS), kernel(FLOATS), waiting) == (2, 2.5, [])
    assert was_cached(kernel)


def test_a_new_process_runs_cached_kernels_without_importing_the_compiler(tmp_path):
    script = (
        "import sys, numpy as np; from jaggraph._order.mixing import pack; weights = np.array([3, 3, 1, 1]);"
        "batches = pack(weights, np.array([0, 1, 0, 1]), 2, 4, np.random.default_rng(0), True, None);"
        "print([weights[each].tolist() for each in batches], 'numba.np.linalg' in sys.modules)"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    runs = [subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) for _ in "12"]
    assert [each.strip() for each in runs] == [f"[[3, 1], [3, 1]] {compiled}" for compiled in (True, False)]
