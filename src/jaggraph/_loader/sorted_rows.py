"""Refuses training files whose rows are sorted by class inside row groups that a window cannot span.

A row group can only be read from front to back, so its batches would have one class after another.
"""

import math
from functools import partial

import numpy as np

from jaggraph._disk import tables
from jaggraph._errors import DataError
from jaggraph._expressions.terms import Expression, columns_of
from jaggraph._loader.schedule import Schedule
from jaggraph._offsets import Array
from jaggraph._prepare.program import Program
from jaggraph._prepare.weights import Fitted
from jaggraph._recipe.fingerprint import digest
from jaggraph._recipe.recipe import CELL, Output
from jaggraph._scan.counting import cache_key
from jaggraph._scan.split import Split
from jaggraph._workers import with_progress

_SMALL_ROWS = 10_000  # `jaggraph convert` writes row groups of this size, so it is no remedy for them
_MOST_CLASSES = 1000
_MOST_PARTS = 256
_TOLERATED = 0.25  # the share of a window's events that would have to change class to make it a fair one
# The share of a class that would have to move to spread it evenly; and the rarest class that counts.
_TOLERATED_IN_CLASS, _RAREST = 0.4, 0.005

Labels = list[tuple[Expression, ...]]  # the expressions of each tensor that may be the label


def refuse_sorted(schedule: Schedule, workers: int) -> None:
    """Reads the labels of each lane's longest row group, and compares its start, middle and end."""
    split, labels = schedule.split, _labels(schedule.split)
    if not schedule.mixer.shuffle or not labels:
        return
    shares, parts = _long_row_groups(schedule)
    varied = sum(share for number, share in shares.items() if not _has_one_class(split, labels, number))
    # A single class can be judged only if these row groups hold most of it.
    by_class = bool(2 * schedule.index.events[list(shares)].sum() > schedule.index.events.sum())
    if varied <= (0 if by_class else _TOLERATED):
        return
    outputs = {f"label {n}": Output(each, matrix=True).unrounded() for n, each in enumerate(labels)}
    program = split.program.only(event=outputs)
    key = cache_key(split, program.paths, None)
    key = key and digest([key, "sorted", shares, parts, [[f.term.digest for f in each] for each in labels]])
    unfair = tables.load(key) if key else None
    if unfair is None:
        count = partial(_count_classes, split, program, parts)
        counts = list(with_progress(count, list(shares), workers, None))
        unfair = np.array(
            [_unfairness([each[n] for each in counts], shares, by_class) for n in range(len(labels))]
        )
        if key:
            tables.save(key, unfair)
    if unfair.max() > 1:
        number = max(shares, key=lambda each: int(split.dataset.rows[each]))
        raise DataError(
            f"train: {labels[int(unfair.argmax())][0]} is sorted inside large row groups, such as one of "
            f"{split.dataset.rows[number]} rows in {split.dataset.reader(number).name}. A row group is read "
            "from front to back, so batches would not mix the classes. Write smaller row groups "
            "with jaggraph convert; or on one rank, raise shuffle_buffer to the number of events. "
            "shuffle_buffer=0 trains in file order."
        )


def _labels(split: Split) -> Labels:
    """`y` if there is one, and else every event tensor; and the class of `reweight`."""
    event, weighting = split.recipe.event, None if split.program.weighed else split.recipe.weighting
    names = ["y"] if "y" in event else [name for name in event if name not in ("weight", *CELL)]
    labels = [event[name].expressions for name in names] + ([weighting.expressions[:1]] if weighting else [])
    return [each for each in labels if not any(expression.term.uses("reindex") for expression in each)]


def _long_row_groups(schedule: Schedule) -> tuple[dict[int, float], int]:
    """Each lane's longest row group that outlasts a window, and about how many windows they last.

    Each comes with the share of a window that its lane's long row groups give.
    """
    window, events = next(schedule.plan_of(0).portions(0)).window, schedule.index.events
    taken = np.bincount(
        [span.lane for span in window.spans], [span.stop - span.start for span in window.spans]
    )
    shares, lasting = {}, []
    for lane, units in zip(schedule.lanes, taken, strict=False):
        own = events[lane.row_groups]
        windows = own / own.sum() * lane.units / max(units, 1)
        long = (windows > 1) & (schedule.split.dataset.rows[lane.row_groups] > _SMALL_ROWS)
        if units and long.any():
            longest = int(np.argmax(own * long))
            shares[int(lane.row_groups[longest])] = float(units / taken.sum() * own[long].sum() / own.sum())
            lasting.append(windows[longest])
    return shares, min(math.ceil(np.median(lasting or [1])), _MOST_PARTS)


def _has_one_class(split: Split, labels: Labels, number: int) -> bool:
    """Whether that is known without decoding the row group, as it is for most files of one class."""
    expressions = [expression for each in labels for expression in each]
    return not any(expression.term.uses("entry", "subentry") for expression in expressions) and all(
        not split.reader.is_transformed(path) and split.dataset.is_constant(number, path)
        for path in columns_of(expressions)
    )


def _count_classes(
    split: Split, program: Program, parts: int, number: int
) -> list[dict[float, Array] | None]:
    """For each label, each class's events in each part of a row group; None if it has too many values."""
    labels = list(program.recipe.event)
    first, rows = split.dataset.first[number], split.dataset.rows[number]
    counts: list[dict[float, Array] | None] = [{} for _ in labels]
    for flat in split.flats(number, program, Fitted()):
        part = (flat.event["entry"] - first) * parts // rows
        for place, own in enumerate(counts):
            if own is None or not len(part):
                continue
            classes, owners = np.unique(_classes(flat.event[labels[place]]), return_inverse=True)
            if len(own.keys() | set(classes.tolist())) > _MOST_CLASSES:
                counts[place] = None
                continue
            table = np.bincount(owners * parts + part, minlength=len(classes) * parts).reshape(-1, parts)
            for label, line in zip(classes.tolist(), table, strict=True):
                own[label] = own.get(label, 0) + line
        if all(own is None for own in counts):
            break
    return counts


def _classes(values: Array) -> Array:
    """One number for each row of a label's values that tells the rows apart, as for a one-hot label."""
    classes: Array = (
        np.nan_to_num(values, posinf=0, neginf=0) * np.sqrt(np.arange(values.shape[1]) + np.pi)
    ).sum(1)
    return classes


def _unfairness(counts: list[dict[float, Array] | None], shares: dict[int, float], by_class: bool) -> float:
    """How far windows are from a fair mixture, beyond chance: above 1 is too far. Lanes advance together."""
    mixed: dict[float, Array] = {}
    events = 0
    for own, share in zip(counts, shares.values(), strict=True):
        if own is None:
            return 0.0
        total = sum(int(line.sum()) for line in own.values())
        mixed |= {label: mixed.get(label, 0) + line * (share / total) for label, line in own.items()}
        events += total
    table = np.array(list(mixed.values()))  # [classes, parts]
    fair = np.outer(table.sum(1), table.sum(0)) / table.sum()
    moved, sizes = np.abs(table - fair).sum(1) / 2, table.sum(1)
    chance = np.sqrt(sizes * table.shape[1] / events) / 2
    of_classes = ((moved - chance) / sizes)[sizes >= _RAREST].max(initial=0) if by_class else 0
    return float(max((moved - chance).sum() / _TOLERATED, of_classes / _TOLERATED_IN_CLASS))
