"""The reader of a ROOT RNTuple.

Its rows are stored in clusters. A field's values and offsets are stored in numbered columns of plain numbers,
here called stored columns, and within a cluster each of those is a list of pages.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from jaggraph._dataset.reader import Batches, FileReader
from jaggraph._dataset.row_groups import Rows, group_rows, merged, side_by_side
from jaggraph._dataset.schema import UNFIT, Leaf, Schema, shared_schema
from jaggraph._formats.root_file import UNKNOWN_TYPE, SharedTree, arrow_field, open_tree, to_arrow
from jaggraph._offsets import Array

_NUMBERED_SUBFIELD = re.compile(r"\.\d+(?:\.|$)")  # as in `hits.0` and `hits.1.x`


class NTupleReader(FileReader):
    """Each top-level field is a column. Row groups are whole clusters, which uproot decodes at once."""

    def _describe(self, wanted: frozenset[str] | None) -> None:
        shared = open_tree(self.file)
        self.tree = shared.name
        self.trees = shared.all_names
        with shared.lock:
            forms = _awkward_forms(shared.columns)
            clusters = shared.tree.cluster_summaries
            pages_by_cluster = shared.tree.page_link_list
        self.schema = _schema_of(shared.columns, forms)

        self._cluster_edges = np.cumsum([0, *(cluster.num_entries for cluster in clusters)])
        total_rows = self._cluster_edges[-1]
        fewest_rows = group_rows(self.file.size / max(total_rows, 1))
        self._group_edges = merged(self._cluster_edges, fewest_rows)
        self.rows = np.diff(self._group_edges)

        self.values = {}
        for leaf in self.schema.under(wanted):
            self.values[leaf.index] = self._values_in_groups(forms[leaf.path[0]], pages_by_cluster)

    def _values_in_groups(self, form: Any, pages_by_cluster: list[Any]) -> Array:
        """About how many values the top-level field with that awkward form has in each row group."""
        # uproot puts the number of each stored column in a key of the form, such as "column-7".
        stored_columns = [int(number) for number in re.findall(r'"column-(\d+)', form.to_json())]
        in_clusters = [_longest_stored_column(pages, stored_columns) for pages in pages_by_cluster]
        before_cluster = np.cumsum([0, *in_clusters])
        clusters_at_group_edges = self._cluster_edges.searchsorted(self._group_edges)
        return np.diff(before_cluster[clusters_at_group_edges])

    def _read(self, group: int, leaves: Collection[Leaf], rows: Rows) -> Batches:
        start, stop = self._group_edges[group : group + 2]
        is_in_group = (start <= self._cluster_edges) & (self._cluster_edges <= stop)
        cluster_edges = np.unique(self._cluster_edges[is_in_group]).tolist()

        paths_by_field: dict[str, set[str]] = {}
        for leaf in sorted(leaves, key=lambda leaf: leaf.index):
            # A pair or tuple numbers its fields, so it is read whole: `hits.0` asks for `hits`.
            path, *_ = _NUMBERED_SUBFIELD.split(leaf.name)
            paths_by_field.setdefault(leaf.path[0], set()).add(path)

        shared = open_tree(self.file)
        streams = [_read_field(shared, name, paths, cluster_edges) for name, paths in paths_by_field.items()]
        yield from side_by_side(streams, rows)


def _read_field(shared: SharedTree, name: str, paths: set[str], cluster_edges: list[int]) -> Batches:
    """The top-level field `name`, as an Arrow batch for each cluster.

    Only the subfields at `paths` are decoded, such as `jets.pt`, unless `name` itself is among them.
    """
    field = shared.columns[name]
    with shared.lock:
        # This makes uproot parse all that it needs, so that the decoding below can do without the lock.
        field.array(entry_start=0, entry_stop=0)
    filters = {}
    if name not in paths:
        filters["filter_field"] = lambda subfield: subfield.path in paths
    for start, stop in pairwise(cluster_edges):
        array = field.arrays(entry_start=start, entry_stop=stop, **filters)[name]
        yield pa.RecordBatch.from_pydict({name: to_arrow(array)})
        del array  # or it would stay in memory while the next cluster is decoded


def _awkward_forms(fields: dict[str, Any]) -> dict[str, Any]:
    """The awkward form of each top-level field that uproot can read."""
    forms = {}
    for name, field in fields.items():
        with suppress(NotImplementedError):
            record_form, _ = field.to_akform()
            forms[name] = record_form.content(name)
    return forms


def _schema_of(fields: dict[str, Any], forms: dict[str, Any]) -> Schema:
    """The schema of the top-level fields, with a reason for each that cannot be a column."""
    readable = []
    unreadable = {}
    for name, field in fields.items():
        if name not in forms:
            unreadable[name] = UNKNOWN_TYPE.format(field.typename)
            continue
        as_arrow = arrow_field(name, forms[name])
        if as_arrow is None:
            unreadable[name] = UNFIT.format(field.typename)
        else:
            readable.append(as_arrow)
    return shared_schema(pa.schema(readable), None, unreadable)


def _longest_stored_column(pages_by_column: list[Any], stored_columns: list[int]) -> int:
    """The length of the longest of those stored columns in one cluster. A cluster may lack some of them."""
    longest = 0
    for number in stored_columns:
        if number < len(pages_by_column):
            pages = pages_by_column[number].pages or ()
            longest = max(longest, sum(page.num_elements for page in pages))
    return int(longest)
