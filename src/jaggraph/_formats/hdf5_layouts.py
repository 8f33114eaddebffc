"""Recognises HDF5 files in which a dataset is not a column with a row for each event."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

PANDAS = (
    "it is part of a pandas DataFrame, which stores its columns side by side in blocks. "
    "Write the frame with pandas.read_hdf(...).to_parquet(...)"
)
_SPLITS = re.compile("train|test", re.IGNORECASE)

Shapes = Mapping[str, tuple[int, ...]]


def is_pandas_block(root: Any, path: str, fields: tuple[str, ...]) -> bool:
    """Whether that field of a dataset is pandas' own storage. The data columns of a table are not."""
    group, _, name = path.rpartition("/")
    if "/_i_table/" in f"/{path}":
        return True
    if name == "table":
        return "pandas_type" in root[f"/{group}"].attrs and "".join(fields).startswith("values_block_")
    return bool(re.match(r"axis\d|block\d+_", name)) and "pandas_type" in root[f"/{group}"].attrs


def single_events(shapes: Shapes) -> dict[str, str]:
    """The datasets that seem to belong to one event each, as `mol0/pos` and `mol1/pos` do, and why.

    Shapes cannot prove it, so this only decides what is offered to someone who has named no column.
    """
    contents: dict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)
    for path, shape in shapes.items():
        for end in re.finditer("/|$", path):
            contents[path[: end.start()]][path[end.start() :]] = shape
    # Groups are alike if they have the same members, and datasets if only a number tells them apart.
    families: dict[Any, Any] = defaultdict(dict)
    for path, members in contents.items():
        stem = re.sub(r"\d+", "0", path) if path in shapes else None
        families[path.rpartition("/")[0], frozenset(members), stem][path] = members
    found: dict[str, str] = {}
    for family in families.values():
        if len(family) > 1 and _are_events(family, shapes):
            first, second, *_ = family
            reason = (
                f'"{first}", "{second}" and their like seem to be one event each, or tables of their own, '
                "and not columns. Write one row for each event; or if the first axis does count events, "
                "name the dataset in an expression or in convert's --columns"
            )
            found |= {path + member: reason for path, members in family.items() for member in members}
    return found


def _are_events(family: Mapping[str, Shapes], shapes: Shapes) -> bool:
    inside = {path + member: shape for path, members in family.items() for member, shape in members.items()}
    lengths = {shape[0] for shape in inside.values()}
    has_peer = any(shape[0] in lengths for path, shape in shapes.items() if path not in inside)
    numbered = all(re.search(r"\d[^/]*$", path) for path in family)
    if len({frozenset((k, shape[0]) for k, shape in members.items()) for members in family.values()}) > 1:
        return numbered or not (has_peer or any(map(_SPLITS.search, family)))
    # Equally long datasets are columns, unless they are all that numbered groups of matrices have.
    are_groups = not any(path in shapes for path in family)
    return are_groups and numbered and not has_peer and any(len(shape) > 1 for shape in inside.values())
