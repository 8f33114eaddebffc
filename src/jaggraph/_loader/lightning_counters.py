"""Mends the loop counters of a checkpoint before Lightning restores them.

The loader's position is Lightning's epoch and batch number. But left alone, Lightning counts an epoch that
`max_steps` cut short as done, counts an epoch twice if it is resumed at its end with `max_steps` set, and
after a resume from a last batch no longer recognises the middle of an epoch. A save on SLURM's requeue signal
can even come between two counters that belong together. So every checkpoint is brought to one of the two
states that resume rightly: inside an epoch, or between two.
"""

from collections.abc import Callable, Mapping
from typing import Any

# Lightning counts each epoch and batch four times, at these stages, in all ("total") and in "current".
_STAGES = ("ready", "started", "processed", "completed")
_BATCHES = "epoch_loop.batch_progress"


def mend(
    loop: dict[str, Any], saved: Mapping[str, Any], length: int, carry_on: Callable[[int, int], int | None]
) -> int:
    """Changes the counters in `loop`, and returns the epoch that the batch counters then belong to.

    Args:
        saved: The data module's state, which has the epoch's `length` and what `TrainerHost.moment` gave.
        length: The number of batches in an epoch now.
        carry_on: Is given the epoch and the batches done, and returns the batch to start from, or None to
            end the epoch. Lightning counts on from there to the usual length, so its epoch ends where the
            data does.
    """
    _settle_batch(loop, saved["stepped"])
    epochs = loop["epoch_progress"]["current"]
    batches = loop[_BATCHES]
    done = batches["current"]["processed"]

    # 1. Where the run was when it saved.
    epoch_is_closed = epochs["processed"] == epochs["started"]
    batch_is_closed = done == batches["current"]["completed"]
    # The mark of the last batch is set when that is fetched, before it is counted.
    was_last_batch = batches["is_last_batch"] and (epoch_is_closed or not batch_is_closed)
    has_ended = done >= saved["length"] or was_last_batch
    is_opening = saved["opening"] or epochs["ready"] > epochs["started"]
    is_between_epochs = is_opening or has_ended or (epoch_is_closed and done == 0)

    # 2. Where the data goes on.
    if is_opening:
        epoch = epochs["ready"] - 1
    elif is_between_epochs:
        epoch = epochs["started"]
    else:
        epoch = epochs["started"] - 1
    start = carry_on(epoch, 0 if is_between_epochs else done)

    # 3. The counters to match.
    awaits_validation = has_ended and batch_is_closed and not (is_opening or epoch_is_closed)
    if awaits_validation and length == saved["length"]:
        _enter_epoch(loop, epoch - 1, done, last=True)
        return int(epoch - 1)
    if is_between_epochs:
        _end_epoch(loop, epoch)
        return int(epoch - 1)
    if start is None:
        _end_epoch(loop, epoch + 1)
    else:
        _enter_epoch(loop, epoch, start, last=False)
    return int(epoch)


def _settle_batch(loop: dict[str, Any], stepped: bool) -> None:
    """A batch that was under way counts as done if the optimizer had `stepped`, and else as not begun."""
    batches = loop[_BATCHES]
    total = batches["total"]
    current = batches["current"]
    # Each stage is counted in `total` first, and then in `current`.
    in_earlier_epochs = min(total[stage] - current[stage] for stage in _STAGES)
    if current["ready"] > current["processed"]:
        if stepped:
            current.update(started=current["ready"], processed=current["ready"])
        else:
            current.update(dict.fromkeys(_STAGES, current["processed"]))
            batches["is_last_batch"] = False
        automatic = loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
        for steps in (automatic, loop["epoch_loop.manual_optimization.optim_step_progress"]):
            for scope in steps.values():
                scope.update(dict.fromkeys(scope, scope["ready" if stepped else "completed"]))
    total.update({stage: in_earlier_epochs + current[stage] for stage in _STAGES})


def _enter_epoch(loop: dict[str, Any], epoch: int, start: int, last: bool) -> None:
    """Sets the counters to the inside of an epoch, before batch `start`."""
    batches = loop[_BATCHES]
    jump = start - batches["current"]["processed"]
    batches.update(current={stage: batches["current"][stage] + jump for stage in _STAGES}, is_last_batch=last)
    for scope in loop["epoch_progress"].values():
        scope.update(ready=epoch + 1, started=epoch + 1, processed=epoch, completed=epoch)
    _restart_validation(loop)


def _end_epoch(loop: dict[str, Any], epochs_done: int) -> None:
    """Sets the counters to between two epochs."""
    batches = loop[_BATCHES]
    if batches["total"]["processed"] > batches["total"]["completed"]:
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] += 1
    batches["total"] = dict.fromkeys(_STAGES, batches["total"]["processed"])
    batches.update(current=dict.fromkeys(_STAGES, 0), is_last_batch=False)
    for scope in loop["epoch_progress"].values():
        scope.update(dict.fromkeys(_STAGES, epochs_done))
    _restart_validation(loop)


def _restart_validation(loop: dict[str, Any]) -> None:
    """Lightning would skip as many validation batches as were done, but keeps none of their results."""
    loop["epoch_loop.val_loop.batch_progress"].update(current=dict.fromkeys(_STAGES, 0), is_last_batch=False)
