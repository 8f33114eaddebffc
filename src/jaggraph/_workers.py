"""Threads, and work that the ranks share. The loader's own workers are in `_loader/workers.py`.

No result depends on the number of threads.
"""

import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from tqdm.auto import tqdm

from jaggraph._errors import DataError

T = TypeVar("T")
R = TypeVar("R")
MOST_BY_DEFAULT = 8
THREAD_PREFIX = "jaggraph-"


def usable_cores() -> int:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def default_workers(local_ranks: int) -> int:
    """This rank's share of the machine's cores that the job may use."""
    usable = usable_cores()
    # SLURM may have bound this rank to its share already. So it is the job's cores that the ranks divide.
    share = max(usable, _slurm_cores()) // max(local_ranks, 1)
    return max(1, min(share, usable, MOST_BY_DEFAULT))


def _slurm_cores() -> int:
    """The cores that SLURM has given to all of the job's tasks on this machine, or 0."""
    tasks = _slurm("NTASKS_PER_NODE")
    if not tasks:
        tasks = math.ceil(_slurm("NTASKS") / max(_slurm("NNODES"), 1))
    cores = tasks * _slurm("CPUS_PER_TASK")
    return cores if cores else _slurm("CPUS_ON_NODE")


def _slurm(name: str) -> int:
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else 0


def give_way() -> None:
    """Lets the training loop keep its core when cores are few. Only on Linux is priority a thread's own."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.nice(10)
            # A worker that wakes up then waits for its turn, and does not interrupt the loop.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class Threads:
    """`count` threads, which start when they are first needed. Each calls `initializer` first."""

    def __init__(self, count: int, name: str, initializer: Callable[[], None] | None = None) -> None:
        self._name = f"{THREAD_PREFIX}{name}-{id(self):x}"
        self._process = os.getpid()
        self._pool = ThreadPoolExecutor(count, self._name, initializer)

    def submit(self, function: Callable[..., R], *args: Any) -> Future[R]:
        return self._pool.submit(function, *args)

    def close(self) -> None:
        """Drops the work that has not begun, and waits for the rest."""
        # A forked child has none of the threads, and a lock that one of them held is never released.
        if self._process != os.getpid():
            return
        self._pool.shutdown(wait=False, cancel_futures=True)
        # The garbage collector may call this on a worker, which must not wait for itself or its caller.
        if not threading.current_thread().name.startswith(THREAD_PREFIX):
            # By name, as the pool loses track of a thread if Ctrl-C comes while it is starting.
            for thread in threading.enumerate():
                if thread.name.startswith(f"{self._name}_"):
                    _join(thread)


def _join(thread: threading.Thread) -> None:
    """Gives a thread that has not quite started a second to do so."""
    for _ in range(1000):
        with suppress(RuntimeError):
            return thread.join()
        time.sleep(0.001)
    return None


def with_progress(
    function: Callable[[T], R], tasks: Sequence[T], workers: int, label: str | None, name: str = "scan"
) -> Iterator[R]:
    """`map` on `workers` threads, with a progress bar if there is a `label` and it takes a while."""
    with closing(_mapped(function, tasks, workers, name)) as results:
        yield from tqdm(results, label, len(tasks), leave=False, disable=label is None, delay=0.5)


def _mapped(
    function: Callable[[T], R], tasks: Sequence[T], workers: int, name: str
) -> Generator[R, None, None]:
    """An error comes in its result's turn. With no workers, the caller does the work."""
    if not workers:
        # The built-in `map` would take a StopIteration from `function` for the end of the tasks.
        yield from (function(task) for task in tasks)
        return
    with closing(Threads(workers, name)) as threads:
        futures = deque(threads.submit(function, task) for task in tasks)
        while futures:
            yield futures.popleft().result()


@dataclass(frozen=True)
class Team:
    """Ranks that all make the same calls. By default, this process alone.

    Attributes:
        gather: Gives each rank the value of every rank.
        workers: The threads that each rank works on.
    """

    rank: int = 0
    world: int = 1
    gather: Callable[[Any], list[Any]] = lambda value: [value]
    workers: int = 0

    def each(self, function: Callable[[], R]) -> list[R]:
        """Every rank's result. If one fails, all raise, so that none waits for it."""
        try:
            result = function()
        except Exception as error:
            self.gather((None, str(error)))
            raise
        outcomes = self.gather((result, None))
        for rank, (_, reason) in enumerate(outcomes):
            if reason is not None:
                raise DataError(f"{reason} (on rank {rank})")
        return [result for result, _ in outcomes]

    def map(self, function: Callable[[T], R], tasks: Sequence[T], label: str) -> list[R]:
        """The results of all tasks, in order. They are dealt out to the ranks like cards."""
        my_tasks = tasks[self.rank :: self.world]
        my_label = label if self.rank == 0 else None
        by_rank = self.each(lambda: list(with_progress(function, my_tasks, self.workers, my_label)))
        return [by_rank[number % self.world][number // self.world] for number in range(len(tasks))]
