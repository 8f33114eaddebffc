"""The reader of a ROOT RNTuple."""

import re
from collections.abc import Collection
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from jaggraph._dataset.reader import Batches, FileReader
from jaggraph._dataset.row_groups import Rows, group_rows, merged, side_by_side
from jaggraph._dataset.schema import UNFIT, Leaf, shared_schema
from jaggraph._formats.root_file import UNKNOWN, Opened, arrow_field, open_tree, to_arrow


class NTupleReader(FileReader):
    """Each top-level field is a column. Row groups are whole clusters, which uproot decodes at once."""

    def _describe(self, wanted: frozenset[str] | None) -> None:
        ntuple, self.tree, self.trees, columns, lock = open_tree(self.file)
        with lock:
            forms, clusters, pages = _forms(columns), ntuple.cluster_summaries, ntuple.page_link_list
        fields = {name: arrow_field(name, form) for name, form in forms.items()}
        unreadable = {
            name: (UNFIT if name in forms else UNKNOWN).format(column.typename)
            for name, column in columns.items()
            if fields.get(name) is None
        }
        readable = [field for field in fields.values() if field is not None]
        self.schema = shared_schema(pa.schema(readable), None, unreadable)
        self._clusters = np.cumsum([0, *(cluster.num_entries for cluster in clusters)])
        self._edges = merged(self._clusters, group_rows(self.file.size / max(self._clusters[-1], 1)))
        self.rows = np.diff(self._edges)
        self.values = {}
        for leaf in self.schema.under(wanted):
            stored = [int(n) for n in re.findall(r'"column-(\d+)', forms[leaf.path[0]].to_json())]
            before = np.cumsum([0, *(_most_values(cluster, stored) for cluster in pages)])
            self.values[leaf.index] = np.diff(before[self._clusters.searchsorted(self._edges)])

    def _read(self, group: int, leaves: Collection[Leaf], rows: Rows) -> Batches:
        first, last = self._edges[group : group + 2]
        edges = np.unique(self._clusters[(first <= self._clusters) & (self._clusters <= last)]).tolist()
        columns: dict[str, set[str]] = {}
        for leaf in sorted(leaves, key=lambda leaf: leaf.index):
            # A pair or tuple numbers its fields, so it is read whole.
            columns.setdefault(leaf.path[0], set()).add(re.split(r"\.\d+(?:\.|$)", leaf.name)[0])
        opened = open_tree(self.file)
        streams = [_blocks(opened, name, fields, edges) for name, fields in columns.items()]
        yield from side_by_side(streams, rows)


def _blocks(opened: Opened, name: str, fields: set[str], edges: list[int]) -> Batches:
    """Those `fields` of the column `name`, a cluster at a time."""
    column = opened.columns[name]
    with opened.lock:
        # This makes uproot parse all that it needs, so that the decoding below can do without the lock.
        column.array(entry_start=0, entry_stop=0)
    only = {} if name in fields else {"filter_field": lambda field: field.path in fields}
    for start, end in pairwise(edges):
        array = column.arrays(entry_start=start, entry_stop=end, **only)[name]
        yield pa.RecordBatch.from_pydict({name: to_arrow(array)})
        del array  # or it would stay in memory while the next cluster is decoded


def _forms(columns: dict[str, Any]) -> dict[str, Any]:
    """The awkward form of each top-level field that uproot can read."""
    forms = {}
    for name, column in columns.items():
        with suppress(NotImplementedError):
            forms[name] = column.to_akform()[0].content(name)
    return forms


def _most_values(cluster: list[Any], columns: list[int]) -> int:
    """The length of the longest of those stored columns in a cluster."""
    lengths = (sum(page.num_elements for page in cluster[n].pages or ()) for n in columns if n < len(cluster))
    return int(max(lengths, default=0))
