"""Everything that `inspect` learns about some files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from jaggraph._apps.arguments import separated
from jaggraph._apps.inspect.collection import Collection, find_collections
from jaggraph._apps.inspect.labels import MOST_CLASSES, Label, label_of, plainly_named, surveyed
from jaggraph._apps.inspect.profile import Profile
from jaggraph._apps.inspect.sample import Sample, open_source, read_sample
from jaggraph._dataset.dataset import Dataset
from jaggraph._dataset.schema import unreadable_error
from jaggraph._errors import DataError, did_you_mean
from jaggraph._settings.source import Source


@dataclass(frozen=True)
class Findings:
    """`source` is as it was typed. `columns` are those asked for, and the label."""

    source: Source
    sample: Sample
    columns: list[Profile]
    collections: list[Collection]
    label: Label | None
    has_lists: bool  # whether the files have any list column, asked for or not
    spelt_out: Sequence[str]  # what `--columns` was given

    @property
    def event_columns(self) -> list[Profile]:
        return [column for column in self.columns if column.sizes is None]


def examine(source: Source, patterns: Sequence[str] | None, asked: str | None, events: int) -> Findings:
    """Samples about `events` events of the columns that match `patterns`. `asked` names the label."""
    dataset = open_source(source)
    leaves = dataset.leaves()
    shown = {leaf.name for leaf in leaves}
    spelt_out = separated(patterns or [], shown)
    if patterns is not None:
        shown = set().union(*(_matches(pattern, dataset, "--columns") for pattern in spelt_out))
    wanted = set(plainly_named(leaves)) if asked is None else _matches(asked, dataset, "--label")
    sample = read_sample(dataset, [leaf for leaf in leaves if leaf.name in shown | wanted], events)
    label, own = None, [column for column in sample.columns if column.name in wanted]
    if sample.events and (asked is not None or len(own) == 1):
        label = label_of(own, find_collections(sample.columns))
    if sample.events and asked is not None and label is None:
        for column in (column for column in own if column.problem):
            raise DataError(f'--label: "{column.name}" cannot be read: {column.problem}')
        raise DataError(
            f'--label: "{asked}" is no label. Name a column of numbers or of up to {MOST_CLASSES} strings, '
            "with a value per event or per node, or give a pattern that matches one-hot columns."
        )
    columns = [c for c in sample.columns if c.name in shown or (label and c in label.columns)]
    collections = find_collections(columns)
    if label:
        nodes = next((each for each in collections if label.nodes and own[0] in each.columns), None)
        label = surveyed(replace(label, nodes=nodes), sample)
    return Findings(
        source, sample, columns, collections, label, any(leaf.shape for leaf in leaves), spelt_out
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
