"""The reader of an extended XYZ file. It finds where the frames begin, and ASE reads each."""

import io
from collections.abc import Collection, Iterator
from itertools import islice
from threading import Event
from typing import Any

import numpy as np
import pyarrow as pa
from ase.io import extxyz

from jaggraph._disk import tables
from jaggraph._errors import DataError
from jaggraph._offsets import Array, offsets_of
from jaggraph._recipe.fingerprint import fingerprint
from jaggraph._sources.reader import Batches, FileReader
from jaggraph._sources.row_groups import Rows, stretches
from jaggraph._sources.schema import Leaf, shared_schema

GROUP_BYTES = 1 << 20  # Saved loader states depend on the row groups, and so on this.
_KINDS = "bifU"  # NumPy's, in the order in which one holds another
_TYPES = (pa.bool_(), pa.int64(), pa.float64(), pa.large_string())
_ATOM = ("species", "symbols", "Z", "numbers", "pos", "positions")  # ASE makes numbers and positions of these

Frame = dict[str, tuple[Array, bool]]  # each value, and whether it has a row for each atom


class XyzReader(FileReader):
    """The file is read once to find its frames and their keys, which are kept on disk."""

    def _describe(self, wanted: frozenset[str] | None) -> None:
        file = self.file
        found = tables.remembered(
            file.version and fingerprint(["xyz", file.place, file.stamp, self._fingerprint]), self._survey
        )
        self._columns: dict[str, list[Any]] = found["columns"]
        self._starts, (self.rows, atoms) = (
            found["starts"],
            np.array(found["groups"], np.int64).reshape(-1, 2).T,
        )
        types = {}
        for name, (kind, *shape) in self._columns.items():
            types[name] = _TYPES[kind]
            for size in reversed(shape):
                types[name] = pa.large_list(types[name]) if size is None else pa.list_(types[name], size)
        self.schema = shared_schema(pa.schema(types), None, found["unreadable"])
        self.values = {
            leaf.index: (atoms if None in leaf.shape else self.rows)
            * int(np.prod(list(filter(None, leaf.shape))))
            for leaf in self.schema.under(wanted)
        }

    def _read(
        self, group: int, leaves: Collection[Leaf], rows: Rows, stop: Event | None, hold: bool
    ) -> Batches:
        byte, line = self._starts[group]
        frames = self._frames(byte, line, stop)
        for start, end in stretches(int(self.rows[group]), rows):
            own = [frame for *_, frame in islice(frames, end - start)]
            yield pa.record_batch(
                {leaf.name: _column(own, leaf.name, *self._columns[leaf.name]) for leaf in leaves}
            )

    def _survey(self) -> dict[str, Any]:
        starts: list[tuple[int, int]] = []
        groups: list[list[int]] = []
        columns: dict[str, list[Any]] = {}
        unreadable: dict[str, str] = {}
        for byte, line, frame in self._frames(0, 1, None):
            if not starts or byte - starts[-1][0] >= GROUP_BYTES:
                starts.append((byte, line))
                groups.append([0, 0])
            groups[-1] = [groups[-1][0] + 1, groups[-1][1] + len(frame["numbers"][0])]
            for name, (value, of_atoms) in frame.items():
                own = [
                    _KINDS.find(value.dtype.kind),
                    *([None, *value.shape[1:]] if of_atoms else value.shape),
                ]
                if (both := _common(columns.get(name, own), own)) is None:
                    unreadable.setdefault(
                        name, f"in the frame at line {line}, it is no number, text or array like the others"
                    )
                else:
                    columns[name] = both
        readable = {name: each for name, each in columns.items() if name not in unreadable}
        return {"starts": starts, "groups": groups, "columns": readable, "unreadable": unreadable}

    def _frames(self, byte: int, line: int, stop: Event | None) -> Iterator[tuple[int, int, Frame]]:
        """The frames from that place on, each with its byte and line. ASE would stop at an empty line."""
        stream = io.BufferedReader(self.file.ranges(stop), 1 << 18)
        stream.seek(byte)
        while first := stream.readline():
            lines = [first]
            if first.strip():
                try:
                    lines += islice(stream, int(first.decode("utf-8-sig")) + 1)
                    # Another dialect gives the cell in lines after the atoms.
                    while (after := stream.readline()).lstrip().startswith(b"VEC"):
                        lines.append(after)
                    stream.seek(-len(after), io.SEEK_CUR)
                    frame = _frame(b"".join(lines).decode("utf-8-sig"))
                except (ValueError, LookupError, TypeError, RuntimeError, extxyz.XYZError) as error:
                    raise DataError(
                        f"{self.name}: the frame at line {line} cannot be read ({error!r}). A frame is its "
                        "number of atoms, a line of keys, and a line for each atom."
                    ) from None
                yield byte, line, frame
            byte, line = byte + sum(map(len, lines)), line + len(lines)


def _frame(text: str) -> Frame:
    """ASE is shown only the structure. It would rename other keys, or make constraints of them."""
    keys: dict[str, Any] = {}
    renamed: dict[str, str] = {}

    def structure(line: str) -> dict[str, Any]:
        keys.update(extxyz.key_val_str_to_dict(line) if "=" in line else {"comment": line})
        shown = {name: keys.pop(name) for name in ("Lattice", "pbc", "Properties") if name in keys}
        fields = shown.get("Properties", "species:S:1:pos:R:3").split(":")
        for place, name in enumerate(fields[::3]):
            if name not in _ATOM:
                fields[3 * place] = renamed[name] = f"own{place}_"
        return shown | {"Properties": ":".join(fields)}

    atoms = next(extxyz.read_xyz(io.StringIO(text), 0, structure))
    of_atoms = {"numbers": atoms.numbers, "positions": atoms.positions}
    of_atoms |= {name: atoms.arrays[own] for name, own in renamed.items()}
    own = {"cell": atoms.cell.array, "pbc": atoms.pbc}
    # A key of the frame may have the name of one of the atoms, as `charge` often does.
    own |= {f"info.{k}" if k in (*of_atoms, *own) else k: v for k, v in (atoms.info | keys).items()}
    texts = {name: value.astype(str) for name, value in of_atoms.items() if value.dtype == object}
    frame = {name: (value, True) for name, value in (of_atoms | texts).items()}
    return frame | {name: (np.asarray(value), False) for name, value in own.items()}


def _common(a: list[Any], b: list[Any]) -> list[Any] | None:
    """The kind and shape that hold two values. ASE reads a list of one number as that number."""
    kind = max(a[0], b[0])
    if min(a[0], b[0]) < 0 or (a[1:] != b[1:] and max(len(a), len(b)) > 2):
        return None
    return [kind, *(a[1:] if a[1:] == b[1:] else [None])]


def _column(frames: list[Frame], name: str, kind: int, *shape: int | None) -> Any:
    values = [frame[name][0].reshape(-1) for frame in frames if name in frame]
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
