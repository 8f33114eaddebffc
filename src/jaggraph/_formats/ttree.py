"""The reader of a ROOT TTree.

ROOT calls a row an entry, and a column a branch. Each branch is compressed in blocks of entries, its baskets,
and those of different branches need not line up.
"""

from collections.abc import Collection, Iterator
from contextlib import nullcontext
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import uproot

from jaggraph._dataset import row_groups
from jaggraph._dataset.arrow_arrays import cast
from jaggraph._dataset.reader import Batches, FileReader
from jaggraph._dataset.row_groups import Rows, group_rows, merged, side_by_side
from jaggraph._dataset.schema import UNFIT, Leaf, is_named, shared_schema, unreadable_error
from jaggraph._errors import DataError
from jaggraph._formats.root_file import UNKNOWN_TYPE, SharedTree, arrow_field, open_tree, to_arrow
from jaggraph._offsets import Array


class _UnreadableBranch(Exception):
    """Says why a branch of a sound file cannot be a column."""


class TreeReader(FileReader):
    """Each branch that holds data is a column. Row groups end where the baskets of all branches do."""

    def _describe(self, wanted: frozenset[str] | None) -> None:
        shared = open_tree(self.file)
        self.tree = shared.name
        self.trees = shared.all_names
        total_entries = shared.tree.num_entries

        fields = []
        unreadable = {}
        with shared.lock:
            for name, branch in shared.columns.items():
                try:
                    fields.append(_branch_field(name, branch, try_decoding=is_named(name, wanted)))
                except _UnreadableBranch as reason:
                    unreadable[name] = str(reason)
        self.schema = shared_schema(pa.schema(fields), None, unreadable)

        if total_entries == 0 and any(branch.num_entries for branch in shared.tree.itervalues()):
            raise DataError(
                f'the tree "{self.tree}" of {self.name} says that it has no entries, but its branches have '
                "some. Call SetEntries() on the tree before it is written."
            )
        full_branches = [
            branch
            for branch in shared.columns.values()
            if branch is not None and branch.num_entries == total_entries and branch.num_baskets
        ]
        self._group_edges = _tree_edges(full_branches, total_entries)
        self.rows = np.diff(self._group_edges)

        self.values = {}
        for leaf in self.schema.under(wanted):
            if leaf.shape or leaf.kind == "text":
                entry_bytes = _uncompressed_bytes(shared.columns[leaf.path[0]]) / max(total_entries, 1)
                values_per_entry = max(entry_bytes / leaf.width, 1)
                self.values[leaf.index] = np.ceil(self.rows * values_per_entry).astype(np.int64)

    def _read(self, group: int, leaves: Collection[Leaf], rows: Rows) -> Batches:
        shared = open_tree(self.file)
        in_schema_order = sorted(leaves, key=lambda leaf: leaf.index)
        branch_names = dict.fromkeys(leaf.path[0] for leaf in in_schema_order)
        yield from side_by_side([self._read_branch(shared, name, group) for name in branch_names], rows)

    def _read_branch(self, shared: SharedTree, name: str, group: int) -> Iterator[Any]:
        """One branch of a row group, as Arrow batches of a few whole baskets each."""
        branch = shared.columns[name]
        arrow_type = self.schema.actual.field(name).type
        group_start, group_stop = self._group_edges[group : group + 2]
        for start, stop in pairwise(_read_edges(branch, group_start, group_stop)):
            # uproot builds the decoders of C++ objects as it reads them.
            lock = nullcontext() if _holds_plain_numbers(branch) else shared.lock
            try:
                with lock:
                    array = _decode(name, branch, start, stop)
            except _UnreadableBranch as reason:
                raise unreadable_error(name, self.name, str(reason)) from None
            yield pa.RecordBatch.from_pydict({name: cast(array, arrow_type)})


# Where to cut the entries


def _tree_edges(branches: list[Any], total_entries: int) -> Array:
    """Where row groups begin and end. If the baskets do not line up, the largest branch's decide."""
    if not branches or total_entries == 0:
        return np.unique([0, total_entries])
    entry_bytes = sum(map(_uncompressed_bytes, branches)) / total_entries
    fewest_entries = group_rows(entry_bytes)

    distinct_basket_edges = {tuple(branch.entry_offsets) for branch in branches}
    edges_in_all_branches = reduce(np.intersect1d, map(np.array, distinct_basket_edges))
    by_all_branches = merged(edges_in_all_branches, fewest_entries)

    largest_branch = max(branches, key=_uncompressed_bytes)
    by_largest_branch = merged(np.array(largest_branch.entry_offsets), fewest_entries)

    # Two edges make a single row group.
    if len(by_all_branches) <= 2 and len(by_largest_branch) > 2:
        return by_largest_branch
    return by_all_branches


def _read_edges(branch: Any, start: int, stop: int) -> list[int]:
    """Cuts the entries `start:stop` into reads of a few whole baskets, and returns their edges."""
    basket_edges = np.array(branch.entry_offsets)
    inner_edges = basket_edges[(start < basket_edges) & (basket_edges < stop)]
    entries_per_read = row_groups.READ_BYTES * branch.num_entries // max(_uncompressed_bytes(branch), 1)
    edges: list[int] = merged(np.r_[start, inner_edges, stop], max(entries_per_read, 1)).tolist()
    return edges


def _uncompressed_bytes(branch: Any) -> int:
    """The size of a branch, with any baskets that are stored inside the tree's header."""
    embedded_bytes = sum(basket.uncompressed_bytes for basket in branch.embedded_baskets)
    return int(branch.member("fTotBytes") + embedded_bytes)


# What uproot can decode


def _branch_field(name: str, branch: Any, try_decoding: bool) -> Any:
    """The Arrow field of a branch. Raises `_UnreadableBranch` if it cannot be a column."""
    if branch is None:
        raise _UnreadableBranch("several branches have this name")
    # uproot takes the two more bytes that follow the flags of a referenced object for part of a number.
    if branch.member("fStreamerType", none_if_missing=True) == uproot.const.kBits:
        raise _UnreadableBranch(
            "it holds ROOT's own flags, whose size varies where a TRef points to the object"
        )
    total_entries = branch.tree.num_entries
    if branch.num_entries != total_entries:
        raise _UnreadableBranch(f"it has {branch.num_entries:,} entries of the tree's {total_entries:,}")

    try:
        field = arrow_field(name, branch.interpretation.awkward_form(branch.file))
    except OSError:
        raise
    except Exception:  # uproot has many types of error for a class that it does not know.
        raise _UnreadableBranch(UNKNOWN_TYPE.format(_type_name(branch))) from None
    if field is None:
        raise _UnreadableBranch(UNFIT.format(_type_name(branch)))

    if try_decoding and total_entries > 0 and not _holds_plain_numbers(branch):
        # Whether uproot can decode C++ objects shows only in their bytes.
        _decode(name, branch, start=0, stop=1)
    return field


def _decode(name: str, branch: Any, start: int, stop: int) -> Any:
    """Those entries as an Arrow array. Raises `_UnreadableBranch` if uproot fails on bytes that are sound."""
    try:
        return to_arrow(branch.array(entry_start=start, entry_stop=stop))
    except Exception as error:
        error.add_note(f'(in the branch "{name}")')
        if _holds_plain_numbers(branch) or isinstance(error, OSError | MemoryError):
            raise
        # If the baskets decompress, the file is sound and the fault is uproot's.
        if not _baskets_decompress(branch, start, stop):
            raise
        raise _UnreadableBranch(UNKNOWN_TYPE.format(_type_name(branch))) from None


def _baskets_decompress(branch: Any, start: int, stop: int) -> bool:
    for basket_number, _ in branch.entries_to_ranges_or_baskets(start, stop):
        try:
            branch.basket(basket_number)
        except Exception:
            return False
    return True


def _holds_plain_numbers(branch: Any) -> bool:
    """Whether an entry is a number or a list of numbers, and not a C++ object."""
    interpretation = branch.interpretation
    if isinstance(interpretation, uproot.AsJagged):
        interpretation = interpretation.content
    return isinstance(interpretation, uproot.AsDtype)


def _type_name(branch: Any) -> str:
    try:
        return str(branch.typename)
    except Exception:  # uproot cannot even name some types, such as a leaf list of arrays.
        return str(branch.title)
