"""Range reads from remote files, with bounded retries."""

import io
from collections.abc import Callable
from threading import Event
from typing import Any

import tenacity

ATTEMPTS = 8
_FINAL = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, ValueError, TypeError)


def patiently(call: Callable[..., Any], *args: Any, stop: Event | None = None, **kwargs: Any) -> Any:
    """Calls `call` up to `ATTEMPTS` times, with about a minute of waiting in all, then raises `OSError`.

    Setting `stop` ends the waiting.
    """
    stop = stop or Event()
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda e: isinstance(e, Exception) and not isinstance(e, _FINAL)),
        stop=tenacity.stop_after_attempt(ATTEMPTS) | tenacity.stop_when_event_set(stop),
        sleep=tenacity.sleep_using_event(stop),
        wait=tenacity.wait_exponential(multiplier=0.5),
    )
    try:
        return retrying(call, *args, **kwargs)
    except tenacity.RetryError as error:
        raise OSError(f"gave up after {ATTEMPTS} attempts: {error.last_attempt.exception()}") from None


class RangeFile(io.RawIOBase):
    """A file that fetches exactly the bytes asked for.

    Retrying happens here, below the decoder, so it can neither repeat nor skip an event.
    """

    def __init__(self, fs: Any, path: str, size: int, stop: Event | None = None) -> None:
        self._fs, self._path, self._size, self._stop, self._at = fs, path, size, stop, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        start, stop = self._at, self._size if size < 0 else min(self._at + size, self._size)
        data: bytes = patiently(self._fetch, start, stop, stop=self._stop) if start < stop else b""
        self._at += len(data)
        return data

    def _fetch(self, start: int, stop: int) -> bytes:
        data: bytes = self._fs.cat_file(self._path, start=start, end=stop)
        if len(data) != stop - start:
            raise OSError(f"asked for {stop - start} bytes and got {len(data)}")
        return data
