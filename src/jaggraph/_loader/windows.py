"""The loader's side of the first stage: it shares each window out among the readers, and waits for them."""

import weakref
from collections import deque
from collections.abc import Sequence
from threading import Event

from jaggraph._dataset.reader import check_unchanged
from jaggraph._loader.parcels import Parcel, Post
from jaggraph._loader.preparing import Preparation
from jaggraph._loader.reading import ReadTask, WindowReader
from jaggraph._loader.workers import start_worker
from jaggraph._order.plans import Window
from jaggraph._order.segments import Locator, Sharing


class LoadedWindow:
    """A window that is being read, or has been. Its memory is used again once this object is dropped.

    Attributes:
        parcels: As in a `BuildTask`.
        growth: How many times their usual size the batches have, if large events are drawn often.
    """

    def __init__(self, window: Window, post: Post, num_readers: int) -> None:
        self.window = window
        self.parcels = [post.new("loader"), *(post.new(f"reader {number}") for number in range(num_readers))]
        self.growth = 1
        weakref.finalize(self, _release, post, self.parcels)
        with post.filling(self.parcels[0]) as put:
            put(window)


def _release(post: Post, parcels: Sequence[Parcel]) -> None:
    for parcel in parcels:
        post.release(parcel)


class Readers:
    """`count` workers that read the windows in turn; with 0, the caller does. They are processes if `forks`.

    Under `mix` or `epoch_size`, the next epoch goes on with their open row groups and their latest window.
    """

    def __init__(self, preparation: Preparation, post: Post, count: int, forks: bool) -> None:
        schedule = preparation.schedule
        self.preparation = preparation
        self.post = post
        self.are_forked = forks
        self._cancel = Event()
        num_readers = max(min(count, len(schedule.index.events)), 1)
        # A reader holds several times the bytes of what it prepares. Less than half a chunk would be slow.
        chunk_share = 1 if num_readers == 1 else 1 / 2
        self._readers = [WindowReader(preparation, self._cancel, chunk_share) for _ in range(num_readers)]
        self._workers = [
            start_worker(reader, post, "read", forks, may_be_thread=count > 0) for reader in self._readers
        ]
        self._locator = Locator(schedule.lanes, schedule.index, schedule.weights, schedule.order)
        self._sharing = Sharing(num_readers, schedule.retained)
        self._epochs = 0
        self._latest: LoadedWindow | None = None
        self._under_way: deque[LoadedWindow] = deque()

    def start_epoch(self) -> None:
        """Raises if a file whose events are held in memory has changed."""
        self._epochs += 1
        unchanged: set[int] = set()
        for number in self.preparation.in_memory:
            check_unchanged(self.preparation.schedule.split.dataset.reader(number), unchanged)

    def begin(self, window: Window) -> None:
        """Starts to read a window, unless that has been done. They must be finished in the same order."""
        if self._is_latest(window) or any(loaded.window == window for loaded in self._under_way):
            return
        self.preparation.claim_cache()
        segments = list(self._locator.segments(window.spans))
        lanes = frozenset(span.lane for span in window.spans)
        tasks = [ReadTask([], lanes, self._epochs) for _ in self._workers]
        for segment, reader in zip(segments, self._sharing.readers(segments), strict=True):
            tasks[reader].segments.append(segment)

        loaded = LoadedWindow(window, self.post, len(self._workers))
        self._under_way.append(loaded)
        for worker, task, parcel in zip(self._workers, tasks, loaded.parcels[1:], strict=True):
            worker.submit(task, parcel)

    def finish(self, window: Window, following: Window | None = None) -> LoadedWindow:
        """The window, once it has been read. A reader that has done its part goes on to `following`."""
        if self._latest is not None and self._is_latest(window):
            return self._latest
        self._latest = None
        self.begin(window)
        if following is not None:
            self.begin(following)
        loaded = self._under_way[0]
        assert loaded.window == window
        for worker in self._workers:
            growth, written = worker.wait()
            loaded.growth = max(loaded.growth, round(growth))
            if self.preparation.cache is not None:
                self.preparation.cache.note(written)
        self._latest = self._under_way.popleft()
        return loaded

    def _is_latest(self, window: Window) -> bool:
        return self._latest is not None and self._latest.window == window

    def rest(self) -> None:
        """Between two epochs. Threads end, but processes wait, as they hold the open row groups."""
        for worker in self._workers:
            worker.rest()

    def stop(self) -> None:
        """Begins to end the workers, wherever they are."""
        self._cancel.set()
        for worker in self._workers:
            worker.stop()

    def close(self) -> None:
        """Ends the workers, closes the files and frees the memory."""
        self.stop()
        self.rest()
        for reader in self._readers:
            reader.close()
        self._latest = None
        self._under_way.clear()
        self.post.close()
