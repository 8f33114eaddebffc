"""Times the sides of a comparison in turn, since a machine's speed drifts."""

import gc
import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

CORES = sorted(os.sched_getaffinity(0))


@contextmanager
def cores(count: int) -> Iterator[None]:
    """Holds this thread, and the threads and processes that it starts, to that many cores."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, CORES[-count:])
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def rates(sides: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, float]:
    """Each side's median work per second, after one untimed turn. A side returns the work that it did."""
    found: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(repeats + 1):
        for name, side in sides.items():
            gc.collect()
            start = time.perf_counter()
            work = side()
            found[name].append(work / (time.perf_counter() - start))
    return {name: statistics.median(each[1:]) for name, each in found.items()}


def table(title: str, header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    """Prints Markdown."""
    names = list(header)
    lines = ["| " + " | ".join(row) + " |" for row in (names, ["---"] * len(names), *rows)]
    print(f"\n### {title}\n", *lines, sep="\n", flush=True)
