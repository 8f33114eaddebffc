"""Runs a function in a process of its own, to learn its peak memory.

The processes are forked from one that has done the imports and nothing else, so each starts at once.
"""

import multiprocessing
import os
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["benchmarks.jets"])


def peak(work: Callable[[], int], warm_up: Callable[[], object] = int) -> tuple[int, int]:
    """What `work` returns, and by how many MiB it raised the resident memory at its highest.

    `warm_up` runs first, so that what it loads is not counted. The process gets the caller's cores.
    """
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        return pool.submit(_measure, work, warm_up, os.sched_getaffinity(0)).result()


def _measure(work: Callable[[], int], warm_up: Callable[[], object], cores: set[int]) -> tuple[int, int]:
    os.sched_setaffinity(0, cores)
    warm_up()
    before = status("VmRSS")
    return work(), (status("VmHWM") - before) >> 10


def status(field: str, thread: Any = None) -> int:
    """A number that Linux keeps about this process, or about one of its threads."""
    path = Path(f"/proc/self/task/{thread}/status" if thread else "/proc/self/status")
    return int(re.findall(rf"^{field}:\s*(\d+)", path.read_text(), re.MULTILINE)[0])
