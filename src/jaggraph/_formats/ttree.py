"""The reader of a ROOT TTree."""

from collections.abc import Collection, Iterator
from contextlib import nullcontext
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import uproot

from jaggraph._dataset import row_groups
from jaggraph._dataset.reader import Batches, FileReader
from jaggraph._dataset.row_groups import Rows, group_rows, merged, side_by_side
from jaggraph._dataset.schema import UNFIT, Leaf, is_named, shared_schema, unreadable_error
from jaggraph._errors import DataError
from jaggraph._formats.root_file import UNKNOWN, Opened, arrow_field, open_tree, to_arrow
from jaggraph._offsets import Array


class TreeReader(FileReader):
    """Each branch that holds data is a column. Row groups end where the baskets of all branches do."""

    def _describe(self, wanted: frozenset[str] | None) -> None:
        tree, self.tree, self.trees, branches, lock = open_tree(self.file)
        with lock:
            found = {name: _try_branch(name, each, is_named(name, wanted)) for name, each in branches.items()}
        unreadable = {name: reason for name, reason in found.items() if isinstance(reason, str)}
        fields = [field for name, field in found.items() if name not in unreadable]
        self.schema = shared_schema(pa.schema(fields), None, unreadable)
        if not tree.num_entries and any(branch.num_entries for branch in tree.itervalues()):
            raise DataError(
                f'the tree "{self.tree}" of {self.name} says that it has no entries, but its branches have '
                "some. Call SetEntries() on the tree before it is written."
            )
        named = [branch for branch in branches.values() if branch is not None]
        filled = [branch for branch in named if branch.num_entries == tree.num_entries and branch.num_baskets]
        self._edges = _tree_edges(filled, tree.num_entries)
        self.rows = np.diff(self._edges)
        self.values = {}
        for leaf in self.schema.under(wanted):
            branch = branches[leaf.path[0]]
            if leaf.shape or leaf.kind == "text":
                each = _bytes(branch) / max(tree.num_entries, 1) / leaf.width
                self.values[leaf.index] = np.ceil(self.rows * max(each, 1)).astype(np.int64)

    def _read(self, group: int, leaves: Collection[Leaf], rows: Rows) -> Batches:
        opened = open_tree(self.file)
        names = dict.fromkeys(leaf.path[0] for leaf in sorted(leaves, key=lambda leaf: leaf.index))
        yield from side_by_side([self._blocks(opened, name, group) for name in names], rows)

    def _blocks(self, opened: Opened, name: str, group: int) -> Iterator[Any]:
        """One branch of a row group, a few whole baskets at a time."""
        branch, (first, last) = opened.columns[name], self._edges[group : group + 2]
        offsets = np.array(branch.entry_offsets)
        edges = np.r_[first, offsets[(first < offsets) & (offsets < last)], last]
        fewest = max(row_groups.READ_BYTES * branch.num_entries // max(_bytes(branch), 1), 1)
        kind = self.schema.actual.field(name).type
        for start, end in pairwise(merged(edges, fewest).tolist()):
            # uproot builds the decoders of C++ objects as it reads them.
            with nullcontext() if _is_numbers(branch) else opened.lock:
                array = _decode(name, branch, start, end)
            if isinstance(array, str):
                raise unreadable_error(name, self.name, array)
            yield pa.RecordBatch.from_pydict({name: array if array.type == kind else array.cast(kind)})


def _is_numbers(branch: Any) -> bool:
    how = branch.interpretation
    return isinstance(how.content if isinstance(how, uproot.AsJagged) else how, uproot.AsDtype)


def _bytes(branch: Any) -> int:
    """The uncompressed size, with any baskets that are stored inside the tree's header."""
    return int(branch.member("fTotBytes") + sum(each.uncompressed_bytes for each in branch.embedded_baskets))


def _try_branch(name: str, branch: Any, decode: bool) -> Any:
    """The Arrow field of a branch, or the reason why it cannot be a column."""
    if branch is None:
        return "several branches have this name"
    # uproot takes the two more bytes that follow the flags of a referenced object for part of a number.
    if branch.member("fStreamerType", none_if_missing=True) == uproot.const.kBits:
        return "it holds ROOT's own flags, whose size varies where a TRef points to the object"
    total = branch.tree.num_entries
    if branch.num_entries != total:
        return f"it has {branch.num_entries:,} entries of the tree's {total:,}"
    try:
        field = arrow_field(name, branch.interpretation.awkward_form(branch.file))
    except OSError:
        raise
    except Exception:  # uproot has many types of error for a class that it does not know.
        return UNKNOWN.format(_typename(branch))
    if field is None:
        return UNFIT.format(_typename(branch))
    if decode and total and not _is_numbers(branch):
        # Whether uproot can decode C++ objects shows only in their bytes.
        first = _decode(name, branch, 0, 1)
        return first if isinstance(first, str) else field
    return field


def _decode(name: str, branch: Any, start: int, stop: int) -> Any:
    """Those entries as an Arrow array, or the reason why uproot cannot make sense of their sound bytes."""
    try:
        return to_arrow(branch.array(entry_start=start, entry_stop=stop))
    except Exception as error:
        error.add_note(f'(in the branch "{name}")')
        if _is_numbers(branch) or isinstance(error, OSError | MemoryError):
            raise
        # If the baskets decompress, the file is sound and the fault is uproot's.
        for number, _ in branch.entries_to_ranges_or_baskets(start, stop):
            try:
                branch.basket(number)
            except Exception:
                raise error from None
        return UNKNOWN.format(_typename(branch))


def _typename(branch: Any) -> str:
    try:
        return str(branch.typename)
    except Exception:  # uproot cannot even name some types, such as a leaf list of arrays.
        return str(branch.title)


def _tree_edges(branches: list[Any], total: int) -> Array:
    """Where row groups begin and end. If the baskets do not line up, the largest branch's decide."""
    if not branches or not total:
        return np.unique([0, total])
    fewest = group_rows(sum(map(_bytes, branches)) / total)
    layouts = {tuple(branch.entry_offsets) for branch in branches}
    shared = merged(reduce(np.intersect1d, map(np.array, layouts)), fewest)
    largest = merged(np.array(max(branches, key=_bytes).entry_offsets), fewest)
    return shared if len(shared) > 2 or len(largest) <= 2 else largest
