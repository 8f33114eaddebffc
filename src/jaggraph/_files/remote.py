"""Fetches bytes and listings from any fsspec file system, with bounded retries for remote ones.

Two things about a read are up to whoever started it, however many readers lie in between: whether it has been
cancelled, and whether it may keep a file open. `reading` sets both, for the thread that it is used in.
"""

import io
import os
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from threading import Event, RLock
from typing import Any

import tenacity
from fsspec import AbstractFileSystem
from fsspec.asyn import reset_lock
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

ATTEMPTS = 8
_FINAL = (  # the failures that waiting cannot mend
    FileNotFoundError,
    PermissionError,
    IsADirectoryError,
    NotADirectoryError,
    ValueError,
    TypeError,
    NotImplementedError,
)
_ABSENT = (404, 410)
_DENIED = (401, 403)
_BUSY = (408, 425, 429)

_cancel: ContextVar[Event | None] = ContextVar("cancel", default=None)
_may_hold_open: ContextVar[bool] = ContextVar("may_hold_open", default=True)


@contextmanager
def reading(cancel: Event | None, hold_open: bool) -> Iterator[None]:
    """Within this block, setting `cancel` ends any wait for a remote file.

    Without `hold_open`, no file stays open between two batches. A generator follows the block in which it is
    advanced, not the one in which it was made.
    """
    cancel_token = _cancel.set(cancel)
    hold_token = _may_hold_open.set(hold_open)
    try:
        yield
    finally:
        _may_hold_open.reset(hold_token)
        _cancel.reset(cancel_token)


def holding_nothing_open() -> AbstractContextManager[None]:
    """`reading` without `hold_open`, which is cancelled as the block around it is."""
    return reading(_cancel.get(), hold_open=False)


def may_hold_open() -> bool:
    return _may_hold_open.get()


def raise_if_cancelled() -> None:
    cancel = _cancel.get()
    if cancel is not None and cancel.is_set():
        raise CancelledError


class NoRanges(ValueError):
    """The server can only send whole files."""


def patiently(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `call` up to `ATTEMPTS` times, with about a minute of waiting, then raises `ConnectionError`.

    A failure that waiting cannot mend is raised at once. Cancelling ends the waiting: see `reading`.
    """
    cancel = _cancel.get() or Event()
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        stop=tenacity.stop_after_attempt(ATTEMPTS) | tenacity.stop_when_event_set(cancel),
        sleep=tenacity.sleep_using_event(cancel),
        wait=tenacity.wait_exponential(multiplier=0.5),
    )
    try:
        return retrying(attempt, lambda: call(*args, **kwargs))
    except tenacity.RetryError as error:
        raise ConnectionError(
            f"gave up after {ATTEMPTS} attempts: {error.last_attempt.exception()}"
        ) from None


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, Exception) and not isinstance(error, _FINAL)


def ask(fs: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    """Calls a method of a file system `patiently`, from any thread or process."""

    def call() -> Any:
        with borrowed(fs) as usable:
            return getattr(usable, method)(*args, **kwargs)

    return patiently(call)


def modified_time(fs: Any, path: str) -> float | None:
    """When a file was written, in seconds; `None` if its file system does not tell."""
    try:
        return float(ask(fs, "modified", path).timestamp())
    except NotImplementedError:
        return None


def attempt(call: Callable[[], Any]) -> Any:
    """Calls `call`, and raises its error as a type that tells whether another attempt may succeed."""
    try:
        return call()
    except Exception as error:
        # fsspec reports every failure of an HTTP request as `FileNotFoundError`, with the truth as its cause.
        cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
        status = _status(cause)
        if status in _ABSENT:
            raise FileNotFoundError(f"the server answers HTTP {status}") from None
        if status and (status >= 500 or status in _BUSY):
            raise OSError(f"the server answers HTTP {status}") from None
        if status in _DENIED:
            raise PermissionError(f"access is denied (HTTP {status}). Check the credentials") from None
        if status:
            raise ValueError(f"the server refuses the request (HTTP {status})") from None
        # By name, because each cloud's client has its own types and none need be installed.
        if "Credential" in type(cause).__name__:
            raise PermissionError(f"{cause}. Give credentials in storage_options") from None
        if type(cause).__name__ in ("ParamValidationError", "BadZipFile"):
            raise ValueError(str(cause)) from None
        if type(cause).__module__.startswith("aiohttp") or isinstance(cause, TimeoutError):
            raise cause from None
        raise


def _status(error: BaseException) -> int | None:
    """The HTTP status in an error of aiohttp, gcsfs, requests or httpx."""
    response = getattr(error, "response", None)
    candidates = (
        getattr(error, "status", None),
        getattr(response, "status_code", None),
        vars(error).get("code"),
    )
    return next((status for status in candidates if isinstance(status, int) and 400 <= status < 600), None)


class RangeFile(io.RawIOBase):
    """A file that fetches exactly the bytes asked for, and holds nothing open.

    Retrying happens here, below the decoder, so it can neither repeat nor skip an event.
    """

    def __init__(self, fs: Any, path: str, size: int) -> None:
        self._fs = fs
        self._path = path
        self.size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        stop = self.size if size < 0 else self._position + size
        data = self.between(self._position, stop)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def between(self, start: int, stop: int) -> bytes:
        """Bytes `start:stop`, or as many as the file has. Several threads may call this at once."""
        stop = min(stop, self.size)
        if start >= stop:
            return b""
        if isinstance(self._fs, LocalFileSystem):
            return self._fetch(start, stop)
        data: bytes = patiently(self._fetch, start, stop)
        return data

    def _fetch(self, start: int, stop: int) -> bytes:
        if isinstance(self._fs, LocalFileSystem):
            with open(self._path, "rb") as stream:
                stream.seek(start)
                data = stream.read(stop - start)
        else:
            with borrowed(self._fs) as fs:
                data = self._fetch_remote(fs, start, stop)
        if len(data) != stop - start:
            raise OSError(f"asked for {stop - start} bytes and got {len(data)}")
        return data

    def _fetch_remote(self, fs: Any, start: int, stop: int) -> Any:
        if "http" in fs.protocol:
            # Unlike `cat_file`, this notices a server that ignores the range before downloading everything.
            with fs.open(self._path, block_size=stop - start, cache_type="none", size=self.size) as stream:
                stream.seek(start)
                try:
                    return stream.read(stop - start)
                except ValueError:
                    raise NoRanges(
                        'the server does not serve byte ranges. Put "filecache::" before the URL'
                    ) from None
        if getattr(fs.cat_file, "__func__", None) is AbstractFileSystem.cat_file:
            # The inherited method opens the file, which by default reads megabytes ahead.
            return fs.cat_file(self._path, start=start, end=stop, cache_type="none")
        return fs.cat_file(self._path, start=start, end=stop)


# Sharing a file system between threads and forked processes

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
            _, fs = _reopened[id(fs)]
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
    _lock = RLock()
    _reopened = {}
    # The thread of fsspec's event loop did not come along. Older releases, such as 2024.6, would wait for it.
    reset_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
