"""The attributes by which netCDF and the CF conventions say what a dataset's stored numbers mean."""

from typing import Any, NamedTuple

import numpy as np

from jaggraph._formats.hdf5_file import Unreadable
from jaggraph._offsets import Array


class Packing(NamedTuple):
    """A value is `stored * scale + offset`, or null where `stored` is among `missing`."""

    scale: float = 1
    offset: float = 0
    missing: tuple[float, ...] = ()
    unsigned: bool = False

    def unpack(self, stored: Array) -> tuple[Array, Array | None]:
        """The values, and which of them are null."""
        # `==` rounds a mark to float32 for float32 values, as its writer did. `np.isin` would not.
        null = np.any([stored == mark for mark in self.missing], axis=0) if self.missing else None
        if self.unsigned:
            stored = stored.view(stored.dtype.str.replace("i", "u"))
        if (self.scale, self.offset) != (1, 0):
            stored = stored.astype(np.float64) * self.scale + self.offset
        return stored, null


def packing_of(dataset: Any) -> Packing:
    scale, offset = _number(dataset, "scale_factor", 1), _number(dataset, "add_offset", 0)
    kind = dataset.dtype
    if kind.kind not in "iuf":
        if (scale, offset) != (1, 0):
            raise Unreadable("it has a scale_factor or add_offset, but not plain numbers. Store it unpacked")
        return Packing()
    marks = [mark for name in ("_FillValue", "missing_value") for mark in _numbers(dataset, name)]
    unsigned = kind.kind == "i" and str(dataset.attrs.get("_Unsigned")).lower() in ("true", "b'true'")
    # A NaN is missing already.
    return Packing(scale, offset, tuple(mark for mark in marks if not np.isnan(mark)), unsigned)


def _numbers(dataset: Any, name: str) -> list[Any]:
    values = np.ravel(dataset.attrs.get(name, []))
    if values.dtype.kind not in "iuf":
        raise Unreadable(f"its attribute {name} is not a number. Correct or remove it")
    return list(values.tolist())


def _number(dataset: Any, name: str, default: float) -> Any:
    first, *others = _numbers(dataset, name) or [default]
    if others:
        raise Unreadable(f"its attribute {name} is not a single number. Correct or remove it")
    return first
