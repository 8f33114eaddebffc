"""Counts how often each of the loader's threads takes the GIL.

Beside a busy Python loop, a thread that wants the GIL must sleep until the loop gives it up, and Linux counts
each thread's sleeps. A thread that takes the GIL a known number of times tells how many sleeps make one
hand-over. Waiting for work or for a lock is a sleep too, so the counts are a little high.
"""

import sys
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from resource import RUSAGE_SELF, RUSAGE_THREAD, getrusage
from typing import Any

from benchmarks.processes import status
from benchmarks.timing import table

_SLEEPS = "voluntary_ctxt_switches"


def show(loaders: Mapping[str, Callable[[], Any]]) -> None:
    each = _sleeps_per_handover()
    counts = {name: _sleeps_per_batch(loader()) for name, loader in loaders.items()}
    threads = list(dict.fromkeys(thread for found in counts.values() for thread in found))
    table(
        f"GIL hand-overs per batch, by thread (a hand-over is {each:.1f} sleeps)",
        ["Loader", *threads],
        ([name, *(f"{found.get(key, 0) / each:.1f}" for key in threads)] for name, found in counts.items()),
    )


@contextmanager
def _busy_loop() -> Iterator[dict[str, int]]:
    """Gives each thread's sleeps by name. The loop notes them often, as a count ends with its thread."""
    running, interval, sleeps = True, sys.getswitchinterval(), dict[str, int]()

    def spin() -> None:
        while running:
            until = time.perf_counter() + 0.03
            while time.perf_counter() < until:
                pass
            for thread in threading.enumerate():
                with suppress(OSError):
                    sleeps[thread.name] = status(_SLEEPS, thread.native_id)

    busy = threading.Thread(target=spin, name="busy")
    sys.setswitchinterval(0.0005)  # the usual 5 ms would make an epoch take minutes
    busy.start()
    try:
        yield sleeps
    finally:
        running = False
        busy.join()
        sys.setswitchinterval(interval)


def _sleeps_per_handover(count: int = 500) -> float:
    data = bytes(1 << 20)
    with _busy_loop():
        before = getrusage(RUSAGE_THREAD).ru_nvcsw
        for _ in range(count):
            zlib.crc32(data)  # which gives up the GIL once
        return (getrusage(RUSAGE_THREAD).ru_nvcsw - before) / count


def _sleeps_per_batch(loader: Any) -> dict[str, float]:
    process, caller = getrusage(RUSAGE_SELF).ru_nvcsw, getrusage(RUSAGE_THREAD).ru_nvcsw
    with _busy_loop() as threads:
        batches = sum(1 for _ in loader)
    found = Counter[str]()
    found["all"] = getrusage(RUSAGE_SELF).ru_nvcsw - process - threads["busy"]
    found["caller"] = getrusage(RUSAGE_THREAD).ru_nvcsw - caller
    for name, sleeps in threads.items():
        if name.startswith("jaggraph-"):
            found[name.split("-")[1]] += sleeps
    return {name: sleeps / batches for name, sleeps in found.items()}
