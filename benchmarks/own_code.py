"""The user's own code and data: PyG's transforms against PyG's own loader, readers, and tables in memory."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import awkward as ak
import numpy as np
import pyarrow.parquet as pq
import torch
import torch_geometric.transforms as T
from torch_geometric.loader import DataLoader

from benchmarks import jets
from benchmarks.processes import peak
from benchmarks.timing import cores, ratio, scaled, table, turns, typical
from jaggraph import EventDataModule, Source

_BATCH = 128
_WORKERS = (0, 1, 2)


def run(folder: Path, repeats: int) -> None:
    with cores(2):
        header = ["Data", "Workers", "PyG, graphs a second", "jaggraph / PyG", "jaggraph / with one worker"]
        table("AddRandomWalkPE, on two cores", header, _against_pyg(folder, repeats))
    table(
        "The same jets, on one core",
        ["Work", "Events a second", "Share of the first"],
        _shares(_ways_to_distances(folder), repeats) + _shares(_sources(folder), repeats),
    )
    with cores(2):
        header = ["Files", "Events", "With a reader (MiB above the imports)", "As Parquet"]
        table("Memory, on two cores", header, _memory(folder))


# Against PyG


class _InMemory(torch.utils.data.Dataset):
    """PyG's data sets at their fastest: a list of graphs, which have their edges, and a transform."""

    def __init__(self, graphs: list[Any], transform: Callable[[Any], Any]) -> None:
        self._graphs = graphs
        self._transform = transform

    def __len__(self) -> int:
        return len(self._graphs)

    def __getitem__(self, number: int) -> Any:
        return self._transform(self._graphs[number])


def _against_pyg(folder: Path, repeats: int) -> Iterator[list[str]]:
    # A buffer that is smaller than the data has every epoch read the files again.
    cases = {
        "Molecules with stored bonds": {
            "train": _molecules(folder, scaled(24_000)),
            "nodes": {"x": "element"},
            "edges": {"index": ["first", "second"]},
            "shuffle_buffer": scaled(4000),
        },
        "Jets, with k=8": {
            "train": jets.files(folder, 4, scaled(5000)),
            "nodes": {"x": ["log(part_energy)", *jets.POS], "pos": jets.POS},
            "edges": {"k": 8},
            "shuffle_buffer": scaled(4000),
        },
    }
    transform = T.AddRandomWalkPE(8)
    for name, settings in cases.items():
        module = partial(EventDataModule, event={"y": "label"}, batch_size=_BATCH, **settings)
        in_order = module(shuffle_buffer=0).train_dataloader()
        graphs = _InMemory([graph.clone() for batch in in_order for graph in batch.to_data_list()], transform)
        ours = module(shuffle_buffer=0, graph_transform=transform).preview()
        theirs = next(iter(DataLoader(graphs, _BATCH)))
        torch.testing.assert_close(ours.to_dict(), theirs.to_dict())

        sides = {}
        for workers in _WORKERS:
            loader = DataLoader(
                graphs, _BATCH, shuffle=True, num_workers=workers, persistent_workers=workers > 0
            )
            sides[f"PyG {workers}"] = partial(_graphs_in, loader)
            data = module(graph_transform=transform, num_workers=workers)
            sides[f"jaggraph {workers}"] = partial(jets.epoch, data)
        rates = {side: each[1:] for side, each in turns(sides, repeats + 1).items()}
        for workers in _WORKERS:
            pyg, jaggraph = rates[f"PyG {workers}"], rates[f"jaggraph {workers}"]
            yield [
                name,
                str(workers),
                typical(pyg),
                ratio(jaggraph, pyg),
                ratio(jaggraph, rates["jaggraph 1"]),
            ]


def _graphs_in(loader: DataLoader) -> int:
    return sum(batch.num_graphs for batch in loader)


def _molecules(folder: Path, count: int) -> Path:
    """As in ZINC, about 23 atoms. Each is bonded to an earlier one, in both directions."""

    def columns() -> dict[str, Any]:
        rng = np.random.default_rng(0)
        sizes = rng.integers(9, 38, count)
        later = [np.arange(1, size) for size in sizes]
        earlier = [rng.integers(0, atoms) for atoms in later]
        forth = np.concatenate([np.append(a, b) for a, b in zip(later, earlier, strict=True)])
        back = np.concatenate([np.append(b, a) for a, b in zip(later, earlier, strict=True)])
        return {
            "element": jets.lists(sizes, rng.integers(1, 10, sizes.sum())),
            "first": jets.lists(2 * (sizes - 1), forth),
            "second": jets.lists(2 * (sizes - 1), back),
            "label": rng.integers(2, size=count),
        }

    return jets.stored(folder / f"molecules_{count}.parquet", columns, scaled(1000))


# Against jaggraph without the user's code


def _shares(modules: dict[str, EventDataModule], repeats: int) -> list[list[str]]:
    """Each module's later epochs, as a share of the first module's."""
    sides = {name: partial(jets.epoch, data) for name, data in modules.items()}
    rates = {name: each[1:] for name, each in turns(sides, repeats + 1).items()}
    first = next(iter(rates.values()))
    return [[name, typical(each), ratio(each, first)] for name, each in rates.items()]


def _ways_to_distances(folder: Path) -> dict[str, EventDataModule]:
    module = partial(jets.module, jets.files(folder, 4, scaled(5000)), shuffle_buffer=scaled(10_000))
    return {
        "Distances from edges.attr": module(edges={"k": 8, "attr": ["distance"]}),
        "Distances from T.Distance": module(edges={"k": 8}, graph_transform=T.Distance(norm=False)),
    }


def _sources(folder: Path) -> dict[str, EventDataModule]:
    paths = jets.files(folder, 4, scaled(50_000))
    arrow = pq.read_table(paths)
    module = partial(jets.module, paths)
    return {
        "Parquet": module(),
        "Parquet, with a batch_transform": module(batch_transform=_entries_and_features),
        "A reader's later epochs": module(train=Source(paths, reader=pq.read_table)),
        "A pandas frame": module(train=arrow.to_pandas()),
        "An ak.Array": module(train=ak.from_arrow(arrow)),
    }


def _entries_and_features(batch: Any) -> dict[str, Any]:
    return {"entry": batch.entry, "x": batch.x}


def _memory(folder: Path) -> Iterator[list[str]]:
    paths = jets.files(folder, 200, scaled(10_000))
    peak(partial(_epoch, paths[:1], pq.read_table))  # Compiling takes memory too.
    for count in (20, 200):
        events, with_reader = peak(partial(_epoch, paths[:count], pq.read_table))
        _, as_parquet = peak(partial(_epoch, paths[:count], None))
        yield [f"{number:,}" for number in (count, events, with_reader, as_parquet)]


def _epoch(paths: list[Path], reader: Callable[[str], Any] | None) -> int:
    return jets.epoch(jets.module(paths, train=Source(paths, reader=reader)))
