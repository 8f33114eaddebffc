"""The reader of an extended XYZ file, in which each frame is an event.

The file is surveyed once, for where its row groups begin and for the type of each column. `xyz_frame.py`
parses the single frames.
"""

import io
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, BinaryIO, NamedTuple, Self, TypedDict

import numpy as np
import pyarrow as pa
from ase.io import extxyz
from fsspec.implementations.local import LocalFileSystem

from jaggraph._dataset.reader import Batches, FileReader, ReadOptions, Wanted
from jaggraph._dataset.row_groups import Rows, stretches
from jaggraph._dataset.schema import Leaf, shared_schema
from jaggraph._errors import DataError
from jaggraph._files import store
from jaggraph._files.location import File
from jaggraph._formats.converted import ConvertedReader, local_path
from jaggraph._formats.xyz_frame import FrameValue, XyzFrame, read_frame
from jaggraph._hashing import digest
from jaggraph._offsets import offsets_of
from jaggraph._settings.fingerprint import fingerprint
from jaggraph._settings.tables import Table

GROUP_BYTES = 1 << 20  # Saved loader states depend on the row groups, and so on this.
_BUFFER_BYTES = 1 << 18
_SHORTEST_ATOM_BYTES = len("H 0 0 0\n")
_PARSE_ERRORS = (ValueError, LookupError, TypeError, RuntimeError, OverflowError, extxyz.XYZError)

# The kinds of value, numbered so that a kind can hold all those with a smaller number.
_BOOLEAN, _INTEGER, _FLOAT, _TEXT = range(4)
_UNSUPPORTED = -1
_KIND_OF_DTYPE = {"b": _BOOLEAN, "i": _INTEGER, "f": _FLOAT, "U": _TEXT}
_NUMPY_TYPES = {_BOOLEAN: bool, _INTEGER: np.int64, _FLOAT: np.float64, _TEXT: str}
_ARROW_TYPES = {_BOOLEAN: pa.bool_(), _INTEGER: pa.int64(), _FLOAT: pa.float64(), _TEXT: pa.large_string()}


class _XyzColumnType(NamedTuple):
    """The type of a column in one frame. The positions have the kind `_FLOAT` and the shape `(None, 3)`.

    Attributes:
        shape: The size of each axis, or `None` where that varies from frame to frame.
    """

    kind: int
    shape: tuple[int | None, ...]

    @classmethod
    def of(cls, value: FrameValue) -> Self:
        kind = _KIND_OF_DTYPE.get(value.data.dtype.kind, _UNSUPPORTED)
        if value.is_per_atom:
            return cls(kind, (None, *value.data.shape[1:]))
        return cls(kind, value.data.shape)

    @classmethod
    def from_json(cls, stored: list[Any]) -> Self:
        kind, *shape = stored
        return cls(kind, tuple(shape))

    def to_json(self) -> list[Any]:
        return [self.kind, *self.shape]

    @property
    def fixed_size(self) -> int:
        """The product of the sizes that do not vary: the values for each atom, or else for each frame."""
        return math.prod(size for size in self.shape if size)

    def arrow_type(self) -> Any:
        arrow_type = _ARROW_TYPES[self.kind]
        for size in reversed(self.shape):
            arrow_type = pa.large_list(arrow_type) if size is None else pa.list_(arrow_type, size)
        return arrow_type


_ONE_TEXT = _XyzColumnType(_TEXT, ())


class _LocatedFrame(NamedTuple):
    """A frame, with the byte and the line at which it begins."""

    byte: int
    line: int
    frame: XyzFrame


@dataclass
class _FrameGroup:
    """A row group: the byte and the line at which it begins, and how much it holds."""

    byte: int
    line: int
    frames: int = 0
    atoms: int = 0


class _XyzSurvey(TypedDict):
    """What one pass over a file has found. It is kept on disk as JSON."""

    starts: list[tuple[int, int]]  # the first byte and line of each row group
    groups: list[tuple[int, int]]  # the number of frames and atoms in each row group
    columns: dict[str, list[Any]]  # from `_XyzColumnType.to_json`
    keys: list[str]  # the columns that come from the frames' comment lines
    unreadable: dict[str, str]
    partial: list[str]
    checksum: str
    opening: str | None


class XyzReader(FileReader):
    """A column is a property of the atoms, or a key in the frames' comment lines."""

    def __init__(self, file: File, wanted: Wanted, options: ReadOptions) -> None:
        super().__init__(file, wanted, options)
        self._file_version_id = self.version_id
        self._set_types(text_columns=options.texts)

    def _describe(self, wanted: frozenset[str] | None) -> None:
        self._wanted = wanted
        key = None
        if self.file.version_id:
            key = fingerprint(["xyz", self.file.version_id, self._file_content_id])
        survey = store.remembered(key, self._survey)

        self._types = {name: _XyzColumnType.from_json(stored) for name, stored in survey["columns"].items()}
        self._keys = survey["keys"]
        self._unreadable = survey["unreadable"]
        self._group_starts = survey["starts"]
        self.rows = np.array([frames for frames, _ in survey["groups"]], np.int64)
        self._atoms = np.array([atoms for _, atoms in survey["groups"]], np.int64)
        self.partial = survey["partial"]
        self.checksum = survey["checksum"]
        self.opening = survey["opening"]

    def _read(self, group: int, leaves: Collection[Leaf], rows: Rows) -> Batches:
        byte, line = self._group_starts[group]
        remaining_frames = _read_frames(self.file, byte, line)
        for start, end in stretches(int(self.rows[group]), rows):
            frames = [located.frame for located in islice(remaining_frames, end - start)]
            yield pa.record_batch(
                {leaf.name: _to_arrow(frames, leaf.name, self._types[leaf.name]) for leaf in leaves}
            )

    @classmethod
    def agree_on_types(cls, readers: Sequence[Self]) -> None:
        kinds_by_column: dict[str, set[int]] = {}
        for reader in readers:
            for name, column_type in reader._types.items():
                kinds_by_column.setdefault(name, set()).add(column_type.kind)
        text_columns = [name for name, kinds in kinds_by_column.items() if _must_be_text(kinds)]
        for reader in readers:
            reader._set_types(text_columns)

    def _set_types(self, text_columns: Collection[str]) -> None:
        """Sets the schema and all that depends on it. The keys among `text_columns` become text."""
        for name in text_columns:
            if name in self._types and name in self._keys:
                self._types[name] = _ONE_TEXT
        arrow_types = {name: column_type.arrow_type() for name, column_type in self._types.items()}
        self.schema = shared_schema(pa.schema(arrow_types), None, self._unreadable)

        self.values = {}
        for leaf in self.schema.under(self._wanted):
            items = self._atoms if None in leaf.shape else self.rows
            self.values[leaf.index] = items * self._types[leaf.name].fixed_size
        if self._file_version_id:
            # The same bytes give other values under other types.
            types = digest((name, column_type.to_json()) for name, column_type in self._types.items())
            self.version_id = f"{self._file_version_id}:{types}"

    def _survey(self) -> _XyzSurvey:
        """Reads the whole file."""
        groups: list[_FrameGroup] = []
        columns = _ColumnsSoFar()
        opening = None
        for byte, line, frame in _read_frames(self.file, byte=0, line=1):
            if not groups or byte - groups[-1].byte >= GROUP_BYTES:
                groups.append(_FrameGroup(byte, line))
            groups[-1].frames += 1
            groups[-1].atoms += len(frame["numbers"].data)
            if opening is None:
                opening = _frame_checksum(frame)
            columns.add(frame, line)

        readable = [name for name in columns.types if name not in columns.unreadable]
        frame_count = sum(group.frames for group in groups)
        return {
            "starts": [(group.byte, group.line) for group in groups],
            "groups": [(group.frames, group.atoms) for group in groups],
            "columns": {name: columns.types[name].to_json() for name in readable},
            "keys": sorted(columns.keys),
            "unreadable": columns.unreadable,
            "partial": [name for name in columns.types if columns.frames_with[name] < frame_count],
            "checksum": self.file.checksum(),
            "opening": opening,
        }


class CompressedXyzReader(ConvertedReader):
    """Nothing can seek in such a file. So it is unpacked, and read once by an `XyzReader`."""

    def _events(self, file: File, wanted: Wanted, options: ReadOptions) -> Table:
        with local_path(file, unpacked=True) as path:
            copy = replace(File.listed(LocalFileSystem(), path, {}), name=file.name)
            reader = XyzReader(copy, wanted, options)
            batches = [
                batch
                for group, rows in enumerate(reader.rows.tolist())
                for batch in reader.read(group, reader.schema.leaves, rows)
            ]
        self.partial = reader.partial
        return Table(pa.Table.from_batches(batches, reader.schema.actual), reader.schema.unreadable)


def _frame_checksum(frame: XyzFrame) -> str:
    """Checkpoints store it for a file's first frame, so it must never change."""
    return digest(value.text if value.text else value.data.tolist() for value in frame.values())


# The types of the columns


class _ColumnsSoFar:
    """What the frames of a file have shown of its columns.

    Attributes:
        types: For each column, a type that holds its values.
        keys: The columns that come from a comment line.
        unreadable: For each column whose values fit no one type, the reason.
        frames_with: How many frames have each column.
    """

    def __init__(self) -> None:
        self.types: dict[str, _XyzColumnType] = {}
        self.keys: set[str] = set()
        self.unreadable: dict[str, str] = {}
        self.frames_with: Counter[str] = Counter()

    def add(self, frame: XyzFrame, line: int) -> None:
        self.frames_with.update(frame.keys())
        for name, value in frame.items():
            if value.text is not None:
                self.keys.add(name)
            in_this_frame = _XyzColumnType.of(value)
            in_earlier_frames = self.types.get(name, in_this_frame)
            common = _common_type(in_earlier_frames, in_this_frame, is_key=name in self.keys)
            if common is None:
                reason = f"in the frame at line {line}, it is no number, text or array like the others"
                self.unreadable.setdefault(name, reason)
            else:
                self.types[name] = common


def _common_type(first: _XyzColumnType, second: _XyzColumnType, is_key: bool) -> _XyzColumnType | None:
    """The type that holds the values of both, if there is one."""
    if _UNSUPPORTED in (first.kind, second.kind):
        return None
    if is_key and _must_be_text({first.kind, second.kind}):
        return _ONE_TEXT
    kind = max(first.kind, second.kind)
    if first.shape == second.shape:
        return _XyzColumnType(kind, first.shape)
    # A list of one number is written like that number, so single numbers go with lists of any length.
    if len(first.shape) <= 1 and len(second.shape) <= 1:
        return _XyzColumnType(kind, (None,))
    return None


def _must_be_text(kinds: set[int]) -> bool:
    """Whether a key whose values look like those kinds is text, as one with `F` and `7` is."""
    return _TEXT in kinds or (_BOOLEAN in kinds and len(kinds) > 1)


# From bytes to frames, and from frames to Arrow


def _read_frames(file: File, byte: int, line: int) -> Iterator[_LocatedFrame]:
    """The frames from that byte and line on. Empty lines between them, where ASE would stop, are skipped."""
    stream = io.BufferedReader(file.ranges(), _BUFFER_BYTES)
    stream.seek(byte)
    while first_line := stream.readline():
        lines = [first_line]
        if first_line.strip():
            try:
                atom_count = int(first_line.decode("utf-8-sig"))
                lines += _rest_of_frame(stream, atom_count, file.size)
                frame = read_frame([encoded.decode("utf-8-sig") for encoded in lines])
            except _PARSE_ERRORS as error:
                raise DataError(
                    f"{file.name}: the frame at line {line} cannot be read ({error!r}). A frame is its "
                    "number of atoms, a line of keys, and a line for each atom."
                ) from None
            yield _LocatedFrame(byte, line, frame)
        byte += sum(map(len, lines))
        line += len(lines)


def _rest_of_frame(stream: BinaryIO, atom_count: int, file_size: int) -> list[bytes]:
    """The lines that follow a frame's number of atoms: its comment, and a line for each atom."""
    most_atoms = (file_size - stream.tell()) // _SHORTEST_ATOM_BYTES
    if not 0 <= atom_count <= most_atoms:
        raise ValueError(
            f"it has {atom_count:,} atoms, and the rest of the file sets a limit of {most_atoms:,}"
        )
    lines = list(islice(stream, 1 + atom_count))
    if len(lines) < 1 + atom_count:
        raise ValueError(f"the file ends before its {atom_count:,} atoms do")

    # Another dialect gives the cell in lines after the atoms.
    next_line = stream.readline()
    while next_line.lstrip().startswith(b"VEC"):
        lines.append(next_line)
        next_line = stream.readline()
    stream.seek(-len(next_line), io.SEEK_CUR)  # That line belongs to the next frame.
    return lines


def _to_arrow(frames: list[XyzFrame], name: str, column_type: _XyzColumnType) -> Any:
    """One column as an Arrow array with an item for each frame. It is null where a frame lacks the column."""
    item_type = _ARROW_TYPES[column_type.kind]
    if column_type == _ONE_TEXT:
        return pa.array([frame[name].text if name in frame else None for frame in frames], item_type)

    dtype = _NUMPY_TYPES[column_type.kind]
    by_frame = [frame[name].data.reshape(-1).astype(dtype) for frame in frames if name in frame]
    array = pa.array(np.concatenate([np.empty(0, dtype), *by_frame]), item_type)
    for size in reversed(column_type.shape):
        if size is None:
            lengths = np.array([len(values) for values in by_frame], int) // column_type.fixed_size
            array = pa.LargeListArray.from_arrays(offsets_of(lengths), array)
        else:
            array = pa.FixedSizeListArray.from_arrays(array, size)

    is_present = np.array([name in frame for frame in frames])
    if is_present.all():
        return array
    # So far the array has items only for the frames that have the column. Taking a null index gives a null.
    item_indices = np.cumsum(is_present) - 1
    return array.take(pa.array(item_indices, mask=~is_present))
