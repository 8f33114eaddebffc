"""Small plans, worked out by hand. `jaggraph/_order/__init__.py` explains the words.

A unit is written as its lane's letter and its number: "b2" is the third unit of lane 1. The windows are left
unshuffled here, so that each batch can be read off.
"""

from jaggraph._order.plans import PassPlan
from jaggraph._order.rest import RestPlan
from jaggraph._order.stream import StreamPlan
from tests.order.portions import batches_of, order_of


def units_of(window):
    return [f"{'ab'[span.lane]}{unit}" for span in window.spans for unit in range(span.start, span.stop)]


def batches(plan, epoch=0, start=0):
    return [" ".join(units) for units in batches_of(plan.portions(epoch, start), units_of)]


def test_a_window_takes_from_every_lane_in_proportion():
    """Think of a file of 8 signal events and one of 4 background events. Each window has them 2 to 1."""
    plan = PassPlan([8, 4], order_of(batch=3, window=6, world=1), rank=0)

    first, second = (portion.window for portion in plan.portions(epoch=0))
    assert units_of(first) == ["a0", "a1", "a2", "a3", "b0", "b1"]
    assert units_of(second) == ["a4", "a5", "a6", "a7", "b2", "b3"]
    assert first.batches == second.batches == (3, 3)
    assert plan.steps == 4


def test_a_plan_can_start_at_any_batch():
    """This is all that a resume needs. The second window is planned without the first."""
    plan = PassPlan([8, 4], order_of(batch=3, window=6, world=1), rank=0)

    (portion,) = plan.portions(epoch=0, start=3)
    assert portion.bounds == [3, 6]  # the window's second batch
    assert batches(plan, start=3) == ["a7 b2 b3"]


def test_each_rank_gets_a_consecutive_part_of_every_lane():
    order = order_of(batch=3, window=3, world=2)

    assert batches(PassPlan([8, 4], order, rank=0)) == ["a0 a1 b0", "a2 a3 b1"]
    assert batches(PassPlan([8, 4], order, rank=1)) == ["a4 a5 b2", "a6 a7 b3"]


def test_evaluation_gives_every_unit_once_in_equally_many_steps():
    """Five units on two ranks. The rank with two makes its batches smaller, so that both take two steps."""
    order = order_of(batch=2, window=100, world=2, training=False)

    assert batches(PassPlan([5], order, rank=0)) == ["a0", "a1"]
    assert batches(PassPlan([5], order, rank=1)) == ["a2 a3", "a4"]


def test_one_rank_finishes_the_epoch_that_two_began():
    """Two ranks stop after one step of three. What they left is laid end to end, and batched anew."""
    before = order_of(batch=2, window=100, world=2)

    def first_plan(rank):
        return PassPlan([12], before, rank)

    assert batches(first_plan(0)) == ["a0 a1", "a2 a3", "a4 a5"]
    assert batches(first_plan(1)) == ["a6 a7", "a8 a9", "a10 a11"]

    whole_epoch = PassPlan([12], order_of(batch=3, window=100, world=1), rank=0)
    rest = RestPlan(first_plan, [(first_plan(0), 1)], whole_epoch, with_spare=True)
    # The rest takes the epoch's last batch numbers, so that Lightning's counter ends where it always does.
    assert (rest.first_step, rest.steps) == (1, 4)
    assert batches(rest, start=rest.first_step) == ["a2 a3 a4", "a5 a8 a9", "a10 a11"]


def test_a_stream_goes_on_where_the_last_epoch_stopped():
    """With `epoch_size`, an epoch is some steps of an endless stream. Here a pass is 1.5 epochs."""
    plan = StreamPlan([[6]], shares=[1], order=order_of(batch=2, window=2, world=1), rank=0, steps=2)

    assert batches(plan, epoch=0) == ["a0 a1", "a2 a3"]
    assert batches(plan, epoch=1) == ["a4 a5", "a0 a1"]


def test_a_small_group_repeats_to_keep_its_share():
    """With `mix` at 1 to 1, the group of two units is passed over twice while the other is once."""
    plan = StreamPlan([[4], [2]], shares=[1, 1], order=order_of(batch=2, window=2, world=1), rank=0, steps=4)

    assert batches(plan) == ["a0 b0", "a1 b1", "a2 b0", "a3 b1"]


def test_a_handover_lets_other_ranks_finish_the_pass():
    """Two ranks stop in the first epoch of a stream. One rank takes over, and loses or repeats nothing."""
    before = order_of(batch=2, window=4, world=2)
    first_plans = [StreamPlan([[16]], [1], before, rank, steps=2) for rank in range(2)]
    assert batches(first_plans[0]) == ["a0 a1", "a2 a3"]
    assert batches(first_plans[1]) == ["a8 a9", "a10 a11"]

    # An epoch is 8 units either way. Both ranks stopped before batch 1, in the middle of their windows.
    alone = StreamPlan([[16]], [1], order_of(batch=2, window=4, world=1), rank=0, steps=4)
    later = first_plans[0].handed_to(alone, epoch=0, stop=1)

    # The handover has the unused half of each rank's window, and the units that were in no window yet.
    handover = later.handover
    assert [[(piece.start, piece.stop) for piece in pieces] for pieces in handover.pieces] == [[(2, 4)]] * 2
    ((open_pass,),) = handover.open_passes
    assert (open_pass.pass_number, open_pass.ranges) == (0, [(4, 8), (12, 16)])

    # The new rank finishes the epoch with the first, goes on to the second, and only then begins a new pass.
    assert handover.step == 2
    assert batches(later, epoch=0, start=2) == ["a2 a3", "a10 a11"]
    assert batches(later, epoch=1) == ["a4 a5", "a6 a7", "a12 a13", "a14 a15"]
    assert batches(later, epoch=2)[0] == "a0 a1"
