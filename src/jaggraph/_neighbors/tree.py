"""An exact k-d tree, for large events and for float64.

Rounding is monotone, so the distance to a box, computed in the same steps as the distance to a point, is
never more than that to any point inside: pruning needs no tolerance. Splits are stable and by value,
so coincident points end in one leaf, in index order, and are searched for once.

Here a *node* is one of the tree, and every distance is squared.
"""

from typing import NamedTuple

import numpy as np

from jaggraph._hashing import Integers
from jaggraph._jit import inline, kernel
from jaggraph._neighbors.metric import Floats

LEAF_SIZE = 24

# The columns of `KdTree.nodes`.
START = 0  # The node has the points from START to STOP.
STOP = 1
LOWEST_INDEX = 2  # the lowest index among those points
CHILD = 3  # the first of two adjacent children, or one of the two kinds of leaf

SCATTERED_LEAF = -1
COINCIDENT_LEAF = -2  # All its points are the same, however many there are.

# The index in a slot of the heap that holds no candidate yet. It loses every tie.
NO_CANDIDATE = np.iinfo(np.int64).max


class KdTree(NamedTuple):
    """The tree of one event's `m` candidates. Node 0 is the root."""

    points: Floats  # [m, D] in the order of the leaves
    indices: Integers  # [m] the row of each point in the batch
    nodes: Integers  # [nodes, 4]
    boxes: Floats  # [at least nodes, D, 2] each node's lowest and highest value in each column


class _QueryScratch(NamedTuple):
    """The memory that the queries of one event share. Each array is `[m]`."""

    stack_nodes: Integers  # the nodes that are still to be visited
    stack_distances: Floats  # the distances to their boxes
    best_distances: Floats  # with `best_indices`, a max-heap of the nearest candidates so far
    best_indices: Integers


@kernel
def search(
    pos: Floats,
    ptr: Integers,
    source: Floats,
    source_ptr: Integers,
    period: Floats,
    same_nodes: bool,
    events: Integers,
    squared_radius: float,
    degree: Integers,
    starts: Integers,
    neighbors: Integers,
) -> None:
    """Write the nearest `degree[i]` candidates of each centre `i` of `events` at `neighbors[starts[i]:]`.

    With `starts` empty, lower `degree` `[N]` to the number of candidates within the radius instead.
    Every event must have a candidate.
    """
    counting = len(starts) == 0
    for event in events:
        size = source_ptr[event + 1] - source_ptr[event]
        tree = _build(source, source_ptr[event], size)
        nearest = np.empty(size, np.int64)
        scratch = _QueryScratch(
            np.empty(size, np.int64), np.empty(size, np.float64), np.empty(size, np.float64), nearest
        )
        if same_nodes:
            # Leaf order keeps the tree in the cache, and puts coincident centres next to each other.
            centres = tree.points
            first_row = 0
        else:
            centres = pos
            first_row = ptr[event]

        indices = tree.indices
        queried_row = -1
        count = 0
        for row in range(first_row, first_row + ptr[event + 1] - ptr[event]):
            centre = indices[row] if same_nodes else row
            if degree[centre] == 0:
                continue

            needs_query = queried_row < 0
            if not needs_query:
                for column in range(len(period)):
                    needs_query |= centres[row, column] != centres[queried_row, column]
            if needs_query:
                # The centre is searched for like any other point, so its twins can share the answer.
                wanted = degree[centre] + same_nodes
                count = _query(tree, scratch, centres, row, period, squared_radius, wanted, counting)
                queried_row = row

            if counting:
                degree[centre] = min(degree[centre], max(count - same_nodes, 0))
                continue
            passed_itself = False
            for slot in range(degree[centre]):
                passed_itself |= same_nodes and nearest[slot] == centre
                neighbors[starts[centre] + slot] = nearest[slot + passed_itself]


@kernel
def _build(source: Floats, first: int, size: int) -> KdTree:
    """The tree of the `size` rows of `source` from `first` on."""
    width = source.shape[1]
    points = np.empty((size, width), source.dtype)
    indices = np.empty(size, np.int64)
    # While a node is split, these hold its right side.
    right_points = np.empty((size, width), source.dtype)
    right_indices = np.empty(size, np.int64)
    for row in range(size):
        indices[row] = first + row
        is_finite = True
        for column in range(width):
            is_finite &= np.isfinite(source[first + row, column])
        # Points that are not finite are infinitely far from everything, so they may as well coincide.
        for column in range(width):
            points[row, column] = source[first + row, column] if is_finite else np.inf

    nodes = np.empty((2 * size, 4), np.int64)
    boxes = np.empty((2 * size, width, 2), source.dtype)
    nodes[0, START] = 0
    nodes[0, STOP] = size
    node_count = 1
    # The table is also the queue: a split appends two nodes, which the loop reaches later.
    node = -1
    while node + 1 < node_count:
        node += 1
        start = nodes[node, START]
        stop = nodes[node, STOP]

        # Measure the node's box, and find its widest column. There is none if all points coincide.
        split_column = -1
        widest = -1.0
        for column in range(width):
            low = high = points[start, column]
            for row in range(start, stop):
                low = min(low, points[row, column])
                high = max(high, points[row, column])
            boxes[node, column, 0] = low
            boxes[node, column, 1] = high
            if high > low and high - low > widest:
                split_column = column
                widest = high - low
        nodes[node, LOWEST_INDEX] = indices[start]
        if split_column < 0 or stop - start <= LEAF_SIZE:
            nodes[node, CHILD] = COINCIDENT_LEAF if split_column < 0 else SCATTERED_LEAF
            continue

        # Split at the middle of that column. Neither side may be empty, however the middle rounds.
        low = boxes[node, split_column, 0]
        high = boxes[node, split_column, 1]
        middle = low / 2 + high / 2
        if not low < middle <= high:
            middle = high
        left_stop = start
        right_count = 0
        for row in range(start, stop):
            # Writing to both sides and advancing one avoids a branch that cannot be predicted.
            goes_left = points[row, split_column] < middle
            for column in range(width):
                points[left_stop, column] = right_points[right_count, column] = points[row, column]
            indices[left_stop] = right_indices[right_count] = indices[row]
            left_stop += goes_left
            right_count += not goes_left
        for row in range(right_count):
            indices[left_stop + row] = right_indices[row]
            for column in range(width):
                points[left_stop + row, column] = right_points[row, column]

        nodes[node, CHILD] = node_count
        nodes[node_count, START] = start
        nodes[node_count, STOP] = left_stop
        nodes[node_count + 1, START] = left_stop
        nodes[node_count + 1, STOP] = stop
        node_count += 2
    return KdTree(points, indices, nodes[:node_count], boxes)


@kernel
def _query(
    tree: KdTree,
    scratch: _QueryScratch,
    pos: Floats,
    centre: int,
    period: Floats,
    squared_radius: float,
    wanted: int,
    counting: bool,
) -> int:
    """Leave the nearest `wanted` points within the radius of `pos[centre]` in `best_indices`, in order.

    With `counting`, return the number of points within the radius instead. It may stop once it has `wanted`.
    """
    points, indices, nodes, boxes = tree
    stack_nodes, stack_distances, best_distances, best_indices = scratch
    # The heap's root is what a candidate has to beat: at first, and throughout a count, the radius.
    heap_size = 1 if counting else wanted
    for slot in range(heap_size):
        best_distances[slot] = squared_radius
        best_indices[slot] = NO_CANDIDATE

    stack_nodes[0] = 0
    stack_distances[0] = 0.0
    depth = 1
    count = 0
    while depth > 0 and count < wanted:
        depth -= 1
        node = stack_nodes[depth]
        if not _before(stack_distances[depth], nodes[node, LOWEST_INDEX], best_distances[0], best_indices[0]):
            continue

        child = nodes[node, CHILD]
        if child >= 0:
            # Push both children, with the nearer on top.
            to_left = _distance_to_box(pos, centre, boxes, child, period)
            to_right = _distance_to_box(pos, centre, boxes, child + 1, period)
            left_first = _before(
                to_left, nodes[child, LOWEST_INDEX], to_right, nodes[child + 1, LOWEST_INDEX]
            )
            left_slot = depth + left_first
            right_slot = depth + 1 - left_first
            stack_nodes[left_slot] = child
            stack_distances[left_slot] = to_left
            stack_nodes[right_slot] = child + 1
            stack_distances[right_slot] = to_right
            depth += 2
            continue

        for row in range(nodes[node, START], nodes[node, STOP]):
            distance = _distance_to_point(pos, centre, points, row, period)
            if not _before(distance, indices[row], best_distances[0], best_indices[0]):
                if child == COINCIDENT_LEAF:
                    # The rest of the leaf is just as far, and has higher indices.
                    break
            elif counting:
                count += 1
            else:
                _replace_worst(best_distances, best_indices, wanted, distance, indices[row])

    if not counting:
        # Heapsort: move the worst to the end, and go on with a heap that is one shorter.
        for size in range(wanted - 1, 0, -1):
            distance = best_distances[size]
            index = best_indices[size]
            best_distances[size] = best_distances[0]
            best_indices[size] = best_indices[0]
            _replace_worst(best_distances, best_indices, size, distance, index)
    return count


@inline
def _distance_to_point(pos: Floats, centre: int, points: Floats, row: int, period: Floats) -> float:
    """Steps 2 and 3 of `metric`, from `pos[centre]` to `points[row]`."""
    total = pos.dtype.type(0)
    for column in range(len(period)):
        gap = abs(points[row, column] - pos[centre, column])
        other_way = period[column] - gap
        gap = other_way if other_way < gap else gap
        total += gap * gap
    return np.float64(total) if total < np.inf else np.inf


@inline
def _distance_to_box(pos: Floats, centre: int, boxes: Floats, node: int, period: Floats) -> float:
    """The same to the nearest point of a node's box."""
    zero = pos.dtype.type(0)
    total = zero
    for column in range(len(period)):
        # Each is positive if the centre lies outside the box on that side.
        under_box = boxes[node, column, 0] - pos[centre, column]
        over_box = pos[centre, column] - boxes[node, column, 1]
        gap = under_box if under_box > over_box else over_box
        # The lesser of the two is minus the gap to the far side, which the other way round reaches first.
        other_way = period[column] + (over_box if under_box > over_box else under_box)
        gap = other_way if other_way < gap else gap
        gap = zero if gap < zero else gap
        total += gap * gap
    return np.float64(total) if total < np.inf else np.inf


@inline
def _before(distance: float, index: int, other_distance: float, other_index: int) -> bool:
    """Whether one candidate comes before another: it is nearer, or as near with a lower index."""
    return (distance < other_distance) | ((distance == other_distance) & (index < other_index))


@inline
def _replace_worst(distances: Floats, indices: Integers, size: int, distance: float, index: int) -> None:
    """Put a candidate in place of the root of a max-heap of `size` entries, and let it sink to its slot."""
    slot = 0
    child = 1
    while child < size:
        # Go on with the worse of the two children.
        sibling = min(child + 1, size - 1)
        child += _before(distances[child], indices[child], distances[sibling], indices[sibling])
        if not _before(distance, index, distances[child], indices[child]):
            break
        child_distance = distances[child]
        child_index = indices[child]
        distances[slot] = child_distance
        indices[slot] = child_index
        slot = child
        child = 2 * child + 1
    distances[slot] = distance
    indices[slot] = index
