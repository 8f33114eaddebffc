"""How the GPU check runs its steps. CI rehearses the steps themselves."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.gpu_check.processes import Result, Running, Step


def behave(ways):
    """A step in which each rank does what `ways` says."""
    way = ways[int(os.environ["LOCAL_RANK"])]
    if way == "raise":
        raise ValueError("wrong\nedges")
    if way == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if way == "hang":
        time.sleep(600)
    return Result("ok", "all is well")


@pytest.mark.parametrize(
    ("ways", "seconds", "expected"),
    [
        (["pass", "pass"], 300, Result("ok", "all is well")),
        (["hang", "raise"], 300, Result("FAILED", "rank 1: ValueError: wrong edges")),
        (["pass", "crash"], 300, Result("FAILED", "rank 1: exit code -9")),
        (["pass", "hang"], 1, Result("FAILED", "ran out of time")),
    ],
)
def test_a_step_passes_only_if_every_rank_does_and_leaves_no_process(ways, seconds, expected, tmp_path):
    step = Step("title", "tests.test_gpu_check:behave", {"ways": ways}, ranks=2)
    before = multiprocessing.active_children()
    running = Running(step, multiprocessing.get_context("spawn"), tmp_path / "logs")
    assert running.result(time.monotonic() + seconds) == expected
    assert multiprocessing.active_children() == before


def test_with_no_gpu_it_says_so_and_fails(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu_check", "--logs", tmp_path],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "No GPU" in done.stderr
