"""Finds training files whose rows are sorted by label, inside row groups that a window cannot span.

Read from front to back, such a row group would give batches of one class after another. `spreading.py` reads
it in another order.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from jaggraph._expressions.terms import ENTRY, SUBENTRY, Expression, Kind, columns_of
from jaggraph._files import store
from jaggraph._loader.schedule import Schedule
from jaggraph._offsets import Array, lengths_of
from jaggraph._prepare.flat import Flat
from jaggraph._prepare.program import Program
from jaggraph._settings.recipe import CELL, Output
from jaggraph._splits.split import Split
from jaggraph._workers import with_progress

_FEWEST_EVENTS = 1000  # in a row group that is judged
_SAMPLED_EVENTS = 50_000  # of each row group
_MOST_CLASSES = 1000  # A label with more values is cut into bins, which stand for classes.
_BINS = 10
_MOST_COLUMNS = 8  # of a label whose columns are also judged one by one
_MOST_PARTS = 256
_TOLERATED = 0.03  # the share of a window's events that would have to change class to make it a fair one
_TOLERATED_IN_CLASS = 0.2  # the share of one class that would have to move to spread it evenly
_RAREST = 0.005  # the rarest class that counts


class _Label(NamedTuple):
    """A tensor that may be the label.

    Attributes:
        collection: The nodes that it is of, or `None` for the event.
        may_be_id: Whether it is of integers, and nothing says that it is a label.
    """

    collection: str | None
    expressions: tuple[Expression, ...]
    may_be_id: bool = False


class _LongRowGroups(NamedTuple):
    """The row groups that outlast a window.

    Attributes:
        shares: For each lane's longest one, the share of a window that the lane's long ones give.
        parts: About how many windows those last.
    """

    numbers: list[int]
    shares: dict[int, float]
    parts: int


class _Sample(NamedTuple):
    """Some events of a row group: the part that each lies in, and each label as `[events, columns]`."""

    parts: Array
    labels: list[Array]


def sorted_row_groups(schedule: Schedule, workers: int) -> list[int]:
    """The row groups to spread. Unless its labels are constant, each lane's longest one is read."""
    split = schedule.split
    labels = _labels(split)
    if not schedule.order.shuffles or not labels:
        return []
    long = _long_row_groups(schedule)
    varied = [number for number in long.numbers if not _has_one_class(split, labels, number)]
    if not varied:
        return []
    program = _program(split, labels)
    events = schedule.index.events
    # A single class can be judged only if the long row groups hold most of it.
    by_class = bool(2 * events[long.numbers].sum() > events.sum())

    def is_sorted() -> bool:
        sample = partial(_sample, schedule, program, labels, long.parts)
        samples = list(with_progress(sample, list(long.shares), workers, "Looking for sorted rows"))
        return any(_is_sorted_by(labels, place, samples, long, by_class) for place in range(len(labels)))

    digests = [[expression.term.digest for expression in label.expressions] for label in labels]
    key = split.scan_key("sorted", program, [long.shares, long.parts, by_class, digests])
    return varied if store.remembered(key, is_sorted) else []


def _labels(split: Split) -> list[_Label]:
    """Each `y`, or if there is none, whatever might stand for it; and the class of `reweight`."""
    recipe = split.recipe
    tensors = {None: recipe.event} | {name: nodes.outputs for name, nodes in recipe.nodes.items()}
    labels = [_Label(owner, outputs["y"].expressions) for owner, outputs in tensors.items() if "y" in outputs]
    if not labels:
        for owner, outputs in tensors.items():
            for name in sorted(outputs.keys() - {"x", "pos", "weight", *CELL}):
                expressions = outputs[name].expressions
                is_float = any("float" in split.program.type(expression).dtype for expression in expressions)
                # The floats of nodes are mostly inputs, and are slow to read.
                if owner is None or not is_float:
                    labels.append(_Label(owner, expressions, may_be_id=not is_float))
    if recipe.weighting:
        labels.append(_Label(split.program.weighted_collection, (recipe.weighting.by,)))
    return [
        label
        for label in labels
        if not any(expression.term.uses(Kind.REINDEX) for expression in label.expressions)
    ]


def _long_row_groups(schedule: Schedule) -> _LongRowGroups:
    first_window = next(schedule.plan_of(0).portions(0)).window
    units_per_window = np.zeros(len(schedule.lanes))  # from each lane
    for span in first_window.spans:
        units_per_window[span.lane] += span.size

    numbers = []
    shares = {}
    durations = []  # in windows
    for lane, units in zip(schedule.lanes, units_per_window, strict=True):
        events = schedule.index.events[lane.row_groups]
        windows = events / events.sum() * lane.units / max(units, 1)
        is_long = (windows > 1) & (events >= _FEWEST_EVENTS)
        if units and is_long.any():
            longest = int(np.argmax(np.where(is_long, events, 0)))
            share = units / units_per_window.sum() * events[is_long].sum() / events.sum()
            numbers += lane.row_groups[is_long].tolist()
            shares[int(lane.row_groups[longest])] = float(share)
            durations.append(windows[longest])
    parts = math.ceil(np.median(durations)) if durations else 1
    return _LongRowGroups(numbers, shares, min(parts, _MOST_PARTS))


def _has_one_class(split: Split, labels: list[_Label], number: int) -> bool:
    """Whether that is known without decoding the row group, as it is for most files of one class."""
    expressions = [expression for label in labels for expression in label.expressions]
    if any(expression.term.positions & {ENTRY, SUBENTRY} for expression in expressions):
        return False
    paths = columns_of(expressions)
    return all(not split.reader.is_made(path) and split.dataset.is_constant(number, path) for path in paths)


def _program(split: Split, labels: list[_Label]) -> Program:
    """A program whose tensors are the labels, named by their places in the list."""
    outputs: dict[str | None, dict[str, Output]] = {}
    for place, label in enumerate(labels):
        outputs.setdefault(label.collection, {})[str(place)] = Output(label.expressions, True).unrounded()
    nodes = {
        name: replace(split.recipe.nodes[name], outputs=tensors, sort_by=None, limit=None)
        for name, tensors in outputs.items()
        if name is not None
    }
    return split.program.only(nodes, outputs.get(None))


def _sample(schedule: Schedule, program: Program, labels: list[_Label], parts: int, number: int) -> _Sample:
    """Some events of row group `number`, which is cut into so many `parts`."""
    num_events = schedule.index.events[number]
    rng = np.random.default_rng(number)
    share = _SAMPLED_EVENTS / num_events
    is_chosen = []
    values: list[list[Array]] = [[] for _ in labels]
    for _, flat in schedule.split.flats([number], program):
        chosen = rng.random(len(flat)) < share
        is_chosen.append(chosen)
        for place, label in enumerate(labels):
            values[place].append(_per_event(flat, label, str(place))[chosen])
    events = np.flatnonzero(np.concatenate(is_chosen))
    return _Sample(events * parts // num_events, [np.concatenate(chunks) for chunks in values])


def _per_event(flat: Flat, label: _Label, name: str) -> Array:
    """A label's columns, and first a number that tells its rows apart. Those of nodes are averaged."""
    arrays = flat.event if label.collection is None else flat.nodes[label.collection].arrays
    columns = np.nan_to_num(arrays[name], posinf=0, neginf=0)
    if columns.shape[1] != 1:
        # The factors are irrational, so that different rows give different sums.
        combined = columns @ np.sqrt(np.arange(columns.shape[1]) + np.pi)
        columns = (
            np.column_stack([combined, columns]) if columns.shape[1] <= _MOST_COLUMNS else combined[:, None]
        )
    if label.collection is None:
        return columns
    counts = lengths_of(flat.nodes[label.collection].offsets)
    events = np.repeat(np.arange(len(counts)), counts)
    sums = np.column_stack([np.bincount(events, column, len(counts)) for column in columns.T])
    return sums / np.maximum(counts, 1)[:, None]


def _is_sorted_by(
    labels: list[_Label], place: int, samples: list[_Sample], long: _LongRowGroups, by_class: bool
) -> bool:
    parts = np.concatenate([sample.parts for sample in samples])
    # Lanes advance together, so each row group counts by its share of a window.
    sizes = [len(sample.parts) for sample in samples]
    weights = np.repeat(np.array(list(long.shares.values())) / np.maximum(sizes, 1), sizes)
    for values in np.concatenate([sample.labels[place] for sample in samples]).T:
        distinct, classes = np.unique(values, return_inverse=True)
        if len(distinct) > min(_MOST_CLASSES, len(values) // _BINS):
            if labels[place].may_be_id and (distinct % 1 == 0).all():
                continue
            classes = np.digitize(values, np.quantile(values, np.arange(1, _BINS) / _BINS), right=True)
        cells = (classes.max() + 1) * long.parts
        table = np.bincount(classes * long.parts + parts, weights, cells).reshape(-1, long.parts)
        if _is_unfair(table, weights.sum() ** 2 / np.square(weights).sum(), by_class):
            return True
    return False


def _is_unfair(table: Array, events: float, by_class: bool) -> bool:
    """Whether windows are further from a fair mixture than chance explains.

    `table` is `[classes, parts]`, in shares of the dataset. It comes from a sample of that many `events`.
    """
    sizes = table.sum(axis=1)
    fair = np.outer(sizes, table.sum(axis=0)) / table.sum()
    moved = np.abs(table - fair).sum(axis=1) / 2
    # This is two and a half times what a perfect shuffle gives on average.
    chance = np.sqrt(sizes * table.sum() * table.shape[1] / events)
    beyond_chance = np.maximum(moved - chance, 0)
    if beyond_chance.sum() > _TOLERATED:
        return True
    counted = sizes >= _RAREST
    return by_class and bool((beyond_chance[counted] > _TOLERATED_IN_CLASS * sizes[counted]).any())
