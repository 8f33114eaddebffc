"""Times the sides of a comparison in turn, since a machine's speed drifts."""

import gc
import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain

CORES = sorted(os.sched_getaffinity(0))
SCALE = 1.0  # the command's --scale

Sides = Mapping[str, Callable[[], float]]  # each does its work once, and returns how much that was


def scaled(count: int) -> int:
    """That many rows at full size, and fewer under `--scale`."""
    return max(1, round(count * SCALE))


@contextmanager
def cores(count: int) -> Iterator[None]:
    """Holds this thread, and the threads and processes that it starts, to that many cores."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, CORES[-count:])
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def turns(sides: Sides, repeats: int, tidy: Callable[[], object] = gc.collect) -> dict[str, list[float]]:
    """Each side's work per second in each turn. `tidy` runs before every side, and is not timed."""
    found: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(repeats):
        for name, side in sides.items():
            tidy()
            start = time.perf_counter()
            work = side()
            found[name].append(work / (time.perf_counter() - start))
    return found


def rates(sides: Sides, repeats: int) -> dict[str, float]:
    """Each side's median work per second, after one untimed turn."""
    return {name: statistics.median(each[1:]) for name, each in turns(sides, repeats + 1).items()}


def fastest(settings: Sides, repeats: int = 1) -> str:
    """The name of the setting that was fastest in any turn. Gives a rival its best setting."""
    found = turns(settings, repeats)
    return max(found, key=lambda name: max(found[name]))


def spread(values: Sequence[float], style: str = ".2f") -> str:
    """The median, then the least and the greatest: `0.52 (0.48 to 0.55)`."""
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """The spread of two sides' ratios, each of which is taken within one turn."""
    return spread([a / b for a, b in zip(above, below, strict=True)])


def typical(values: Sequence[float]) -> str:
    return f"{statistics.median(values):,.0f}"


def table(title: str, header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    """Prints Markdown, each row as soon as it is known."""
    names = list(header)
    print(f"\n### {title}\n")
    for row in chain([names, ["---"] * len(names)], rows):
        print("| " + " | ".join(row) + " |", flush=True)
