"""Makes events of the items of a row's lists, and divides them up where they are too many to prepare at once.

Exploding copies no values. So the `windows` of a long sequence take little memory here, however much they
overlap. They grow to their full size only when they are prepared.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import awkward as ak
import numpy as np

from jaggraph._dataset.chunks import naming_the_row
from jaggraph._errors import Unusable, blaming
from jaggraph._expressions import lists
from jaggraph._expressions.buffers import records, take
from jaggraph._expressions.evaluator import exploded_field, field_of
from jaggraph._expressions.terms import SUBENTRY
from jaggraph._offsets import Array
from jaggraph._prepare.program import Program

_SMALLEST_SHARE = 16  # A part has at least one in so many of `PART_VALUES`, for the sake of its fixed cost.


def explode(rows: ak.Array, program: Program) -> ak.Array:
    """Makes each item of the lists that `explode` names an event. The row's other columns repeat."""
    if not program.recipe.explode:
        return rows
    (events,) = _exploded(rows, program)
    return events


@naming_the_row
def _exploded(rows: ak.Array, program: Program) -> Iterator[ak.Array]:
    exploded = _lists_to_explode(rows, program)
    first = next(iter(exploded.values()))
    counts = lists.counts_of(first.lists)
    row_of_event = np.arange(len(rows)).repeat(counts)

    fields = {SUBENTRY: ak.flatten(ak.local_index(first.lists, axis=1))}
    for field, other in exploded.items():
        _check_equally_long(first.name, counts, other.name, lists.unpacked(other.lists).counts)
        fields[field] = ak.flatten(other.lists)
    for field in rows.fields:
        if field not in exploded:
            # This copies no values: the events of a row share its lists.
            fields[field] = take(ak.Array(rows.layout[field]), row_of_event)
    yield records({field: array.layout for field, array in fields.items()}, len(row_of_event), rows.attrs)


def events_in_rows(rows: ak.Array, program: Program) -> Array:
    """How many events `explode` makes of each row."""
    first = next(iter(_lists_to_explode(rows, program).values()))
    return lists.counts_of(first.lists)


class _NamedLists(NamedTuple):
    name: str
    lists: ak.Array


def _lists_to_explode(rows: ak.Array, program: Program) -> dict[str, _NamedLists]:
    """The columns and the definitions that `explode` names, by the field that each gets among the events."""
    exploded = {}
    for path in [*filter(None, [program.event_lists]), *program.exploded]:
        if field_of(path) in rows.fields:
            exploded[field_of(path)] = _NamedLists(".".join(path), ak.Array(rows.layout[field_of(path)]))
    evaluator = program.row_evaluator(rows)
    for name, expression in program.recipe.exploded.items():
        with blaming(expression):
            exploded[exploded_field(name)] = _NamedLists(name, evaluator(expression.term))
    return exploded


def _check_equally_long(first: str, first_counts: Array, other: str, other_counts: Array) -> None:
    differ = first_counts != other_counts
    if differ.any():
        row = differ.argmax()
        with blaming("explode:"):
            raise Unusable(
                f'"{first}" has {first_counts[row]} items but "{other}" has {other_counts[row]}. Name only '
                "lists that are equally long"
            )


def values_per_event(events: ak.Array, program: Program) -> float:
    """About how many values an event has in the definitions that `explode` names."""
    total = 0.0
    for name in program.recipe.exploded:
        items = ak.Array(events.layout[exploded_field(name)])
        size = 1.0
        while items.ndim > 1 and len(items):
            _, counts, content = lists.unpacked(items)
            size *= counts.mean()
            items = ak.Array(content)
        total += size
    return total


def events_in_part(events: ak.Array, program: Program) -> int:
    """How many of some exploded events can be prepared at once. It is one at least."""
    size = values_per_event(events, program)
    return max(int(lists.PART_VALUES / size) if size else len(events), 1)


def in_parts(events: ak.Array, program: Program) -> Iterator[ak.Array]:
    """The events as one or more parts, each of which can be prepared at once."""
    count = events_in_part(events, program)
    if count >= len(events):
        yield events
        return
    for start in range(0, len(events), count):
        yield events[start : start + count]


class Backlog:
    """Exploded events that wait to be prepared, a part at a time."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[ak.Array, int]] = deque()  # each with its `events_in_part`

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, events: ak.Array, in_part: int) -> None:
        self._waiting.append((events, in_part))

    def next_part(self, wanted: int) -> ak.Array:
        """The first `wanted` events, as far as that is a good size. They stay until they are dropped."""
        events, in_part = self._waiting[0]
        return events[: int(np.clip(wanted, in_part // _SMALLEST_SHARE + 1, in_part))]

    def drop(self, part: ak.Array) -> None:
        events, in_part = self._waiting.popleft()
        if len(part) < len(events):
            self._waiting.appendleft((events[len(part) :], in_part))
