"""The rows that a fraction for `val` or `test` takes out of `train`."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from jaggraph._order.hashing import Integers, scrambled
from jaggraph._spec.options import SMALLEST_FRACTION


@dataclass(frozen=True)
class Share:
    """One split's rows, by their numbers alone.

    `val` takes one row out of every run of `1 / val` rows, chosen by a hash so that a label that repeats
    with the same period is not favoured. `test` does the same among the rows that are left.
    """

    split: str
    val: float = 0
    test: float = 0

    def before(self, rows: Integers) -> Integers:
        """How many of the split's rows have a number below each of `rows`."""
        val = _taken(rows, self.val, 0)
        if self.split == "val":
            return val
        test = _taken(rows - val, self.test / (1 - self.val), 1 << 62)
        return test if self.split == "test" else rows - val - test

    def chosen(self, start: int, stop: int) -> np.typing.NDArray[np.bool_]:
        """Which of the rows from `start` to `stop` are the split's."""
        return np.diff(self.before(np.arange(start, stop + 1))) > 0


def _taken(rows: Integers, fraction: float, salt: int) -> Integers:
    if not fraction:
        return np.zeros_like(rows)
    taken, among = Fraction(fraction).limit_denominator(round(1 / SMALLEST_FRACTION)).as_integer_ratio()
    run = rows * taken // among
    start, stop = -(-run * among // taken), -(-(run + 1) * among // taken)
    return run + (start + scrambled(run + salt) % (stop - start) < rows)
