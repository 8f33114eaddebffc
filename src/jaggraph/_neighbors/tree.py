"""An exact k-d tree, for large events and for float64.

Rounding is monotone, so the distance to a box, computed in the same steps as the distance to a point, is
never more than that to any point inside: pruning needs no tolerance. Splits are stable and by value,
so coincident points end in one leaf, in index order, and are searched for once.
"""

import numpy as np

from jaggraph._jit import inline, kernel
from jaggraph._neighbors.metric import Floats, Integers

LEAF = 24
# The columns of the node table. FIRST is the lowest index below the node. CHILD is the first of
# two adjacent children, or one of the two kinds of leaf.
START, STOP, FIRST, CHILD = range(4)
SCATTERED, COINCIDENT = -1, -2
NOBODY = np.iinfo(np.int64).max


@kernel
def _build(source: Floats, first: int, size: int) -> tuple[Floats, Integers, Integers, Floats]:
    """The tree of `size` rows of `source`: points in leaf order, their indices, nodes and their boxes."""
    width = source.shape[1]
    points, spare = np.empty((size, width), source.dtype), np.empty((size, width), source.dtype)
    order, spare_order = np.empty(size, np.int64), np.empty(size, np.int64)
    for row in range(size):
        order[row] = first + row
        finite = True
        for column in range(width):
            finite &= np.isfinite(source[first + row, column])
        # Points that are not finite are infinitely far from everything, so they may as well coincide.
        for column in range(width):
            points[row, column] = source[first + row, column] if finite else np.inf

    nodes, boxes = np.empty((2 * size, 4), np.int64), np.empty((2 * size, width, 2), source.dtype)
    nodes[0, START], nodes[0, STOP] = 0, size
    node, count = -1, 1
    while node + 1 < count:
        node += 1
        start, stop = nodes[node, START], nodes[node, STOP]
        axis, widest = -1, -1.0
        for column in range(width):
            low = high = points[start, column]
            for row in range(start, stop):
                low, high = min(low, points[row, column]), max(high, points[row, column])
            boxes[node, column, 0], boxes[node, column, 1] = low, high
            if high > low and high - low > widest:
                axis, widest = column, high - low
        nodes[node, FIRST] = order[start]
        if axis < 0 or stop - start <= LEAF:
            nodes[node, CHILD] = COINCIDENT if axis < 0 else SCATTERED
            continue

        low, high = boxes[node, axis, 0], boxes[node, axis, 1]
        middle = low / 2 + high / 2
        middle = middle if low < middle <= high else high
        left, right = start, 0
        for row in range(start, stop):
            # Writing to both sides and advancing one avoids a branch that cannot be predicted.
            below = points[row, axis] < middle
            for column in range(width):
                points[left, column] = spare[right, column] = points[row, column]
            order[left] = spare_order[right] = order[row]
            left += below
            right += not below
        for row in range(right):
            order[left + row] = spare_order[row]
            for column in range(width):
                points[left + row, column] = spare[row, column]
        nodes[node, CHILD] = count
        nodes[count, START], nodes[count, STOP] = start, left
        nodes[count + 1, START], nodes[count + 1, STOP] = left, stop
        count += 2
    return points, order, nodes[:count], boxes


@inline
def _to_point(pos: Floats, centre: int, points: Floats, row: int, period: Floats) -> float:
    total = pos.dtype.type(0)
    for column in range(len(period)):
        gap = abs(points[row, column] - pos[centre, column])
        around = period[column] - gap
        gap = around if around < gap else gap
        total += gap * gap
    return np.float64(total) if total < np.inf else np.inf


@inline
def _to_box(pos: Floats, centre: int, boxes: Floats, node: int, period: Floats) -> float:
    zero = total = pos.dtype.type(0)
    for column in range(len(period)):
        above = boxes[node, column, 0] - pos[centre, column]
        below = pos[centre, column] - boxes[node, column, 1]
        gap = above if above > below else below
        around = period[column] + (below if above > below else above)
        gap = around if around < gap else gap
        gap = zero if gap < zero else gap
        total += gap * gap
    return np.float64(total) if total < np.inf else np.inf


@inline
def _before(distance: float, index: int, other_distance: float, other_index: int) -> bool:
    return (distance < other_distance) | ((distance == other_distance) & (index < other_index))


@inline
def _replace_worst(distances: Floats, found: Integers, size: int, distance: float, index: int) -> None:
    """Put a candidate in place of the root of a max-heap of `size` entries."""
    slot, child = 0, 1
    while child < size:
        sibling = min(child + 1, size - 1)
        child += _before(distances[child], found[child], distances[sibling], found[sibling])
        if not _before(distance, index, distances[child], found[child]):
            break
        distances[slot], found[slot] = distances[child], found[child]
        slot, child = child, 2 * child + 1
    distances[slot], found[slot] = distance, index


@kernel
def _nearest(
    tree: tuple[Floats, Integers, Integers, Floats],
    scratch: tuple[Integers, Floats, Floats, Integers],
    pos: Floats,
    centre: int,
    period: Floats,
    limit: float,
    wanted: int,
    counting: bool,
) -> int:
    """Leave the nearest `wanted` points within `limit` in `found`, in order, or count that many at most."""
    points, order, nodes, boxes = tree
    pending, bounds, distances, found = scratch
    for slot in range(1 if counting else wanted):
        distances[slot], found[slot] = limit, NOBODY
    pending[0], bounds[0] = 0, 0.0
    depth, count = 1, 0
    while depth > 0 and count < wanted:
        depth -= 1
        node = pending[depth]
        if not _before(bounds[depth], nodes[node, FIRST], distances[0], found[0]):
            continue
        child = nodes[node, CHILD]
        if child >= 0:
            left = _to_box(pos, centre, boxes, child, period)
            right = _to_box(pos, centre, boxes, child + 1, period)
            left_first = _before(left, nodes[child, FIRST], right, nodes[child + 1, FIRST])
            pending[depth + left_first], bounds[depth + left_first] = child, left
            pending[depth + 1 - left_first], bounds[depth + 1 - left_first] = child + 1, right
            depth += 2
            continue
        for row in range(nodes[node, START], nodes[node, STOP]):
            distance = _to_point(pos, centre, points, row, period)
            if not _before(distance, order[row], distances[0], found[0]):
                if child == COINCIDENT:
                    break
            elif counting:
                count += 1
            else:
                _replace_worst(distances, found, wanted, distance, order[row])

    for size in range(0 if counting else wanted - 1, 0, -1):
        distance, index = distances[size], found[size]
        distances[size], found[size] = distances[0], found[0]
        _replace_worst(distances, found, size, distance, index)
    return count


@kernel
def search(
    pos: Floats,
    ptr: Integers,
    source: Floats,
    source_ptr: Integers,
    events: Integers,
    period: Floats,
    same: bool,
    limit: float,
    degree: Integers,
    starts: Integers,
    neighbors: Integers,
) -> None:
    """As `small.search`, but `limit` is a squared distance. Every event must have a candidate."""
    counting = len(starts) == 0
    for event in events:
        size = source_ptr[event + 1] - source_ptr[event]
        tree = _build(source, source_ptr[event], size)
        found = np.empty(size, np.int64)
        scratch = (np.empty(size, np.int64), np.empty(size, np.float64), np.empty(size, np.float64), found)
        # Leaf order keeps the tree in the cache, and puts coincident centres next to each other.
        centres, base = (tree[0], 0) if same else (pos, ptr[event])
        order, searched, count = tree[1], -1, 0
        for row in range(base, base + ptr[event + 1] - ptr[event]):
            centre = order[row] if same else row
            if degree[centre] == 0:
                continue
            moved = searched < 0
            for column in range(0 if moved else len(period)):
                moved |= centres[row, column] != centres[searched, column]
            if moved:
                # The centre is searched for like any other point, so its twins can share the answer.
                count = _nearest(tree, scratch, centres, row, period, limit, degree[centre] + same, counting)
                searched = row
            if counting:
                degree[centre] = min(degree[centre], max(count - same, 0))
                continue
            skipped = False
            for slot in range(degree[centre]):
                skipped |= same and found[slot] == centre
                neighbors[starts[centre] + slot] = found[slot + skipped]
