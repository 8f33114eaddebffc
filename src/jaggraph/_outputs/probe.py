"""Computes the first batch of a finished output again, to see changes that no setting shows.

Those are changes of code: of `transform`, say, or of the model's `forward`.
"""

from typing import Any, NamedTuple

import numpy as np
from lightning.pytorch import Trainer

from jaggraph._batch.assembly import one_batch
from jaggraph._outputs.extra_step import extra_step
from jaggraph._outputs.outputs import Lists, to_rows
from jaggraph._outputs.targets import Target
from jaggraph._prepare.program import Fitted
from jaggraph._splits.split import Split

_EVENTS = 64
# Another kind of device rounds in another way, and so may turn a close call in a few events.
_TOLERANCE, _TOLERANCE_IN_16_BITS, _SHARE_THAT_MAY_DIFFER = 2e-3, 5e-2, 0.05


class Probe(NamedTuple):
    """What an output keeps of its first predictions. JSON can hold it.

    Attributes:
        first: The `entry` of the input's first row.
        rows: The row of each event in its input.
        sums: For each output and each event, a weighted sum of its values, and one of their magnitudes.
    """

    first: int
    rows: list[int]
    sums: dict[str, list[list[float]]]

    @classmethod
    def of(cls, predictions: Any, first: int) -> "Probe":
        """`predictions` are the Arrow rows of one batch."""
        predictions = predictions[:_EVENTS]
        names = [name for name in predictions.schema.names if name != "entry"]
        sums = {name: list(map(_sums, predictions[name].to_pylist())) for name in names}
        return cls(first, (predictions["entry"].to_numpy() - first).tolist(), sums)

    def agrees_with(self, other: "Probe", tolerance: float) -> bool:
        """Whether `other` begins with the same events and predictions."""
        count = len(self.rows)
        if self.rows != other.rows[:count] or self.sums.keys() != other.sums.keys():
            return False
        differs = np.zeros(count, bool)
        for name in self.sums:
            own = np.array(self.sums[name])
            theirs = np.array(other.sums[name][:count])
            differs |= (np.abs(own - theirs) > tolerance * own[:, 1].mean()).any(axis=1)
        return bool(differs.mean() <= _SHARE_THAT_MAY_DIFFER)


def _sums(value: Any) -> list[float]:
    values = np.nan_to_num(np.array(value, np.float64).reshape(-1), posinf=0, neginf=0)
    weights = 1 + np.cos(np.arange(len(values))) / 2  # so that the order of the values counts
    return [float(values @ weights), float(np.abs(values) @ weights)]


def predicts_alike(
    stored: Probe, target: Target, trainer: Trainer, split: Split, fitted: Fitted, lists: Lists
) -> bool:
    """Whether the model gives those predictions again, as far as that can be told."""
    tolerance = _TOLERANCE_IN_16_BITS if "16" in str(trainer.precision) else _TOLERANCE

    def predicted(rows: list[int]) -> Probe:
        batch = one_batch(split.rows_at(target.first + np.unique(rows)), split.program, fitted)
        return Probe.of(to_rows(*extra_step(trainer, batch), split.recipe, lists), target.first)

    now = predicted(stored.rows)
    if stored.agrees_with(now, tolerance):
        return True
    if stored.rows != now.rows[: len(stored.rows)]:
        return False
    # A model that draws random numbers, or that looks at the rest of the batch, cannot be judged.
    half = stored.rows[: (len(stored.rows) + 1) // 2]
    return not predicted(half).agrees_with(now, tolerance)
