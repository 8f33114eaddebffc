"""Puts a plan's portions together into batches, on integers alone."""

from itertools import pairwise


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
