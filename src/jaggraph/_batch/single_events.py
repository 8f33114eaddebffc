"""A split's events one at a time, as `loader.dataset` gives them, and the features that one of them has."""

import math
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from torch_geometric.data import HeteroData
from torch_geometric.data.data import BaseData

from jaggraph._batch import graphs
from jaggraph._batch.assembly import assemble
from jaggraph._batch.each_graph import transformed
from jaggraph._batch.user_code import running
from jaggraph._batch.view import each_tensor
from jaggraph._dataset.reader import check_unchanged
from jaggraph._offsets import Array, offsets_of
from jaggraph._prepare.flat import Flat, concatenated
from jaggraph._prepare.program import Fitted
from jaggraph._settings.user_functions import Function
from jaggraph._splits.catalog import Catalog
from jaggraph._splits.split import Split
from jaggraph._workers import Team


class EventList(Sequence[Any]):
    """The events of a split, or of one named `group` of it, in file order and on all ranks together.

    An event is a graph after `graph_transform`, or a dict of tensors without the batch's axis. Going through
    them in order reads each file once. A jump decodes a row group from its start.
    """

    def __init__(
        self,
        catalog: Catalog,
        name: str,
        group: str | None,
        graph_transform: Sequence[Function],
        team: Callable[[], Team],
    ) -> None:
        self._catalog = catalog
        self._name = name
        self._group = group
        self._graph_transform = graph_transform
        self._team = team
        self._cursor: _Cursor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_cursor": None}

    def __repr__(self) -> str:
        name = f"{self._name}.{self._group}" if self._group else self._name
        return f"<jaggraph events of {name}>"

    def __len__(self) -> int:
        return int(self._offsets()[-1])

    def __getitem__(self, index: Any) -> Any:
        offsets = self._offsets()
        count = int(offsets[-1])
        if isinstance(index, slice):
            return [self[number] for number in range(count)[index]]
        number = operator.index(index)
        if not -count <= number < count:
            raise IndexError(f"there is no event {number}: {self._name} has {count} events.")
        number %= count

        split = self._catalog.split(self._name)
        fitted = self._catalog.statistics.fitted(self._team().workers, predicting=self._name == "predict")
        row_group = int(offsets.searchsorted(number, "right")) - 1
        place = number - int(offsets[row_group])
        cursor = self._cursor
        if cursor is None or not cursor.can_reach(split, fitted, row_group, place):
            cursor = _Cursor(split, fitted, row_group)
        self._cursor = None  # After an error, it would be of no more use.
        flat = cursor.take(place)
        self._cursor = cursor
        return one_event(flat, split, self._graph_transform, seed=number)

    def _offsets(self) -> Array:
        """The number of the first event of each row group, and then the number of events."""
        events = self._catalog.index(self._name, self._team()).events
        if self._group is not None:
            dataset = self._catalog.split(self._name).dataset
            events = np.where(dataset.group == dataset.names.index(self._group), events, 0)
        return offsets_of(events)


class _Cursor:
    """Goes forward through a row group, and holds one chunk of it."""

    def __init__(self, split: Split, fitted: Fitted, row_group: int) -> None:
        check_unchanged(split.dataset.reader(row_group), set())
        self._made_from = (split, row_group, os.getpid())
        self._fitted = fitted
        self._flats: Iterator[tuple[int, Flat]] = split.flats([row_group], split.program, fitted)
        self._flat = split.empty
        self._start = 0  # the place in the row group of that flat's first event

    def can_reach(self, split: Split, fitted: Fitted, row_group: int, place: int) -> bool:
        is_the_same = self._made_from == (split, row_group, os.getpid()) and fitted is self._fitted
        return is_the_same and place >= self._start

    def take(self, place: int) -> Flat:
        """A copy of the event at that place among the row group's."""
        while place >= self._start + len(self._flat):
            self._start += len(self._flat)
            _, self._flat = next(self._flats)
        return _copy_of(self._flat, place - self._start)


def _copy_of(flat: Flat, event: int) -> Flat:
    return concatenated([flat.between(event, event + 1)])


def one_event(flat: Flat, split: Split, graph_transform: Sequence[Function], seed: int) -> Any:
    """The only event of a flat, as an `EventList` gives it."""
    batch = assemble(flat, split.program)
    if not split.recipe.gives_graphs:
        return each_tensor(batch, lambda tensor: tensor[0])
    (graph,) = graphs.separate(batch)
    if not graph_transform:
        return graph
    with running("graph_transform", flat.event["entry"], seed):
        return transformed(graph, graph_transform, "graph_transform", int(flat.event["entry"][0]))


def num_features(split: Split, graph_transform: Sequence[Function]) -> int | dict[str, int]:
    """The flattened width of `x`, or that of each named collection, after any `graph_transform`."""
    flat = _first_flat(split) if graph_transform else None
    if flat is None:
        widths = {name: _width(nodes.arrays) for name, nodes in split.empty.nodes.items()}
        return widths if split.recipe.named else sum(widths.values())

    # Many transforms cannot take a graph of very few nodes.
    largest = int(flat.node_counts(dict.fromkeys(flat.nodes)).argmax())
    graph = one_event(_copy_of(flat, largest), split, graph_transform, seed=0)
    while not isinstance(graph, BaseData):  # Of several graphs, the first counts.
        graph = next(iter(graph.values() if isinstance(graph, Mapping) else graph))
    if isinstance(graph, HeteroData):
        return {name: _width(graph[name]) for name in graph.node_types}
    return _width(graph)


def _first_flat(split: Split) -> Flat | None:
    with closing(split.flats(range(len(split.dataset)), split.program)) as flats:
        return next((flat for _, flat in flats), None)


def _width(tensors: Any) -> int:
    return math.prod(tensors["x"].shape[1:]) if "x" in tensors else 0


def feature_names(split: Split) -> dict[str, list[str]]:
    """For each collection, a name for each column of its flattened `x`, such as `pt` or `pos[2]`."""
    names: dict[str, list[str]] = {}
    for collection, nodes in split.recipe.nodes.items():
        names[collection] = []
        if "x" not in nodes.outputs:
            continue
        for expression in nodes.outputs["x"].expressions:
            width = split.program.width(expression)
            text = expression.text
            names[collection] += [text] if width == 1 else [f"{text}[{column}]" for column in range(width)]
    return names
