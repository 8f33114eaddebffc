"""The plans on integers alone."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from jaggraph._order.lanes import MOST_LANES, EventIndex, cut_lanes
from jaggraph._order.plans import PassPlan, apportion
from jaggraph._order.stream import StreamPlan
from tests.order.portions import order_of


def units(window):
    return [(s.group, s.pass_number, s.lane, unit) for s in window.spans for unit in range(s.start, s.stop)]


def steps(windows):
    return [(window, ends) for window, bounds, _ in windows for ends in pairwise(bounds)]


@pytest.mark.parametrize("seed", range(20))
def test_apportioning_is_exact_monotone_and_proportional(seed):
    sizes = np.random.default_rng(seed).integers(1, 40, 1 + seed).tolist()
    table = np.array([apportion(position, sizes) for position in range(sum(sizes) + 1)])
    assert table.sum(axis=1).tolist() == list(range(len(table)))
    assert table[-1].tolist() == sizes
    assert (np.diff(table, axis=0) >= 0).all()
    assert np.abs(table - np.outer(np.arange(len(table)), sizes) / sum(sizes)).max() < 3


@pytest.mark.parametrize("training", [True, False])
def test_a_pass_repeats_nothing_and_leaves_out_less_than_a_global_batch(training):
    rng = np.random.default_rng(0)
    for _ in range(600):
        lanes = rng.integers(1, rng.choice([4, 60]), rng.integers(1, 6)).tolist()
        total, batch, size = sum(lanes), int(rng.integers(1, 12)), int(rng.integers(1, 50))
        world = int(rng.integers(1, min(total, 5) + 1))
        plans = [
            PassPlan(lanes, order_of(batch, size, world, training, training=training), rank)
            for rank in range(world)
        ]
        windows = [[window for window, *_ in plan.portions(3)] for plan in plans]
        read = [unit for own in windows for window in own for unit in units(window)]
        batches = [[n for window in own for n in window.batches] for own in windows]
        assert len(read) == len(set(read)) == total
        assert [len(own) for own in batches] == [plan.steps for plan in plans]
        assert all(1 <= n <= batch + (batch == 2 and training) for own in batches for n in own)
        assert all(sum(w.batches) <= len(units(w)) for own in windows for w in own)
        left_out = total - sum(map(sum, batches))
        assert left_out < world * batch if training and world > 1 else left_out == 0
        if training or batch > 1:
            assert len({plan.steps for plan in plans}) == 1
        if training and world == 1:
            assert min(batches[0]) >= min(2, batch, total)
        start = int(rng.integers(plans[0].steps + 1))
        assert steps(plans[0].portions(3, start)) == steps(plans[0].portions(3))[start:]


def test_a_stream_goes_through_whole_passes_of_each_group_in_its_share():
    rng = np.random.default_rng(1)
    for _ in range(150):
        groups = [rng.integers(1, 15, rng.integers(1, 4)).tolist() for _ in range(rng.integers(1, 4))]
        shares = rng.integers(1, 9, len(groups)).tolist()
        batch, size, world = (int(n) for n in rng.integers(1, [6, 30, 6]))
        plans = [
            StreamPlan(groups, shares, order_of(batch, size, world, True), rank, 40) for rank in range(world)
        ]
        windows = [window for plan in plans for window, *_ in plan.portions(0)]
        assert all(len(units(window)) == sum(window.batches) for window in windows)
        read = [unit for window in windows for unit in units(window)]
        assert len(read) == len(set(read))
        for group, lanes in enumerate(groups):
            passes = Counter(turn for own, turn, *_ in read if own == group)
            assert all(passes[turn] == sum(lanes) for turn in range(len(passes) - 1))
            assert abs(passes.total() - len(read) * shares[group] / sum(shares)) <= 2 * world
        whole = steps(plans[0].portions(0)) + steps(plans[0].portions(1))
        assert whole == steps(
            StreamPlan(groups, shares, order_of(batch, size, world, True), 0, 80).portions(0)
        )
        assert steps(plans[0].portions(1, 7)) == whole[47:]


def test_a_billion_events_on_512_ranks_are_all_planned_once():
    index = EventIndex.of_events(np.full(100_000, 10_000))
    lanes = [lane.units for lane in cut_lanes(index, [np.zeros(100_000, int)], order_of(1, 1, 512))]
    plans = [PassPlan(lanes, order_of(512, 100_000, 512), rank) for rank in range(512)]
    ends = [0] * len(lanes)
    for each in (each for plan in plans for window, *_ in plan.portions(0) for each in window.spans):
        assert each.start == ends[each.lane]
        ends[each.lane] = each.stop
    assert ends == lanes
    assert (len(lanes), sum(lanes), {plan.steps for plan in plans}) == (MOST_LANES, 10**9, {3814})


@pytest.mark.parametrize("seed", range(20))
def test_lanes_hold_every_row_group_with_events_and_span_no_named_groups(seed):
    rng = np.random.default_rng(seed)
    events = rng.integers(0, 5, rng.integers(1, 300)) ** 4
    events[-1] += 1
    named = np.sort(rng.integers(0, 1 + 3 * seed, len(events)))
    lanes = cut_lanes(EventIndex.of_events(events), [np.arange(len(events)), named], order_of(1, 1, 1))
    assert np.concatenate([lane.row_groups for lane in lanes]).tolist() == np.flatnonzero(events).tolist()
    assert all(len(set(named[lane.row_groups])) == 1 for lane in lanes)
    assert len(lanes) <= max(MOST_LANES, len(set(named)))
