"""The refusal of more edges than can be held, before time and memory are spent on them."""

import numpy as np

from jaggraph._neighbors.metric import Integers

# 16 GiB of `edge_index`.
MOST_EDGES = 1 << 30


class TooManyEdges(ValueError):
    """The search is at fault, so no other backend would do better."""


def too_many(count: int, share: float = 1.0) -> TooManyEdges:
    """The error for `count` edges, which were found for that `share` of the centres."""
    total = round(count / share)
    room = f"the limit of {MOST_EDGES:,}" if count > MOST_EDGES else "there is memory for"
    return TooManyEdges(
        f"the graph would have {'about ' if share < 1 else ''}{total:,} edges ({total / 2**26:,.1f} GiB), "
        f"more than {room}. Use a smaller radius, fewer neighbours per node (k or max_num_neighbors), "
        "an edge cut that keeps fewer, or a smaller batch."
    )


def check_count(count: int, share: float = 1.0) -> None:
    if count > MOST_EDGES:
        raise too_many(count, share)


def empty_index(count: int) -> Integers:
    """Room for `count` edges, `[2, count]`."""
    check_count(count)
    try:
        return np.empty((2, count), np.int64)
    except MemoryError:
        raise too_many(count) from None
