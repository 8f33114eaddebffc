"""Everything that `inspect` learns about some files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaggraph import DataError, Source
from jaggraph._apps.arguments import separated
from jaggraph._apps.inspect.collection import CollectionProfile, collection_of, find_collections
from jaggraph._apps.inspect.labels import MOST_CLASSES, LabelProfile, as_label, named_like_a_label, survey
from jaggraph._apps.inspect.profile import ColumnProfile
from jaggraph._apps.inspect.reading import ColumnSample, OpenSource


@dataclass(frozen=True)
class Findings:
    """What the footers and a sample of the events show.

    Attributes:
        columns: The columns that were asked for, and those of the label.
        collections: The collections that `columns` form.
        column_patterns: The names and patterns that `--columns` was given.
    """

    source: OpenSource
    sample: ColumnSample
    columns: list[ColumnProfile]
    collections: list[CollectionProfile]
    label: LabelProfile | None
    column_patterns: Sequence[str]

    @property
    def event_columns(self) -> list[ColumnProfile]:
        """The columns that are in no collection."""
        return [column for column in self.columns if column.sizes is None]


def examine(
    source: Source, column_arguments: Sequence[str] | None, label_pattern: str | None, events: int
) -> Findings:
    """Opens `source` and samples about `events` of its events.

    `column_arguments` and `label_pattern` are the values of `--columns` and `--label`, if they were given.
    """
    opened = OpenSource(source)

    column_patterns = separated(column_arguments or [], opened.column_shapes)
    if column_arguments is None:
        shown_names = set(opened.column_shapes)
    else:
        shown_names = set()
        for pattern in column_patterns:
            shown_names |= opened.columns_matching(pattern, "--columns")

    if label_pattern is None:
        label_names = set(named_like_a_label(opened.column_shapes))
    else:
        label_names = opened.columns_matching(label_pattern, "--label")

    sample = opened.sample(shown_names | label_names, events)
    label = _find_label(sample, label_names, label_pattern)
    if label:
        shown_names |= label_names
    columns = [column for column in sample.columns if column.name in shown_names]
    collections = find_collections(columns)

    if label and label.nodes:
        # The label was found among all sampled columns. It must point to one of the final collections.
        label = replace(label, nodes=collection_of(label.columns[0], collections))
    if label:
        label = survey(label, opened)
    return Findings(opened, sample, columns, collections, label, column_patterns)


def _find_label(sample: ColumnSample, names: set[str], label_pattern: str | None) -> LabelProfile | None:
    """Returns the named columns as a label. If they are none, that is an error only with `--label`."""
    if sample.events == 0:
        return None
    columns = [column for column in sample.columns if column.name in names]
    if label_pattern is None and len(columns) != 1:
        return None

    label = as_label(columns, find_collections(sample.columns))
    if label or label_pattern is None:
        return label

    for column in columns:
        if column.problem:
            raise DataError(f'--label: "{column.name}" cannot be read: {column.problem}')
    raise DataError(
        f'--label: "{label_pattern}" is no label. Name a column of numbers or of up to {MOST_CLASSES} '
        "strings, with a value per event or per node, or give a pattern that matches one-hot columns."
    )
