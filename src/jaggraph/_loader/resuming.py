"""Carries on from a checkpoint whose run divided the events in another way, as among other ranks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jaggraph._errors import DataError
from jaggraph._loader.schedule import Schedule
from jaggraph._order.plans import Plan
from jaggraph._order.rest import RestPlan
from jaggraph._order.settings import DIVISION, OrderSettings
from jaggraph._order.stream import StreamPlan

_ENDLESS = 2**62


class EarlierRun(NamedTuple):
    """A run that stopped before batch `stop` of `epoch`."""

    order: OrderSettings
    epoch: int
    stop: int

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any], now: OrderSettings) -> "EarlierRun":
        return cls(now.with_saved(saved), saved["epoch"], saved["stop"])

    def saved(self) -> dict[str, Any]:
        """Its other settings are those of today's run, or it could not be carried on."""
        division = {name: getattr(self.order, name) for name in DIVISION}
        return division | {"epoch": self.epoch, "stop": self.stop}


class Resumed(NamedTuple):
    """A schedule that carries on from earlier runs, and the `steps` it is for, counted over all epochs."""

    schedule: Schedule
    steps: range


def cannot_resume(changes: list[str]) -> DataError:
    return DataError(
        f"the checkpoint is from the middle of an epoch, and these have changed since: {'; '.join(changes)}. "
        'The rest of that epoch would repeat or miss events. Undo the change, or pass if_changed="new_epoch" '
        "to EventDataModule (in jaggraph-train, data.if_changed=new_epoch) to skip to the next epoch."
    )


def hands_over(now: Schedule, orders: Sequence[OrderSettings]) -> bool:
    """Whether runs with those settings, in turn, hand over a whole stream, and not just one epoch.

    A run of order version 2 took over only the epoch.
    """
    return isinstance(now.plan, StreamPlan) and (len(orders) < 2 or orders[1].order_version > 2)


def resumed(
    now: Schedule, runs: Sequence[EarlierRun], schedule_of: Callable[[OrderSettings], Schedule]
) -> Resumed:
    """What follows the earlier `runs`. `schedule_of` makes the schedule that one of them had on rank 0."""
    schedules = [schedule_of(run.order) for run in runs]
    plans: list[Any] = [schedule.plan for schedule in (*schedules, now)]
    first_run = runs[0]

    if hands_over(now, [*(run.order for run in runs), now.order]):
        plan = plans[0]
        for run, later in zip(runs, plans[1:], strict=True):
            plan = plan.handed_to(later, run.epoch, run.stop)
        steps = range(plan.handover.step, _ENDLESS)
    else:
        stopped = [(schedule.plan, run.stop) for schedule, run in zip(schedules, runs, strict=True)]
        plan = RestPlan(schedules[0].plan_of, stopped, now.plan, _takes_up_spare(plans[0], plans[1]))
        epoch_start = first_run.epoch * plan.steps
        steps = range(epoch_start + plan.first_step, epoch_start + plan.steps)

    # The windows are of the lanes that the first ranks read, in the order in which they read them.
    order = replace(now.order, spread=first_run.order.spread)
    return Resumed(replace(now, plan=plan, lanes=schedules[0].lanes, order=order), steps)


def _takes_up_spare(first: Plan, second: Plan) -> bool:
    """Whether the second run also gets the units that the first would have left out."""
    if (first.order.world, first.order.batch_units) == (second.order.world, second.order.batch_units):
        return False  # The same ranks keep their batches.
    # Under a budget, a plan of order version 1 does not show which events those are.
    return first.order.order_version > 1 or not first.order.node_budget
