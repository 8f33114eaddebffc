"""Runs a function in a process of its own, to learn the peak memory of that and of its workers.

The process is a new interpreter, as a user's is. A fork would also count the imports' pages that it copies.
"""

import multiprocessing
import os
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil

_SAMPLE_SECONDS = 0.03


def peak(work: Callable[[], int], warm_up: Callable[[], object] = int) -> tuple[int, int]:
    """What `work` returns, and by how many MiB it raised the memory at its highest, over all processes.

    `warm_up` runs first, so that what it loads is not counted. The process gets the caller's cores.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        process = psutil.Process(pool.submit(_warmed_up, warm_up, os.sched_getaffinity(0)).result())
        before = highest = _memory(process)
        result = pool.submit(work)
        while wait([result], _SAMPLE_SECONDS).not_done:
            highest = max(highest, _memory(process))
        return result.result(), (highest - before) >> 20


def _warmed_up(warm_up: Callable[[], object], cores: set[int]) -> int:
    os.sched_setaffinity(0, cores)
    import_module("benchmarks.jets")  # and with it torch and jaggraph, so that they are not counted
    warm_up()
    return os.getpid()


def _memory(process: psutil.Process) -> int:
    """The bytes of a process and its children, less mapped files. A shared page counts once."""
    total = 0
    for member in [process, *process.children(recursive=True)]:
        with suppress(OSError):  # A worker has just ended.
            text = Path(f"/proc/{member.pid}/smaps_rollup").read_text()
            total += sum(map(int, re.findall(r"^Pss_(?:Anon|Shmem):\s*(\d+)", text, re.MULTILINE)))
    return total << 10


def status(field: str, thread: Any = None) -> int:
    """A number that Linux keeps about this process, or about one of its threads."""
    path = Path(f"/proc/self/task/{thread}/status" if thread else "/proc/self/status")
    return int(re.findall(rf"^{field}:\s*(\d+)", path.read_text(), re.MULTILINE)[0])
