"""Recognises stored edge lists and padded arrays with a mask, by their shapes and values alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from jaggraph._cli.inspect.collection import Collection
from jaggraph._cli.inspect.names import reference
from jaggraph._cli.inspect.profile import Profile
from jaggraph._offsets import Array


@dataclass(frozen=True)
class EdgeList:
    """Pairs of node numbers.

    Attributes:
        index: The expressions for the sources and the targets.
        columns: The columns that hold them.
        sizes: The number of edges in each event.
        ends: The sources and the targets of all the sampled events, flat.
    """

    index: list[str]
    columns: Sequence[Profile]
    sizes: Array
    ends: tuple[Array, Array]

    @property
    def one_way(self) -> bool:
        """Whether some edge's reverse is not stored."""
        event = np.repeat(np.arange(len(self.sizes)), self.sizes)
        forward, backward = (np.unique(np.c_[event, a, b], axis=0) for a, b in (self.ends, self.ends[::-1]))
        return not np.array_equal(forward, backward)


def find_edges(collections: Sequence[Collection]) -> tuple[EdgeList, Collection] | None:
    """An edge list, and the collection whose nodes its numbers fit most closely."""
    found = [
        (fit, edges, nodes)
        for home in collections
        for edges in _pairs(home)
        for nodes in collections
        if (nodes is not home or len(edges.columns) == 1 < len(home.columns))
        and (fit := _fit(edges, nodes.sizes))
    ]
    return max(found, key=lambda each: each[0])[1:] if found else None


def _pairs(collection: Collection) -> Iterator[EdgeList]:
    """What has the shape of an edge list: integers as `[2][E]`, as `[E][2]`, or as two lists."""
    integers = [c for c in collection.columns if c.kind == "int" and c.bounds and c.bounds[0] >= -1]
    integers = [column for column in integers if column.values.dtype == np.int64]
    for column in (column for column in integers if len(column.inner) == 1):
        name, values, lengths = reference(column.name), column.values, column.inner_sizes
        if column.shape[0] == 2 and len(lengths) and np.array_equal(lengths[::2], lengths[1::2]):
            second = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
            yield EdgeList(
                [f"{name}[0]", f"{name}[1]"], [column], lengths[::2], (values[~second], values[second])
            )
        elif column.shape[1] == 2 and len(values) == 2 * collection.sizes.sum():
            ends = values[::2], values[1::2]
            yield EdgeList([f"{name}[:, 0]", f"{name}[:, 1]"], [column], collection.sizes, ends)
    flat = [column for column in integers if not column.inner]
    for pair in pairwise(flat):
        yield EdgeList(
            [reference(c.name) for c in pair], pair, collection.sizes, (pair[0].values, pair[1].values)
        )


def _fit(edges: EdgeList, nodes: Array) -> float:
    """How much of the range of node numbers the ends use, or 0 if they cannot be numbers of those nodes."""
    present = edges.sizes > 0
    starts, nodes = (np.cumsum(edges.sizes) - edges.sizes)[present], nodes[present]
    # Flags and other small codes stay below a node count too, but do not come close to it.
    if not present.any() or nodes.mean() < 3:
        return 0
    # A jet's links to its two subjets number them too, but in a graph the edges share nodes.
    if 2 * edges.sizes.sum() <= nodes.sum():
        return 0
    reach = np.array([np.maximum.reduceat(end, starts) + 1 for end in edges.ends])
    if (reach > nodes).any() or reach.sum(axis=1).min() < nodes.sum() / 2:
        return 0
    fit = float(reach.max(axis=0).sum() / nodes.sum())
    return fit if fit > 0.8 else 0


def without_padding(nodes: Collection, columns: Sequence[Profile]) -> tuple[Collection, str | None]:
    """The nodes that are not padding, and the expression that is true for them, if a column is their mask.

    A mask is a flag of the same fixed length. Where it is unset, most of the other columns hold one value.
    """
    if nodes.varies:
        return nodes, None
    alike = [c for c in columns if c.sizes is not None and np.array_equal(c.sizes, nodes.sizes)]
    flags = [c for c in alike if c.bounds == (0, 1) and len(c.distinct) == 2 and not c.inner]
    for mask in sorted(flags, key=lambda flag: flag.kind != "bool"):
        others = [c for c in nodes.columns if c is not mask and c.rectangular and len(c.distinct) > 2]
        for value in (True, False):
            real = (mask.values == value) & mask.good
            if 2 * sum(_is_padded(column, real) for column in others) > len(others):
                sizes = real.reshape(len(nodes.sizes), -1).sum(axis=1)
                kept = [_only(column, real, sizes) for column in nodes.columns if column is not mask]
                name = reference(mask.name)
                cut = name if mask.kind == "bool" and value else f"{name} == {int(value)}"
                return replace(nodes, columns=kept, sizes=sizes), cut
    return nodes, None


def _is_padded(column: Profile, real: Array) -> bool:
    values, good = (array.reshape(len(real), -1)[~real] for array in (column.values, column.good))
    return len(values) > 1 and bool(((values == values[0]) | ~good).all())


def _only(column: Profile, real: Array, sizes: Array) -> Profile:
    if not column.rectangular:
        return column
    values, null = (array.reshape(len(real), -1)[real].ravel() for array in (column.values, column.null))
    return replace(column, values=values, null=null, sizes=sizes)
