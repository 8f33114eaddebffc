"""Other ways from the same files to the same tensors."""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
import yaml
from torch_geometric.data import Batch, Data

from benchmarks.jets import BATCH, COLUMNS, POS, SCALED


def decode(paths: list[Path], piece: int | None = None) -> int:
    """pyarrow alone: whole row groups, or pieces that stay in the processor's cache."""
    rows = 0
    for path in paths:
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 16 if piece else 0) as file:
            columns = [name for name in file.schema_arrow.names if name in (*COLUMNS, "part")]
            if piece:
                rows += sum(map(len, file.iter_batches(piece, columns=columns, use_threads=False)))
            else:
                groups = range(file.num_row_groups)
                rows += sum(len(file.read_row_group(n, columns, use_threads=False)) for n in groups)
    return rows


def row_loop(path: Path, events: int, k: int | None = None, shuffle: bool = True) -> Iterator[Any]:
    """A `Data` per row. The features are computed for all rows at once, so a row costs only its slices."""
    with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 16) as file:
        table = next(file.iter_batches(events, columns=COLUMNS, use_threads=False))
    offsets = table["part_px"].offsets.to_numpy()
    px, py, energy, deta, dphi = (table[name].values.to_numpy() for name in COLUMNS[:5])
    jet_pt, jet_energy = (table[name].to_numpy().repeat(np.diff(offsets)) for name in COLUMNS[5:7])
    pt = np.sqrt(px * px + py * py)
    values = [
        *map(np.log, (pt, energy, pt / jet_pt, energy / jet_energy)),
        np.sqrt(deta * deta + dphi * dphi),
    ]
    scaled = [np.clip((v - c) * s, -5, 5) for v, (c, s) in zip(values, SCALED.values(), strict=True)]
    x, pos = (torch.from_numpy(np.stack(each, axis=1)) for each in ([*scaled, deta, dphi], [deta, dphi]))
    y, bounds = torch.tensor(table["label"].to_numpy()), offsets.tolist()
    order = np.random.default_rng(0).permutation(events) if shuffle else np.arange(events)
    for first in range(0, events, BATCH):
        rows = [(row, slice(*bounds[row : row + 2])) for row in order[first : first + BATCH].tolist()]
        batch = Batch.from_data_list([Data(x=x[own], pos=pos[own], y=y[row : row + 1]) for row, own in rows])
        if k:
            search = import_module("torch_cluster").knn_graph
            batch.edge_index = search(batch.pos, k, batch.batch, batch_size=len(rows))
        yield batch


def weaver(paths: list[Path], shuffle: bool = True, **fetching: Any) -> Any:
    """weaver-core's loader of `x`, `pos` and `mask`, padded to 128."""
    variables = {"pt": "np.sqrt(part_px * part_px + part_py * part_py)", "real": "ak.ones_like(part_energy)"}
    variables |= {f"x{number}": f"np.{value}" for number, value in enumerate(SCALED)}
    variables["x4"] = "np.sqrt(part_deta * part_deta + part_dphi * part_dphi)"
    # Its padding fails on a stored column of which only a range is fetched, so those are copied.
    pos = {f"{name}_copy": f"{name} * 1" for name in POS}
    variables |= pos
    x = [*([f"x{number}", *scaling] for number, scaling in enumerate(SCALED.values())), *pos]
    tensors = {"x": x, "pos": list(pos), "mask": ["real"]}
    inputs = {name: {"length": 128, "pad_mode": "constant", "vars": each} for name, each in tensors.items()}
    labels = {"type": "custom", "value": {"y": "label"}}
    config = paths[0].parent.parent / "weaver.yaml"
    config.write_text(
        yaml.safe_dump({"new_variables": variables, "inputs": inputs, "labels": labels}, sort_keys=False)
    )
    dataset = import_module("weaver.utils.dataset").SimpleIterDataset(
        {"_": list(map(str, paths))}, str(config), for_training=shuffle, async_load=False, **fetching
    )
    return torch.utils.data.DataLoader(dataset, batch_size=BATCH)
