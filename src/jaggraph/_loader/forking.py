"""Decides whether a loader's workers are processes. Threads would take the GIL from the training step.

A fork copies only the thread that calls it. Whatever waits for another thread in the child waits for ever.
So where that could happen, the workers are threads.
"""

import multiprocessing
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

import numba

from jaggraph._dataset.reader import files_behind
from jaggraph._files.remote import protocol_of
from jaggraph._splits.split import Split
from jaggraph._workers import THREAD_PREFIX

THREADS_INSTEAD = "set the environment variable JAGGRAPH_WORKERS=threads"

# The file systems that are known to work after a fork. Others may rest on a JVM, gRPC or native threads.
_PROTOCOLS = {"file", "memory", "http", "s3"}
# The beginnings of the names of threads that polars, JAX and TensorFlow would wait for
_THREAD_POOLS = ("polars", "tf_")


def may_fork(runs_user_code: bool) -> bool:
    """Whether this process can have worker processes."""
    choice = os.environ.get("JAGGRAPH_WORKERS") or "processes"
    if choice not in ("processes", "threads"):
        raise ValueError(f'JAGGRAPH_WORKERS must be "processes" or "threads", not "{choice}".')
    # Windows cannot fork, and the system libraries of macOS may crash in a child.
    if choice == "threads" or sys.platform != "linux":
        return False
    if multiprocessing.current_process().daemon:  # as in a `Pool`, whose processes may have no children
        return False
    return not (runs_user_code and _has_thread_pools())


def can_read_after_fork(split: Split) -> bool:
    files = (reader.file for reader in files_behind(split.dataset.readers))
    return all(protocol_of(file.fs) in _PROTOCOLS for file in files)


def has_our_threads() -> bool:
    """Whether another loader or a scan is running on threads, which may hold locks that a worker needs."""
    return any(thread.name.startswith(THREAD_PREFIX) for thread in threading.enumerate())


def _has_thread_pools() -> bool:
    """Whether a library has started threads that the user's functions would need, if they use it."""
    with suppress(ValueError):  # No kernel with `parallel=True` has run.
        if numba.threading_layer() == "omp":
            return True
    for path in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # The thread has just ended.
            if path.read_text().startswith(_THREAD_POOLS):
                return True
    return False
