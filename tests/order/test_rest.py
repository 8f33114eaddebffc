"""Finishing an epoch on other layouts, on integers alone."""

from itertools import product

import numpy as np
import pytest

from jaggraph._order.plans import PassPlan
from jaggraph._order.rest import RestPlan
from jaggraph._order.stream import StreamPlan
from tests.order.portions import batches_of, order_of

EPOCH = 2


def units_of(window):
    return [(s.pass_number, s.lane, unit) for s in window.spans for unit in range(s.start, s.stop)]


def batches(plan, start):
    return batches_of(plan.portions(EPOCH, start), units_of)


def plan_of(lanes, order, epoch_size):
    if epoch_size is None:
        return lambda rank: PassPlan(lanes, order, rank)
    steps = epoch_size // (order.batch_units * order.world)
    return lambda rank: StreamPlan([lanes[:1], lanes[1:]], [1, 2], order, rank, steps)


@pytest.mark.parametrize("epoch_size", [None, 130])
def test_no_unit_comes_twice_and_less_than_a_global_batch_is_left_out(epoch_size):
    rng = np.random.default_rng(0)
    grid = list(product([1, 2, 3, 5], [1, 2, 7]))
    for before, after in product(grid, grid):
        lanes, window = rng.integers(3, 90, 3).tolist(), int(rng.choice([1, 20, 1000]))
        layouts = [before, after, *(grid[n] for n in rng.integers(len(grid), size=rng.integers(3)))]
        makers = [
            plan_of(lanes, order_of(batch, window, world, True), epoch_size) for world, batch in layouts
        ]
        whole = [unit for rank in range(before[0]) for each in batches(makers[0](rank), 0) for unit in each]
        seen, stopped = [], []
        for number, ((world, batch), maker) in enumerate(zip(layouts, makers, strict=True)):
            plans = [maker(rank) for rank in range(world)]
            if stopped:
                plans = [RestPlan(makers[0], stopped, plan, True) for plan in plans]
            (first,) = {plan.first_step if stopped else 0 for plan in plans}
            steps = plans[0].steps
            stop = steps if number == len(layouts) - 1 else int(rng.integers(first, max(steps, first + 1)))
            for plan in plans:
                own = batches(plan, first)
                assert 0 <= first == steps - len(own)
                assert all(min(batch, 2) <= len(each) <= batch + (batch == 2) for each in own) or not stopped
                assert batches(plan, stop) == own[stop - first :]
                seen += [unit for each in own[: stop - first] for unit in each]
            if stop == steps:
                break
            stopped.append((plans[0] if not stopped else maker(0), stop))
        assert len(seen) == len(set(seen))
        assert epoch_size is None or set(seen) <= set(whole)
        assert (len(whole) if epoch_size else sum(lanes)) - len(seen) < world * batch


def test_a_rank_of_a_large_job_plans_only_its_own_part_of_the_rest():
    lanes = [10**9 // 32] * 32
    began, now = (plan_of(lanes, order_of(512, 100_000, world, True), None) for world in (512, 300))
    plan = RestPlan(began, [(began(0), 1000)], now(123), True)
    portions = list(plan.portions(0, plan.first_step))
    assert plan.steps - plan.first_step == (10**9 - 1000 * 512 * 512) // (300 * 512)
    assert sum(bounds[-1] - bounds[0] for _, bounds, _ in portions) == (plan.steps - plan.first_step) * 512
    assert len({window.key[1] for window, *_ in portions}) <= 3
