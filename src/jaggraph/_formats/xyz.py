"""The reader of an extended XYZ file. It finds where the frames begin, and the type of each column."""

import io
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any, BinaryIO, Self

import numpy as np
import pyarrow as pa
from ase.io import extxyz

from jaggraph._dataset.reader import Batches, FileReader, TextOptions
from jaggraph._dataset.row_groups import Rows, stretches
from jaggraph._dataset.schema import Leaf, shared_schema
from jaggraph._errors import DataError
from jaggraph._files import store
from jaggraph._files.location import File
from jaggraph._formats.xyz_frame import Frame, Value, read_frame
from jaggraph._hashing import digest
from jaggraph._offsets import offsets_of
from jaggraph._settings.fingerprint import fingerprint

GROUP_BYTES = 1 << 20  # Saved loader states depend on the row groups, and so on this.
_KINDS = "bifU"  # NumPy's, in the order in which one holds another
_TYPES = (pa.bool_(), pa.int64(), pa.float64(), pa.large_string())
_BOOLEAN = _KINDS.index("b")
_TEXT = _KINDS.index("U")
_SHORTEST_ATOM = len("H 0 0 0\n")

Column = list[Any]  # its place in `_KINDS`, and then the size of each axis, or `None` where that varies


class XyzReader(FileReader):
    """The file is read once to find its frames and their keys, which are kept on disk."""

    def __init__(self, file: File, wanted: Collection[str] | None, options: TextOptions) -> None:
        super().__init__(file, wanted, options)
        self._file_version_id = self.version_id
        self._read_as_text(options.texts)

    def _describe(self, wanted: frozenset[str] | None) -> None:
        file, self._wanted = self.file, wanted
        key = file.version_id and fingerprint(["xyz", file.version_id, self._file_content_id])
        found = store.remembered(key, self._survey)
        self._columns: dict[str, Column] = found["columns"]
        self._keys, self._unreadable, self._starts = found["keys"], found["unreadable"], found["starts"]
        self.rows, self._atoms = np.array(found["groups"], np.int64).reshape(-1, 2).T
        self.partial, self.checksum, self.opening = found["partial"], found["checksum"], found["opening"]

    @classmethod
    def agree_on_types(cls, readers: Sequence[Self]) -> None:
        kinds: dict[str, set[int]] = {}
        for reader in readers:
            for name, (kind, *_) in reader._columns.items():
                kinds.setdefault(name, set()).add(kind)
        texts = [name for name, own in kinds.items() if _must_be_text(own)]
        for reader in readers:
            reader._read_as_text(texts)

    def _read_as_text(self, names: Collection[str]) -> None:
        """Makes those of the frames' keys text, and sets the schema."""
        self._columns |= {name: [_TEXT] for name in names if name in self._columns and name in self._keys}
        types = {}
        for name, (kind, *shape) in self._columns.items():
            types[name] = _TYPES[kind]
            for size in reversed(shape):
                types[name] = pa.large_list(types[name]) if size is None else pa.list_(types[name], size)
        self.schema = shared_schema(pa.schema(types), None, self._unreadable)
        self.values = {}
        for leaf in self.schema.under(self._wanted):
            items = self._atoms if None in leaf.shape else self.rows
            self.values[leaf.index] = items * int(np.prod(list(filter(None, leaf.shape))))
        self.version_id = self._file_version_id and f"{self._file_version_id}:{digest(self._columns.items())}"

    def _read(self, group: int, leaves: Collection[Leaf], rows: Rows) -> Batches:
        byte, line = self._starts[group]
        frames = self._frames(byte, line)
        for start, end in stretches(int(self.rows[group]), rows):
            own = [frame for *_, frame in islice(frames, end - start)]
            yield pa.record_batch(
                {leaf.name: _column(own, leaf.name, *self._columns[leaf.name]) for leaf in leaves}
            )

    def _survey(self) -> dict[str, Any]:
        starts: list[tuple[int, int]] = []
        groups: list[list[int]] = []
        columns: dict[str, Column] = {}
        unreadable: dict[str, str] = {}
        keys: set[str] = set()
        frames_with: Counter[str] = Counter()
        opening = None
        for byte, line, frame in self._frames(0, 1):
            if not starts or byte - starts[-1][0] >= GROUP_BYTES:
                starts.append((byte, line))
                groups.append([0, 0])
            groups[-1] = [groups[-1][0] + 1, groups[-1][1] + len(frame["numbers"].data)]
            opening = opening or digest(value.text or value.data.tolist() for value in frame.values())
            frames_with.update(frame.keys())
            for name, value in frame.items():
                if value.text is not None:
                    keys.add(name)
                own = _column_of(value)
                if (both := _common(columns.get(name, own), own, name in keys)) is None:
                    reason = f"in the frame at line {line}, it is no number, text or array like the others"
                    unreadable.setdefault(name, reason)
                else:
                    columns[name] = both
        return {
            "starts": starts,
            "groups": groups,
            "columns": {name: each for name, each in columns.items() if name not in unreadable},
            "keys": sorted(keys),
            "unreadable": unreadable,
            "partial": [name for name in columns if frames_with[name] < frames_with["numbers"]],
            "checksum": self.file.checksum(),
            "opening": opening,
        }

    def _frames(self, byte: int, line: int) -> Iterator[tuple[int, int, Frame]]:
        """The frames from that place on, each with its byte and line. ASE would stop at an empty line."""
        stream = io.BufferedReader(self.file.ranges(), 1 << 18)
        stream.seek(byte)
        while first := stream.readline():
            lines = [first]
            if first.strip():
                try:
                    lines += self._rest_of_frame(stream, int(first.decode("utf-8-sig")))
                    frame = read_frame([each.decode("utf-8-sig") for each in lines])
                except (
                    ValueError,
                    LookupError,
                    TypeError,
                    RuntimeError,
                    OverflowError,
                    extxyz.XYZError,
                ) as error:
                    raise DataError(
                        f"{self.name}: the frame at line {line} cannot be read ({error!r}). A frame is its "
                        "number of atoms, a line of keys, and a line for each atom."
                    ) from None
                yield byte, line, frame
            byte, line = byte + sum(map(len, lines)), line + len(lines)

    def _rest_of_frame(self, stream: BinaryIO, atoms: int) -> list[bytes]:
        """The lines that follow a frame's number of atoms."""
        room = (self.file.size - stream.tell()) // _SHORTEST_ATOM
        if not 0 <= atoms <= room:
            raise ValueError(f"it has {atoms:,} atoms, and the rest of the file sets a limit of {room:,}")
        lines = list(islice(stream, atoms + 1))
        if len(lines) <= atoms:
            raise ValueError(f"the file ends before its {atoms:,} atoms do")
        # Another dialect gives the cell in lines after the atoms.
        while (after := stream.readline()).lstrip().startswith(b"VEC"):
            lines.append(after)
        stream.seek(-len(after), io.SEEK_CUR)
        return lines


def _column_of(value: Value) -> Column:
    shape = [None, *value.data.shape[1:]] if value.of_atoms else value.data.shape
    return [_KINDS.find(value.data.dtype.kind), *shape]


def _must_be_text(kinds: set[int]) -> bool:
    """Whether a key whose values look like those kinds is text, as one with `F` and `7` is."""
    return _TEXT in kinds or (_BOOLEAN in kinds and len(kinds) > 1)


def _common(a: Column, b: Column, is_key: bool) -> Column | None:
    """The kind and shape that hold two values. A list of one number looks like that number."""
    if min(a[0], b[0]) < 0:
        return None
    if is_key and _must_be_text({a[0], b[0]}):
        return [_TEXT]
    if a[1:] == b[1:]:
        return [max(a[0], b[0]), *a[1:]]
    return [max(a[0], b[0]), None] if max(len(a), len(b)) <= 2 else None


def _column(frames: list[Frame], name: str, kind: int, *shape: int | None) -> Any:
    if kind == _TEXT and not shape:
        return pa.array([frame[name].text if name in frame else None for frame in frames], _TYPES[kind])
    values = [frame[name].data.reshape(-1) for frame in frames if name in frame]
    dtype = (bool, np.int64, np.float64, str)[kind]
    array = pa.array(
        np.concatenate([np.empty(0, dtype), *(each.astype(dtype) for each in values)]), _TYPES[kind]
    )
    inner = int(np.prod(list(filter(None, shape))))
    for size in reversed(shape):
        if size is None:
            array = pa.LargeListArray.from_arrays(
                offsets_of(np.array([len(each) // inner for each in values], int)), array
            )
        else:
            array = pa.FixedSizeListArray.from_arrays(array, size)
    absent = np.array([name not in frame for frame in frames])
    return array.take(pa.array(np.cumsum(~absent) - 1, mask=absent)) if absent.any() else array
