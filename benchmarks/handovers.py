"""Counts how often each of the loader's threads takes the GIL.

Beside a busy Python loop, a thread that wants the GIL must sleep until the loop gives it up, and Linux counts
each thread's sleeps. A thread that takes the GIL a known number of times tells how many sleeps make one
hand-over. Waiting for work or for a lock is a sleep too, so the counts are a little high.
"""

import sys
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from resource import RUSAGE_SELF, RUSAGE_THREAD, getrusage
from typing import Any

from benchmarks.processes import status
from benchmarks.timing import table

_SLEEPS = "voluntary_ctxt_switches"


def show(loaders: Mapping[str, Callable[[], Any]]) -> None:
    with _busy_loop() as busy:
        each = _sleeps_per_handover()
        counts = {name: _sleeps_per_batch(loader(), busy) for name, loader in loaders.items()}
    threads = list(dict.fromkeys(thread for found in counts.values() for thread in found))
    table(
        f"GIL hand-overs per batch, by thread (a hand-over is {each:.1f} sleeps)",
        ["Loader", *threads],
        ([name, *(f"{found.get(key, 0) / each:.1f}" for key in threads)] for name, found in counts.items()),
    )


@contextmanager
def _busy_loop() -> Iterator[threading.Thread]:
    running, interval = True, sys.getswitchinterval()

    def spin() -> None:
        while running:
            pass

    thread = threading.Thread(target=spin)
    sys.setswitchinterval(0.0005)  # the usual 5 ms would make an epoch take minutes
    thread.start()
    try:
        yield thread
    finally:
        running = False
        thread.join()
        sys.setswitchinterval(interval)


def _sleeps_per_handover(count: int = 500) -> float:
    data, before = bytes(1 << 20), getrusage(RUSAGE_THREAD).ru_nvcsw
    for _ in range(count):
        zlib.crc32(data)  # which gives up the GIL once
    return (getrusage(RUSAGE_THREAD).ru_nvcsw - before) / count


def _sleeps_per_batch(loader: Any, busy: threading.Thread) -> dict[str, float]:
    def totals() -> Counter[str]:
        everyone = getrusage(RUSAGE_SELF).ru_nvcsw - status(_SLEEPS, busy.native_id)
        return Counter({"all": everyone, "caller": getrusage(RUSAGE_THREAD).ru_nvcsw})

    batches, before, stages = len(loader), totals(), Counter[str]()
    for number, _ in enumerate(loader, 1):
        if number == batches:  # the threads end with the epoch
            for thread in threading.enumerate():
                if thread.name.startswith("jaggraph-"):
                    stages[thread.name.split("-")[1]] += status(_SLEEPS, thread.native_id)
    return {name: sleeps / batches for name, sleeps in (totals() - before + stages).items()}
