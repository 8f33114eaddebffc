"""A loader's workers. Each does its tasks in order: in the caller, on a thread, or in a forked process.

The work is the same code in all three. It decides nothing, so batches do not depend on the workers.
"""

import ctypes
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from queue import SimpleQueue
from typing import Any, Protocol

import numpy as np
import torch

from jaggraph._loader import pickling
from jaggraph._loader.forking import THREADS_INSTEAD, has_our_threads
from jaggraph._loader.parcels import Parcel, Post, Put
from jaggraph._workers import Threads, give_way

# It gets a task and a function that takes each result, and returns a small report.
Work = Callable[[Any, Put], Any]

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_CHECK_SECONDS = 0.2  # how often a parent and its worker look whether the other is still there


class Worker(Protocol):
    def submit(self, task: Any, parcel: Parcel) -> None:
        """Adds a task, whose results are to go into `parcel`."""

    def wait(self) -> Any:
        """The report of the oldest task, once it is done. If the task failed, this raises its error."""

    def rest(self) -> None:
        """Between two epochs: ends a thread, which the next task starts again."""

    def stop(self) -> None:
        """Begins to end the worker for good. `rest` then waits until it is gone."""


def start_worker(work: Work, post: Post, name: str, forks: bool, may_be_thread: bool) -> Worker:
    """A process if it `forks` and the system allows that. `post` must then be a `SharedPost`.

    Otherwise it is a thread, or if it may not be one, the work is done in the caller.
    """
    if forks and not has_our_threads():
        with suppress(OSError):
            return _InProcess(work, post, name)
    return _OnThread(work, post, name) if may_be_thread else _InCaller(work, post)


def _do(work: Work, post: Post, task: Any, parcel: Parcel) -> Any:
    with post.filling(parcel) as put:
        return work(task, put)


class _InCaller:
    """Does a task when it is waited for."""

    def __init__(self, work: Work, post: Post) -> None:
        self._work = work
        self._post = post
        self._tasks: deque[tuple[Any, Parcel]] = deque()

    def submit(self, task: Any, parcel: Parcel) -> None:
        self._tasks.append((task, parcel))

    def wait(self) -> Any:
        return _do(self._work, self._post, *self._tasks.popleft())

    def rest(self) -> None:
        pass

    def stop(self) -> None:
        self._tasks.clear()


class _OnThread:
    def __init__(self, work: Work, post: Post, name: str) -> None:
        self._work = work
        self._post = post
        self._name = name
        self._thread: Threads | None = None
        self._futures: deque[Future[Any]] = deque()

    def submit(self, task: Any, parcel: Parcel) -> None:
        if self._thread is None:
            self._thread = Threads(1, self._name, give_way)
        self._futures.append(self._thread.submit(_do, self._work, self._post, task, parcel))

    def wait(self) -> Any:
        return self._futures.popleft().result()

    def rest(self) -> None:
        if self._thread is not None:
            self._thread.close()
            self._thread = None

    def stop(self) -> None:
        while self._futures:
            self._futures.pop().cancel()


# The warnings that workers have given, so that Python's filters can show each once
_WARNED: dict[Any, Any] = {}


class _InProcess:
    """A fork inherits the work, so that needs no pickling, and may hold lambdas."""

    def __init__(self, work: Work, post: Post, name: str) -> None:
        context = multiprocessing.get_context("fork")
        self._connection, other_end = context.Pipe()
        arguments = (work, post, other_end, os.getpid())
        self._process = context.Process(target=_serve, args=arguments, name=f"jaggraph-{name}", daemon=True)
        # This runs once, in this process alone: also when the worker is collected, and before Python exits.
        self._end = Finalize(self, _end, (self._process, self._connection), exitpriority=0)
        self._parent = os.getpid()
        self._is_stopped = False
        with other_end, warnings.catch_warnings():
            # torch always has threads. `forking.py` looks for those that matter.
            warnings.filterwarnings("ignore", ".*is multi-threaded", DeprecationWarning)
            self._process.start()

    def submit(self, task: Any, parcel: Parcel) -> None:
        with suppress(ConnectionError):  # `wait` will say that the worker has died.
            self._connection.send((task, parcel))

    def wait(self) -> Any:
        try:
            # A process that the worker has started may keep the connection open after its death.
            while not self._connection.poll(_CHECK_SECONDS):
                if not self._process.is_alive():
                    raise EOFError
            report, error, warned = pickling.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            raise self._death() from None
        for message, category, filename, line in warned:
            warnings.warn_explicit(message, category, filename, line, registry=_WARNED)
        if error is not None:
            raise error.unpacked()
        return report

    def _death(self) -> RuntimeError:
        self._process.join(1)
        code = self._process.exitcode or 0
        cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with the code {code}"
        advice = f"If one of your functions cannot run in a forked process, {THREADS_INSTEAD}."
        if code == -signal.SIGKILL:
            advice = "If memory ran out, lower shuffle_buffer or num_workers."
        return RuntimeError(f"the loader's worker process {self._process.pid} died: it {cause}. {advice}")

    def rest(self) -> None:
        if self._is_stopped:
            self._end()

    def stop(self) -> None:
        if not self._is_stopped and os.getpid() == self._parent:
            self._is_stopped = True
            self._process.kill()


def _end(process: BaseProcess, connection: Connection) -> None:
    """A worker holds nothing that must be saved, and our files on disk appear whole or not at all."""
    if process.pid is not None:
        process.kill()
        process.join()
        with suppress(ValueError):  # It seems to live on if the program ignores SIGCHLD.
            process.close()
    connection.close()


def _serve(work: Work, post: Post, connection: Connection, parent: int) -> None:
    """All that a worker process does."""
    _settle_in()
    messages: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_listen, args=[connection, messages, parent], daemon=True).start()
    warned: list[tuple[Any, ...]] = []

    def note_warning(message: Any, category: Any, filename: str, lineno: int, *_: Any) -> None:
        warned.append((str(message), category, filename, lineno))

    warnings.showwarning = note_warning  # type: ignore[assignment]
    with suppress(ConnectionError):  # The parent is gone.
        while True:
            task, parcel = pickle.loads(messages.get())
            report = None
            packed_error = None
            try:
                report = _do(work, post, task, parcel)
            except BaseException as error:
                packed_error = pickling.PackedError.of(error)
            for stream in (sys.stdout, sys.stderr):  # or what the user's functions print could be lost
                with suppress(AttributeError, ValueError, OSError):
                    stream.flush()
            connection.send_bytes(pickling.dumps((report, packed_error, warned)))
            warned.clear()


def _settle_in() -> None:
    """Makes a fork of the training process a worker."""
    # A collection would write to all inherited objects, and so copy their memory. It might also close them.
    gc.freeze()

    # Ctrl-C and SLURM's signals reach all processes. What the training process handles is its own business.
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_IGN)

    # OpenMP's threads did not come along, and would be waited for.
    torch.set_num_threads(1)

    # Otherwise every worker would draw the same numbers, and again in every epoch. `random` does this itself.
    np.random.seed()
    torch.default_generator.seed()

    _keep_freed_memory()
    give_way()


def _keep_freed_memory() -> None:
    """A worker frees and needs the same megabytes again and again, and fresh pages are slow to get."""
    with suppress(AttributeError):  # Only glibc has `mallopt`.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def _listen(connection: Connection, messages: SimpleQueue[bytes], parent: int) -> None:
    """Takes tasks also while the worker is busy, or both sides could wait for room to send.

    It ends the worker when the parent is gone. One that is killed cannot do that itself.
    """
    try:
        while os.getppid() == parent:
            if connection.poll(_CHECK_SECONDS):
                messages.put(connection.recv_bytes())
    finally:
        os._exit(1)
