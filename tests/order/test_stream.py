"""Handing a stream over to other ranks, on integers alone."""

from collections import Counter

import numpy as np
import pytest

from jaggraph._order.stream import StreamPlan
from tests.order.portions import batches_of, order_of


def units_of(window):
    units = [(s.group, s.pass_number, s.lane, unit) for s in window.spans for unit in range(s.start, s.stop)]
    assert len(units) == sum(window.batches)
    return units


def batches(plan, epoch, start):
    return batches_of(plan.portions(epoch, start), units_of)


@pytest.mark.parametrize("seed", range(5))
def test_after_any_handovers_every_pass_has_each_unit_once(seed):
    rng = np.random.default_rng(seed)
    for _ in range(8):
        groups = [rng.integers(1, 30, rng.integers(1, 4)).tolist() for _ in range(rng.integers(1, 4))]
        shares, size = rng.integers(1, 5, len(groups)).tolist(), int(rng.integers(30, 150))
        seen, plan, epoch, stop = [], None, 0, 0
        for epochs in (*rng.integers(0, 3, rng.integers(1, 5)), 25):
            batch, window, world = (int(n) for n in rng.integers(1, [6, 60, 5]))
            order = order_of(batch, window, world, True, True)
            plans = [
                StreamPlan(groups, shares, order, rank, size // (batch * world)) for rank in range(world)
            ]
            plans = [plan.handed_to(each, epoch, stop) for each in plans] if plan else plans
            plan = plans[0]
            start = plan.handover.step - epoch * plan.steps
            last = (epoch + int(epochs)) * plan.steps + int(rng.integers(plan.steps))
            last, stop = divmod(max(last, plan.handover.step), plan.steps)
            for number in range(epoch, last + 1):
                for each in plans:
                    own = batches(each, number, start)
                    assert [len(units) for units in own] == [batch] * (plan.steps - start)
                    assert batches(each, number, start + 1) == own[1:]
                    seen += [
                        unit for units in own[: stop - start if number == last else None] for unit in units
                    ]
                start = 0
            epoch = last
        assert len(seen) == len(set(seen))
        for group, lanes in enumerate(groups):
            passes = Counter(turn for own, turn, *_ in seen if own == group)
            unfinished = 2 + window * world // sum(lanes)
            assert all(passes[turn] == sum(lanes) for turn in range(max(passes) - unfinished))
