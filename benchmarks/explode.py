"""An epoch of jets from rows that are whole collisions, against a hand-written awkward script.

The files have the shape of CMS's PFNano: a row has about 1,800 candidates and 6.4 jets, and a table of
about 180 links that says which candidates each jet has.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import awkward as ak
import numpy as np
import pyarrow.parquet as pq
import torch
from torch_geometric.data import Batch

from benchmarks import jets, limit
from benchmarks.processes import peak
from benchmarks.timing import fastest, ratio, scaled, table, turns, typical
from jaggraph import EventDataModule

_BUFFER = 20_000  # jets that either side mixes at a time
_GROUP = 1000  # rows in a row group


def run(folder: Path, repeats: int) -> None:
    paths = files(folder)
    torch.testing.assert_close(
        _in_order(loader(paths[:1])), _in_order(_script(paths[:1])), atol=1e-5, rtol=1e-5
    )
    total = _count(loader, paths)
    sizes = {str(rows): partial(_count, _script, paths[:1], rows) for rows in (100, 250, _GROUP)}
    rows = int(fastest(sizes, 2))
    name, decode = limit.best(paths, (16, 64, 250))
    script = f"awkward script, {rows} rows at a time"
    sides = {
        "jaggraph": partial(_count, loader, paths),
        script: partial(_count, _script, paths, rows),
        name: lambda: decode() and total,
    }
    found = turns(sides, 2 * repeats)
    table(
        f"An epoch of {total:,} jets from index-linked tables",
        ["Work", "Jets/s", "Against the script"],
        ([side, typical(each), ratio(each, found[script])] for side, each in found.items()),
    )
    table(
        "Memory as rows grow, with about as many nodes in all",
        [
            "Jets a row",
            "Candidates a row",
            "Jets x candidates, in all",
            "Nodes",
            "Peak above the start (MiB)",
        ],
        (_memory(folder, growth) for growth in (1, 4, 16, 64)),
    )


def _memory(folder: Path, growth: int) -> list[str]:
    rows = scaled(2048 // growth)
    nodes, used = peak(partial(_nodes, _file(folder, 0, rows, growth)), partial(_nodes, _file(folder, 0, 10)))
    sizes = [6.4 * growth, 1820 * growth, 6.4 * 1820 * growth**2 * rows, nodes, used]
    return [f"{size:,.0f}" for size in sizes]


def _nodes(path: Path) -> int:
    return sum(len(batch.x) for batch in loader([path]))


def _count(side: Any, *arguments: Any) -> int:
    return sum(len(batch.entry) for batch in side(*arguments))


def files(folder: Path) -> list[Path]:
    return [_file(folder, seed, scaled(4000)) for seed in range(4)]


def loader(paths: list[Path], **more: Any) -> Any:
    return EventDataModule(
        train=paths,
        explode=["Jet_*"],
        cut="Jet_pt > 20",
        define={
            "pt": "PFCands_pt[JetPFCands_pFCandsIdx]",
            "deta": "PFCands_eta[JetPFCands_pFCandsIdx] - Jet_eta",
            "dphi": "delta_phi(PFCands_phi[JetPFCands_pFCandsIdx], Jet_phi)",
            "charge": "PFCands_charge[JetPFCands_pFCandsIdx]",
        },
        nodes={
            "x": ["log(pt)", "log(pt / Jet_pt)", "hypot(deta, dphi)", "charge", "deta", "dphi"],
            "pos": ["deta", "dphi"],
            "cut": "JetPFCands_jetIdx == subentry()",
        },
        event={"y": "Jet_hadronFlavour"},
        batch_size=jets.BATCH,
        shuffle_buffer=_BUFFER,
        **more,
    ).train_dataloader()


def _script(paths: list[Path], rows: int = 250) -> Iterator[Any]:
    """Reads the files in turn, and shuffles whenever it holds enough jets."""
    rng, held, first = np.random.default_rng(0), [], 0
    for path in paths:
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 16) as file:
            for chunk in file.iter_batches(rows, use_threads=False):
                held.append(_script_jets(ak.from_arrow(chunk), first))
                first += len(chunk)
                if sum(len(each["y"]) for each in held) >= _BUFFER:
                    yield from _script_batches(held, rng)
                    held = []
    if held:
        yield from _script_batches(held, rng)


def _script_jets(events: Any, first: int) -> dict[str, Any]:
    """Never pairs jets with links. Unlike jaggraph, it relies on the links being sorted by jet."""

    def flat(values: Any) -> Any:
        return ak.to_numpy(ak.flatten(values))

    good = events.Jet_pt > 20
    linked = good[events.JetPFCands_jetIdx]
    jet, candidate = events.JetPFCands_jetIdx[linked], events.JetPFCands_pFCandsIdx[linked]
    pt, eta, phi, charge = (flat(events[f"PFCands_{n}"][candidate]) for n in ("pt", "eta", "phi", "charge"))
    counts = ak.to_numpy(ak.num(good))
    owner = flat(jet) + (counts.cumsum() - counts).repeat(ak.to_numpy(ak.num(jet)))
    jet_pt, jet_eta, jet_phi = (flat(events[f"Jet_{n}"]).take(owner) for n in ("pt", "eta", "phi"))
    deta, dphi = eta - jet_eta, wrapped(phi - jet_phi)
    x = [np.log(pt), np.log(pt / jet_pt), np.sqrt(deta * deta + dphi * dphi), charge, deta, dphi]
    kept = np.flatnonzero(flat(good))
    return {
        "x": np.stack(x, axis=1, dtype=np.float32),
        "sizes": np.bincount(owner, minlength=counts.sum())[kept],
        "y": flat(events.Jet_hadronFlavour)[kept].astype(np.int64),
        "entry": np.arange(first, first + len(events)).repeat(counts)[kept],
        "subentry": flat(ak.local_index(good))[kept],
    }


def _script_batches(held: list[dict[str, Any]], rng: Any) -> Iterator[Any]:
    values = {name: np.concatenate([each[name] for each in held]) for name in held[0]}
    x, sizes, order = values.pop("x"), values.pop("sizes"), rng.permutation(len(values["y"]))
    places = ak.to_numpy(ak.flatten(ak.unflatten(np.arange(len(x)), sizes)[order]))
    ptr = np.concatenate([[0], sizes[order].cumsum()])
    for start in range(0, len(order), jets.BATCH):
        own, bounds = order[start : start + jets.BATCH], ptr[start : start + jets.BATCH + 1]
        nodes = x.take(places[bounds[0] : bounds[-1]], axis=0)
        arrays = {"x": nodes, "pos": nodes[:, -2:].copy(), "ptr": bounds - bounds[0]}
        arrays |= {"batch": np.arange(len(own)).repeat(sizes[own])} | {k: v[own] for k, v in values.items()}
        yield Batch(**{name: torch.from_numpy(array) for name, array in arrays.items()})


def wrapped(angle: Any) -> Any:
    """The angle between -pi and pi. Rounding is several times as fast as NumPy's `%`."""
    return angle - np.float32(2 * np.pi) * np.rint(angle * np.float32(0.5 / np.pi))


def _in_order(batches: Iterable[Any]) -> dict[str, Any]:
    """An epoch's tensors, with the jets in file order."""
    batches = list(batches)
    sizes = torch.cat([batch.ptr.diff() for batch in batches])
    whole = {name: torch.cat([b[name] for b in batches]) for name in ("x", "pos", "y", "entry", "subentry")}
    key = whole["entry"] * 1000 + whole["subentry"]
    order, nodes = key.argsort(), key.repeat_interleave(sizes).argsort(stable=True)
    ordered = {name: each[nodes if name in ("x", "pos") else order] for name, each in whole.items()}
    return ordered | {"sizes": sizes[order]}


def _file(folder: Path, seed: int, rows: int, growth: int = 1) -> Path:
    path = folder / "collisions" / f"{rows}_{growth}_{seed}.parquet"
    return jets.stored(path, partial(_collisions, seed, rows, growth), _GROUP)


def _collisions(seed: int, rows: int, growth: int) -> dict[str, Any]:
    """Rows with `growth` times PFNano's jets, links and candidates. Three jets in four are over 20 GeV."""
    rng = np.random.default_rng(seed)
    counts = {"Jet": rng.poisson(6.4 * growth, rows), "PFCands": rng.poisson(1820 * growth, rows)}
    firsts = {name: each.cumsum() - each for name, each in counts.items()}
    values = {}
    for name, each in counts.items():
        pt, eta, phi = rng.random((3, each.sum()), np.float32)
        values[name] = {"pt": -np.log1p(-pt) + 0.1, "eta": 5 * eta - 2.5, "phi": (2 * phi - 1) * np.pi}
    jet, candidate = values["Jet"], values["PFCands"]
    jet["pt"] = 13.3 + 17.4 * jet["pt"]
    jet["hadronFlavour"] = rng.choice(np.array([0, 4, 5], np.int32), len(jet["pt"]))
    candidate["charge"] = rng.integers(-1, 2, len(candidate["pt"]), np.int32)
    owner = np.arange(len(jet["pt"])).repeat(1 + rng.gamma(3, 27.5 / 3, len(jet["pt"])).astype(np.int64))
    row = np.arange(rows).repeat(counts["Jet"])[owner]
    place = rng.integers(counts["PFCands"][row])
    place = place[np.lexsort((place, owner))]
    for name in ("eta", "phi"):
        candidate[name][firsts["PFCands"][row] + place] = wrapped(
            jet[name][owner] + rng.normal(0, 0.15, len(row))
        )
    counts["JetPFCands"] = np.bincount(row, minlength=rows)
    links = {"jetIdx": owner - firsts["Jet"][row], "pFCandsIdx": place}
    values["JetPFCands"] = {name: each.astype(np.int32) for name, each in links.items()}
    return {
        f"{name}_{field}": jets.lists(counts[name], each)
        for name, fields in values.items()
        for field, each in fields.items()
    }
