"""Puts a plan's portions together into batches, on integers alone."""

from itertools import pairwise

from jaggraph._order.settings import OrderSettings


def order_of(batch, window, world, shuffles=False, cut_short=False, training=True):
    """The settings for batches and windows of so many units."""
    return OrderSettings(
        world=world,
        batch_units=batch,
        window_units=window,
        shuffle_buffer=window if shuffles else 0,
        cut_short=cut_short,
        training=training,
    )


def batches_of(portions, units_of):
    """Each batch as a list of units. `units_of` lists those of a window, in the order that they come in."""
    found, begun = [], []
    for window, bounds, unfinished in portions:
        units = units_of(window)
        own = [units[a:b] for a, b in pairwise(bounds)]
        own[0] = begun + own[0]
        begun = own.pop() if unfinished else []
        found += own
    assert not begun
    return found
