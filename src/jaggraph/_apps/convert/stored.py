"""Reads the chosen columns of a file in the types that its writer gave them."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import pyarrow as pa

from jaggraph._apps.arguments import separated
from jaggraph._dataset.reader import FileReader
from jaggraph._dataset.row_groups import Rows, next_rows, rechunked
from jaggraph._dataset.schema import Leaf, Schema, unreadable_error
from jaggraph._errors import DataError, did_you_mean
from jaggraph._formats.csv import CsvReader
from jaggraph._formats.pandas_index import UNNAMED, range_indexes


def chosen_columns(reader: FileReader, patterns: Sequence[str] | None, keys: Collection[str]) -> list[str]:
    """The top-level columns that match a pattern, and the `keys`, in the file's order."""
    schema = reader.stored_schema()
    indexes = [name for name in range_indexes(schema, reader.rows.sum()) if name and name not in schema.names]
    names = [*schema.names, *reader.schema.unreadable, *indexes]
    if patterns is not None:
        wanted = {*keys, *(key.partition(".")[0] for key in keys), *[UNNAMED] * ("index" in keys)}
        for pattern in separated(patterns, names):
            known = [*names, *reader.partitions]
            if not (
                matches := [pattern] * (pattern in known) or [n for n in known if fnmatchcase(n, pattern)]
            ):
                raise DataError(
                    f'--columns: no column "{pattern}" in {reader.name}. {did_you_mean(pattern, known)}'
                )
            wanted.update(matches)
        names = [name for name in names if name in wanted]
    for name, count in Counter(names).items():
        if count > 1:
            raise DataError(f'{reader.name} has {count} columns named "{name}". Give each its own name.')
    return names


class Stored:
    """The `Reader` of those `columns` of a file that can be read. It is an error if one of `named` cannot.

    With `plain`, they get types that Arrow can compare, take and nest.
    """

    def __init__(self, base: FileReader, columns: Sequence[str], named: Collection[str], plain: bool) -> None:
        self.base, self.name, self.partitions, self.rows = base, base.name, base.partitions, base.rows
        self.content_id, self.version_id, self.reads_array = base.content_id, base.version_id, False
        self.inputs: Sequence[Any] = (base,)
        self.left_out = {name: why for name, why in base.schema.unreadable.items() if name in columns}
        for name, why in self.left_out.items():
            # What is wrong with a column of a CSV file can always be put right.
            if name in named or len(self.left_out) == len(columns) or isinstance(base, CsvReader):
                raise unreadable_error(name, self.name, why)
        if not columns and base.tree:
            raise DataError(f'the tree "{base.tree}" of {self.name} has no branches. Leave it out.')
        chosen, self._plain = set(columns), plain
        fields = [each for each in base.stored_schema() if each.name in chosen]
        self.schema = Schema(pa.schema([pa.field(f.name, _plain(f.type)) if plain else f for f in fields]))
        first = {leaf.path[0]: leaf.index for leaf in reversed(self.schema.leaves)}
        self.values: dict[int, Any] = {}
        for index, counts in base.values.items():
            if (leaf := base.schema.leaves[index]).path[0] in first:
                # An extension type hides its leaves, and then stands for them all.
                own = next((each.index for each in self.schema.find(leaf.path)), first[leaf.path[0]])
                self.values[own] = self.values.get(own, 0) + counts

    def read(self, group: int, leaves: Collection[Leaf], rows: Rows) -> Iterator[Any]:
        names = list(dict.fromkeys(leaf.path[0] for leaf in leaves))
        for batch in rechunked(self.base.read_stored(group, names, next_rows(rows, 0)), rows):
            if self._plain:
                columns = (
                    batch[name].storage if _is_awkward(batch[name].type) else batch[name] for name in names
                )
                batch = pa.record_batch([column.cast(_plain(column.type)) for column in columns], names)
            yield batch


def _is_awkward(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "awkward"


def _plain(kind: Any) -> Any:
    kind = kind.storage_type if _is_awkward(kind) else kind
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    views = ((pa.string_view(), pa.large_string()), (pa.binary_view(), pa.large_binary()))
    return next((to for view, to in views if kind == view), kind)
