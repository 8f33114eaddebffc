"""Everything that `inspect` learns about some files."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from jaggraph._cli.arguments import separated
from jaggraph._cli.inspect.collection import Collection, find_collections
from jaggraph._cli.inspect.labels import (
    Label,
    asked_label,
    guessed_label,
    may_be_label,
    named_label,
    surveyed,
)
from jaggraph._cli.inspect.profile import Profile
from jaggraph._cli.inspect.sample import Sample, open_dataset, read_sample
from jaggraph._errors import DataError, did_you_mean
from jaggraph._sources.dataset import Dataset
from jaggraph._sources.schema import unreadable_error


@dataclass(frozen=True)
class Findings:
    """`given` are the sources as typed. `columns` are those asked for, and the label."""

    given: Sequence[str]
    sample: Sample
    columns: list[Profile]
    collections: list[Collection]
    label: Label | None
    has_lists: bool  # whether the files have any list column, asked for or not

    @property
    def event_columns(self) -> list[Profile]:
        return [column for column in self.columns if column.sizes is None]


def examine(given: Sequence[str], patterns: Sequence[str] | None, asked: str | None, events: int) -> Findings:
    """Samples about `events` events of the columns that match `patterns`. `asked` names the label."""
    dataset = open_dataset(given)
    leaves = dataset.leaves()
    shown = {leaf.name for leaf in leaves}
    matched = {
        pattern: _matches(pattern, dataset, "--columns") for pattern in separated(patterns or [], shown)
    }
    if patterns is not None:
        shown = set().union(*matched.values())
    wanted = set(filter(may_be_label, (leaf.name for leaf in leaves)))
    if asked is not None:
        wanted = _matches(asked, dataset, "--label")
    read = shown | wanted
    sample = read_sample(dataset, [leaf for leaf in leaves if leaf.name in read], events)
    for column in sample.columns:
        for pattern in (pattern for pattern, found in matched.items() if column.name in found):
            column.asked += (pattern,) if pattern == column.name else tuple(re.split(r"[*?]", pattern))
    collections, label = find_collections(sample.columns), None
    if sample.events:
        if asked is not None:
            label = asked_label(asked, [c for c in sample.columns if c.name in wanted], collections)
        label = (
            label or named_label(sample.columns, collections) or guessed_label(sample.columns, collections)
        )
        label = label and surveyed(label, sample)
    columns = [c for c in sample.columns if c.name in shown or (label and c in label.columns)]
    return Findings(
        given, sample, columns, find_collections(columns), label, any(leaf.shape for leaf in leaves)
    )


def _matches(pattern: str, dataset: Dataset, flag: str) -> set[str]:
    """The column or struct called `pattern`, or else the columns that it matches as a glob."""
    leaves, first = dataset.leaves(), dataset.readers[0]
    if reason := first.schema.unreadable.get(pattern):
        raise unreadable_error(pattern, first.name, reason)
    found = {leaf.name for leaf in leaves if leaf.name == pattern}
    found = found or {leaf.name for leaf in leaves if leaf.within(pattern) or fnmatchcase(leaf.name, pattern)}
    if not found:
        hint = did_you_mean(pattern, [leaf.name for leaf in leaves])
        raise DataError(f'{flag}: no column matches "{pattern}". {hint}')
    return found
