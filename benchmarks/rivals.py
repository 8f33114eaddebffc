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


def row_loop(
    path: Path, events: int, k: int | None = None, shuffle: bool = True, ahead: bool = False
) -> Iterator[Any]:
    """A `Data` per row, from NumPy slices. With `ahead`, the features are computed for all rows at once."""
    with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 16) as file:
        table = next(file.iter_batches(events, columns=COLUMNS, use_threads=False))
    offsets = table["part_px"].offsets.to_numpy()
    particles = [table[name].values.to_numpy() for name in COLUMNS[:5]]
    jet = [table[name].to_numpy() for name in COLUMNS[5:7]]
    y, bounds = torch.tensor(table["label"].to_numpy()), offsets.tolist()
    whole = _features(*particles, *(each.repeat(np.diff(offsets)) for each in jet)) if ahead else None

    def graph(row: int) -> Data:
        own = slice(*bounds[row : row + 2])
        if whole:
            return Data(x=whole[0][own], pos=whole[1][own], y=y[row : row + 1])
        x, pos = _features(*(each[own] for each in particles), *(each[row] for each in jet))
        return Data(x=x, pos=pos, y=y[row : row + 1])

    order = np.random.default_rng(0).permutation(events) if shuffle else np.arange(events)
    for first in range(0, events, BATCH):
        batch = Batch.from_data_list([graph(row) for row in order[first : first + BATCH].tolist()])
        if k:
            search = import_module("torch_cluster").knn_graph
            batch.edge_index = search(batch.pos, k, batch.batch, batch_size=batch.num_graphs)
        yield batch


def _features(px: Any, py: Any, energy: Any, deta: Any, dphi: Any, jet_pt: Any, jet_energy: Any) -> list[Any]:
    pt = np.sqrt(px * px + py * py)
    values = [
        *map(np.log, (pt, energy, pt / jet_pt, energy / jet_energy)),
        np.sqrt(deta * deta + dphi * dphi),
    ]
    scaled = [np.clip((v - c) * s, -5, 5) for v, (c, s) in zip(values, SCALED.values(), strict=True)]
    return [torch.from_numpy(np.stack(each, axis=1)) for each in ([*scaled, deta, dphi], [deta, dphi])]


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
