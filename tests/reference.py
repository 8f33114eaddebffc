"""Events as plain Python, and the slow, obviously right way from them to a batch."""

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch_geometric.data import Batch, Data

from jaggraph import EventDataModule


def random_events(rng, count, most=12):
    """Events with some empty, and with coordinates on a grid, so that distances are exact and often tie."""
    events = []
    for number in range(count):
        n = int(rng.integers(most + 1)) * (rng.random() > 0.15)
        hits = {
            "e": rng.integers(1, 9, n) / 4,
            "u": rng.integers(-4, 5, n) / 2,
            "v": rng.integers(-4, 5, n) / 2,
            "kind": rng.integers(3, size=n),
        }
        event = {"label": int(rng.integers(3)), "mass": float(rng.integers(1, 40)), "id": number}
        events.append(event | {name: values.tolist() for name, values in hits.items()})
    return events


SCHEMA = pa.schema(
    {"label": pa.int32(), "mass": pa.float64(), "id": pa.int64(), "kind": pa.list_(pa.int8())}
    | dict.fromkeys("euv", pa.list_(pa.float32()))
)


def as_awkward(events):
    return ak.from_arrow(pa.Table.from_pylist(events, SCHEMA))


def write_events(path, events, row_group_size=None):
    pq.write_table(pa.Table.from_pylist(events, SCHEMA), path, row_group_size=row_group_size)
    return str(path)


def write_sized(path, sizes, row_group_size=None, first=0, label=0):
    """Events of those sizes whose `id`, and every node's `e`, is `first` plus the row number."""
    ids = np.arange(first, first + len(sizes))
    offsets = np.concatenate([[0], np.cumsum(sizes)]).astype(np.int32)
    e = pa.ListArray.from_arrays(offsets, ids.repeat(sizes).astype(np.float32))
    table = pa.table({"id": ids, "label": np.full(len(ids), label), "e": e})
    pq.write_table(table, path, row_group_size=row_group_size)
    return str(path)


def sized_module(**arguments):
    """A data module for the files of `write_sized`."""
    return EventDataModule(**{"nodes": {"x": ["e"]}, "event": {"id": "id", "y": "label"}} | arguments)


def as_rank(data, rank, world):
    data._host.ranks = lambda: (rank, world, 1)
    return data


def entries(batches):
    return [batch["entry"].tolist() for batch in batches]


def neighbours(sources, centre, k=None, radius=None, own=None, loop=False):
    """Nearest first, ties to the lower index. `own` is the centre's number among the sources."""
    distances = [sum((a - b) ** 2 for a, b in zip(point, centre, strict=True)) for point in sources]
    near = sorted((d, j) for j, d in enumerate(distances) if j != own and (radius is None or d <= radius**2))
    return ([own] * loop + [j for _, j in near])[:k]


def edge_index(sources, centres, within=True, **search):
    pairs = [
        (j, i)
        for i, centre in enumerate(centres)
        for j in neighbours(sources, centre, own=i if within else None, **search)
    ]
    return torch.tensor(pairs, dtype=torch.int64).reshape(-1, 2).T.contiguous()


def matrix(rows, width):
    return torch.tensor(rows, dtype=torch.float32).reshape(-1, width)


def graph_batch(graphs):
    return Batch.from_data_list([graph if hasattr(graph, "stores") else Data(**graph) for graph in graphs])


def padded(tensors, length, value=0, wrap=False):
    out = torch.full((len(tensors), length, *tensors[0].shape[1:]), value, dtype=tensors[0].dtype)
    for row, tensor in enumerate(tensors):
        for slot in range(length if wrap and len(tensor) else len(tensor)):
            out[row, slot] = tensor[slot % len(tensor)]
    return out


def assert_same(actual, expected, tolerance=0.0):
    """Equal in type, keys, dtypes, shapes and values, with a batch's hidden tables."""
    if hasattr(expected, "stores"):
        assert type(actual) is type(expected)
        assert_same(actual.to_dict(), expected.to_dict(), tolerance)
        for name in ("_slice_dict", "_inc_dict", "_num_graphs") if isinstance(expected, Batch) else ():
            assert_same(getattr(actual, name), getattr(expected, name))
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key], tolerance)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    else:
        assert actual == expected
