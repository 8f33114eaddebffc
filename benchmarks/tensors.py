"""The same fixed-shape tensors, stored in different ways."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks import jets, limit
from benchmarks.timing import ratio, scaled, table, turns, typical
from jaggraph import EventDataModule

_SHAPE = (3, 16, 16)


def run(folder: Path, repeats: int) -> None:
    images = np.random.default_rng(0).standard_normal((scaled(40_000), *_SHAPE), np.float32)
    extension = pa.FixedShapeTensorArray.from_numpy_ndarray(images)
    nested = pa.array(images.reshape(-1))
    for size in reversed(_SHAPE):
        nested = pa.ListArray.from_arrays(np.arange(0, len(nested) + 1, size, np.int32), nested)
    columns = {
        "arrow.fixed_shape_tensor": extension,
        "nested lists": nested,
        "one flat list": extension.storage,
    }
    sides: dict[str, Any] = {}
    for number, (name, column) in enumerate(columns.items()):
        path = folder / f"tensors_{number}.parquet"
        pq.write_table(pa.table({"image": column}), path, 5000, compression="zstd", use_dictionary=False)
        data = EventDataModule(train=path, event={"image": "image"}, batch_size=256, shuffle_buffer=5000)
        batch = data.preview()
        assert torch.equal(batch["image"].flatten(1), torch.from_numpy(images)[batch["entry"]].flatten(1))
        sides |= {name: partial(jets.epoch, data), f"{name}, decoded": limit.best([path], (64, 512))[1]}
    found = turns(sides, 2 * repeats)
    rows = [[n, typical(found[n]), ratio(found[n], found[f"{n}, decoded"])] for n in columns]
    table("Tensors of 3 x 16 x 16", ["Stored as", "Events/s", "Share of iter_batches"], rows)
