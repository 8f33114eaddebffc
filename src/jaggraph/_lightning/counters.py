"""Mends the loop counters of a checkpoint before Lightning restores them.

The loader's position is Lightning's epoch and batch number. But left alone, Lightning counts an epoch that
`max_steps` cut short as done, counts an epoch twice if it is resumed at its end with `max_steps` set, and
after a resume from a last batch no longer recognises the middle of an epoch. So every checkpoint is brought
to one of the two states that resume rightly: inside an epoch, or between two.
"""

from collections.abc import Callable
from typing import Any

_STAGES = ("ready", "started", "processed", "completed")


def mend(loop: dict[str, Any], length: float, carry_on: Callable[[int, int], int | None] | None) -> None:
    """`length` is the number of batches in an epoch when `loop` was saved.

    If the order has changed since, `carry_on` is given the epoch and the batches done. It returns the batch
    to start from, or None to end the epoch. Lightning counts on from there to the usual length, so its
    epoch ends where the data does.
    """
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    now, done = epochs["current"], batches["current"]["processed"]
    if batches["current"]["ready"] > done:  # an exception in the middle of a batch
        batches["is_last_batch"] = False
        for scope in ("total", "current"):
            batches[scope].update(dict.fromkeys(_STAGES, batches[scope]["processed"]))
    ended = batches["is_last_batch"] or done >= length
    closed = now["processed"] == now["started"]
    validating = not closed and done == batches["current"]["completed"] and carry_on is None
    between = now["ready"] > now["started"] or (closed and not done) or (ended and not validating)
    if carry_on is not None and not between:
        start = carry_on(now["started"] - 1, done)
        if start is None:
            between = True
        else:
            batches["current"] = {stage: batches["current"][stage] + start - done for stage in _STAGES}
    if between:
        for scope in epochs.values():
            scope.update(dict.fromkeys(_STAGES, scope["started"]))
        if done > batches["current"]["completed"]:
            loop["epoch_loop.state_dict"]["_batches_that_stepped"] += 1
        batches["total"]["completed"] = batches["total"]["processed"]
        batches.update(current=dict.fromkeys(_STAGES, 0), is_last_batch=False)
    else:
        for scope in epochs.values():
            scope.update(processed=scope["started"] - 1, completed=scope["started"] - 1)
    # Lightning would skip as many validation batches as were done, but keeps none of their results.
    loop["epoch_loop.val_loop.batch_progress"].update(current=dict.fromkeys(_STAGES, 0), is_last_batch=False)
