"""Mends the loop counters of a checkpoint before Lightning restores them.

The loader's position is Lightning's epoch and batch number. But left alone, Lightning counts an epoch that
`max_steps` cut short as done, counts an epoch twice if it is resumed at its end with `max_steps` set, and
after a resume from a last batch no longer recognises the middle of an epoch. A save on SLURM's requeue signal
can even come between two counters that belong together. So every checkpoint is brought to one of the two
states that resume rightly: inside an epoch, or between two.
"""

from collections.abc import Callable, Mapping
from typing import Any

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
    epochs, batches = loop["epoch_progress"], loop[_BATCHES]
    now, done = epochs["current"], batches["current"]["processed"]
    closed, tidy = now["processed"] == now["started"], done == batches["current"]["completed"]
    # The mark of the last batch is set when that is fetched, before it is counted.
    ended = done >= saved["length"] or (batches["is_last_batch"] and (closed or not tidy))
    opening = saved["opening"] or now["ready"] > now["started"]
    between = opening or ended or (closed and not done)
    epoch = now["ready"] - 1 if opening else now["started"] - (not between)
    start = carry_on(epoch, 0 if between else done)
    if ended and tidy and not (opening or closed) and length == saved["length"]:
        _enter_epoch(loop, epoch - 1, done, last=True)  # whose validation is still to come
        return int(epoch - 1)
    if between or start is None:
        _end_epoch(loop, epoch + (not between))
        return int(epoch - between)
    _enter_epoch(loop, epoch, start, last=False)
    return int(epoch)


def _settle_batch(loop: dict[str, Any], stepped: bool) -> None:
    """A batch that was under way counts as done if the optimizer had `stepped`, and else as not begun."""
    batches = loop[_BATCHES]
    total, current = batches["total"], batches["current"]
    # Each stage is counted in `total` first, and then in `current`.
    earlier = min(total[stage] - current[stage] for stage in _STAGES)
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
    total.update({stage: earlier + current[stage] for stage in _STAGES})


def _enter_epoch(loop: dict[str, Any], epoch: int, start: int, last: bool) -> None:
    batches = loop[_BATCHES]
    jump = start - batches["current"]["processed"]
    batches.update(current={stage: batches["current"][stage] + jump for stage in _STAGES}, is_last_batch=last)
    for scope in loop["epoch_progress"].values():
        scope.update(ready=epoch + 1, started=epoch + 1, processed=epoch, completed=epoch)
    _restart_validation(loop)


def _end_epoch(loop: dict[str, Any], epochs_done: int) -> None:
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
