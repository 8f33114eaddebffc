"""Opens the files, and reads their columns into profiles."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from jaggraph import DataError, Source
from jaggraph._apps.arguments import counted
from jaggraph._apps.inspect.names import printable
from jaggraph._apps.inspect.profile import ColumnProfile, ListShape, MaskedItems
from jaggraph.core import (
    Draw,
    FlatColumn,
    Leaf,
    SourceFiles,
    choose_row_groups,
    did_you_mean,
    draw_sample,
    drawn_columns,
    matching,
    row_group_columns,
)

SAMPLE_BYTES = 128 << 20
FEWEST_ROW_GROUPS = 16
MOST_ROW_GROUPS = 256
# Each column of each row group takes time, however small it is. So many columns get fewer row groups.
MOST_COLUMN_CHUNKS = 20_000

_ARGUMENT = "FILES"  # what errors call the source


class UnreadableFiles(DataError):
    """Several files cannot be opened. The message has a line for each, and is `printable` already."""


@dataclass(frozen=True)
class FileSummary:
    """What a file's footer says.

    Attributes:
        row_groups: The number of its row groups, the empty ones included.
        unreadable_columns: The reason for each column that the file has, but that cannot be read.
    """

    name: str
    events: int
    row_groups: int
    unreadable_columns: Mapping[str, str]


@dataclass(frozen=True)
class ColumnSample:
    """Some columns of a fair sample of the events.

    Attributes:
        events_by_row_group: How many events came from each row group that was drawn, by its number.
        file_count: The number of files that those row groups are in.
        schema_errors: The error for each column that is not the same in all files.
    """

    columns: list[ColumnProfile]
    events_by_row_group: dict[int, int]
    file_count: int
    schema_errors: list[str]

    @property
    def events(self) -> int:
        return sum(self.events_by_row_group.values())


class OpenSource:
    """The files of a `Source`. Their row groups, less the empty ones, are numbered from the first file on.

    Attributes:
        given: The source, as it was typed.
        files: A summary of each file, in order.
        row_group_events: The number of events in each row group, as an array.
        column_shapes: The shape that each column's type has, by the column's name.
    """

    def __init__(self, source: Source) -> None:
        """Reads every file's footer. The error names all the bad files, not just the first."""
        self.given = SourceFiles(_ARGUMENT, source)
        try:
            self._dataset = self.given.open()
        except DataError:
            _refuse_several_bad_files(self.given)
            raise

        self.files = [
            FileSummary(reader.name, int(reader.rows.sum()), len(reader.rows), reader.schema.unreadable)
            for reader in self._dataset.readers
        ]
        self.row_group_events = self._dataset.rows
        self.column_shapes: dict[str, ListShape] = {leaf.name: leaf.shape for leaf in self._dataset.leaves()}

    # ---- What the footers say

    def file_of(self, row_group: int) -> FileSummary:
        return self.files[int(self._dataset.file[row_group])]

    def columns_matching(self, pattern: str, flag: str) -> set[str]:
        """Returns the column called `pattern`, or else those in that struct or that match it as a glob.

        It is an error if there are none. The message names the command-line `flag`.
        """
        first_file = self._dataset.readers[0]
        if pattern in first_file.schema.unreadable:
            first_file.schema.refuse_unreadable(pattern, first_file.name)
        if pattern in self.column_shapes:
            return {pattern}

        matches = set(matching(pattern, self.column_shapes))
        if not matches:
            hint = did_you_mean(pattern, self.column_shapes)
            raise DataError(f'{flag}: no column matches "{pattern}". {hint}')
        return matches

    def spread_row_groups(self, columns: Sequence[ColumnProfile], budget_bytes: int, most: int) -> list[int]:
        """Chooses up to about `most` row groups from all over, in which `columns` fill about the budget."""
        mean_bytes = self._dataset.sizes([column.path for column in columns]).mean()
        affordable = budget_bytes // mean_bytes
        return list(choose_row_groups(self._dataset, int(min(affordable, most))))

    # ---- Reading values

    def sample(self, names: Container[str], events: int) -> ColumnSample:
        """Reads the named columns of about `events` events, or of as many as `SAMPLE_BYTES` hold."""
        profiles: dict[str, ColumnProfile] = {}
        readable: list[Leaf] = []
        schema_errors = []
        for leaf in self._dataset.leaves():
            if leaf.name not in names:
                continue
            try:
                common_leaf = self._dataset.common(leaf.path)
            except DataError as error:
                schema_errors.append(str(error))
                profiles[leaf.name] = _unread_profile(leaf, problem=str(error))
                continue
            if leaf.kind == "map":
                profiles[leaf.name] = _unread_profile(common_leaf, problem="it is part of a map")
            else:
                profiles[leaf.name] = _unread_profile(common_leaf)
                readable.append(common_leaf)

        draws = self._draw(readable, events)
        if readable and draws:
            for column in drawn_columns(self._dataset, draws, readable):
                profiles[column.leaf.name] = _profile(column)
        return ColumnSample(
            columns=list(profiles.values()),
            events_by_row_group={draw.row_group: draw.count for draw in draws},
            file_count=len({self._dataset.file[draw.row_group] for draw in draws}),
            schema_errors=schema_errors,
        )

    def read_row_group(
        self, row_group: int, columns: Sequence[ColumnProfile], chunk_events: int | None = None
    ) -> Iterator[list[ColumnProfile]]:
        """Reads a whole row group from its start, and yields new profiles of `columns` for each chunk.

        A chunk has `chunk_events` consecutive events, or by default as many as make a few megabytes.
        """
        leaves = [self._dataset.common(column.path) for column in columns]
        for chunk in row_group_columns(self._dataset, row_group, leaves, chunk_events):
            yield [_profile(column) for column in chunk]

    def _draw(self, leaves: Sequence[Leaf], events: int) -> list[Draw]:
        """Chooses the row groups of the sample, and the rows to keep from each."""
        affordable_row_groups = max(MOST_COLUMN_CHUNKS // max(len(leaves), 1), FEWEST_ROW_GROUPS)
        return draw_sample(
            self._dataset,
            self._dataset.sizes([leaf.path for leaf in leaves]),
            SAMPLE_BYTES,
            most_rows=events,
            fewest_row_groups=FEWEST_ROW_GROUPS,
            most_row_groups=min(affordable_row_groups, MOST_ROW_GROUPS),
        )


def _refuse_several_bad_files(given: SourceFiles) -> None:
    """Opens each file by itself, and raises `UnreadableFiles` if more than one fails."""
    files = given.event_files()
    errors = [printable(str(error)) for error in map(given.error_of, files) if error]
    if len(errors) > 1:
        heading = f"{len(errors)} of {counted(len(files), 'file')} cannot be read:"
        raise UnreadableFiles("\n  ".join([heading, *errors])) from None


def _unread_profile(leaf: Leaf, problem: str | None = None) -> ColumnProfile:
    """Returns a profile that has the column's name and type, but no values."""
    return ColumnProfile(
        name=leaf.name,
        path=leaf.path,
        kind=leaf.kind,
        arrow_type=str(leaf.type),
        declared_shape=leaf.shape,
        is_stored=leaf.index >= 0,
        problem=problem,
    )


def _profile(column: FlatColumn) -> ColumnProfile:
    if column.values is None:
        return _unread_profile(column.leaf, column.problem)
    return replace(
        _unread_profile(column.leaf),
        list_lengths=[MaskedItems(*lengths) for lengths in column.list_lengths],
        flat=MaskedItems(*column.values),
    )
