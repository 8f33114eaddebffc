"""Work that the ranks share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from jaggraph._errors import DataError
from jaggraph._workers import with_progress

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Team:
    """Ranks that all make the same calls. `gather` gives each one every rank's value."""

    rank: int = 0
    world: int = 1
    gather: Callable[[Any], list[Any]] = lambda value: [value]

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

    def map(self, function: Callable[[T], R], tasks: Sequence[T], workers: int, label: str) -> list[R]:
        """The results of all tasks, in order, of which this rank ran a share."""
        own, shown = tasks[self.rank :: self.world], None if self.rank else label
        shares = self.each(lambda: list(with_progress(function, own, workers, shown)))
        return [shares[number % self.world][number // self.world] for number in range(len(tasks))]
