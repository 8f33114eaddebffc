"""Lets threads and forked processes use one fsspec file system."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from threading import RLock
from typing import Any

from fsspec.implementations.dirfs import DirFileSystem

# These make a request for each call, as the asynchronous ones do. Others may have just one open file or
# connection, as archives and FTP do, and would give one thread the bytes that another asked for.
_THREAD_SAFE = {"file", "memory", "hf", "hdfs", "webhdfs", "github"}

_lock = RLock()  # one for all, because file systems that are layered share what lies beneath them
_reopened: dict[int, tuple[Any, Any]] | None = None  # after a fork: each file system and its replacement


@contextmanager
def borrowed(fs: Any) -> Iterator[Any]:
    """`fs`, or its equal in a forked process. Other threads wait, unless it is known to be thread-safe."""
    if _reopened is not None:
        with _lock:
            # The parent's open files would share their position with ours.
            if id(fs) not in _reopened:
                _reopened[id(fs)] = fs, type(fs)(*fs.storage_args, **fs.storage_options)
            fs = _reopened[id(fs)][1]
    with nullcontext() if _is_thread_safe(fs) else _lock:
        yield fs


def protocol_of(fs: Any) -> str:
    return fs.protocol if isinstance(fs.protocol, str) else str(fs.protocol[0])


def _is_thread_safe(fs: Any) -> bool:
    if isinstance(fs, DirFileSystem):
        return _is_thread_safe(fs.fs)
    return type(fs).async_impl or protocol_of(fs) in _THREAD_SAFE


def _after_fork() -> None:
    global _lock, _reopened
    _lock, _reopened = RLock(), {}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
