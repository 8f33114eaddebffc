"""Dense tensors over pairs of nodes: a mask of particles by hits, and a transformer's pair features."""

from functools import partial
from pathlib import Path
from typing import Any

import awkward as ak
import numpy as np

from benchmarks.processes import peak
from benchmarks.timing import cores, ratio, scaled, table, turns
from jaggraph import EventDataModule, to_padded

_PARTICLES = 2200
_HITS = 60_000
_EVENTS_IN_FILE = 20
_JETS = 512

_NODES = {"particle": {"x": ["pt"]}, "hit": {"x": ["r"]}}
_ENDS = {"source": "hit", "target": "particle"}
_FROM_INDEX = {"made": _ENDS | {"index": ["local_index(owner)", "index_of(owner, id)"]}}
_FROM_CUT = {"made": _ENDS | {"cut": "source(owner) == target(id)"}}


def run(folder: Path, repeats: int) -> None:
    rows = [*_mask_rows(folder, repeats), _pair_feature_row(repeats)]
    table("Masks and pair features", ["Work", "This many times as fast as NumPy"], rows)

    sizes = (scaled(_PARTICLES), scaled(_HITS))
    with cores(2):
        mask_bytes, mebibytes = peak(partial(_written_mask, *sizes), warm_up=partial(_written_mask, 2, 5))
    print(f"\nA mask of {mask_bytes >> 20} MiB raised the peak by {mebibytes} MiB.")


def _event(particles: int, hits: int) -> ak.Array:
    """One event. As in TrackML, the ids are large, and a tenth of the hits are noise, with the id 0."""
    rng = np.random.default_rng(0)
    ids = (1 + rng.permutation(10**6)[:particles]) * 10**9
    owners = np.where(rng.random(hits) < 0.1, 0, rng.choice(ids, hits))
    columns = {"id": ids, "pt": rng.random(particles), "owner": owners, "r": rng.random(hits)}
    return ak.Array({name: ak.unflatten(values, len(values)) for name, values in columns.items()})


def _mask(event: ak.Array, edges: dict[str, Any]) -> Any:
    return to_padded(event, _NODES, edges=edges)["particle"]["adjacency_hit"][0].numpy()


def _written_mask(particles: int, hits: int) -> int:
    """The mask's bytes. It is written to in place, so that all of its pages are in memory and count."""
    mask = _mask(_event(particles, hits), _FROM_INDEX)
    for _ in range(20):  # long enough for the sampler to see it
        np.logical_not(mask, out=mask)
    return mask.nbytes


def _mask_rows(folder: Path, repeats: int) -> list[list[str]]:
    event = _event(scaled(_PARTICLES), scaled(_HITS))
    ids, owners = ak.to_numpy(event.id[0]), ak.to_numpy(event.owner[0])
    expected = ids[:, None] == owners
    assert all(np.array_equal(_mask(event, edges), expected) for edges in (_FROM_INDEX, _FROM_CUT))

    path = folder / "masks.parquet"
    ak.to_parquet(ak.concatenate([event] * _EVENTS_IN_FILE), path, row_group_size=4)
    data = EventDataModule(test=path, nodes=_NODES, edges=_FROM_INDEX, pad=True, batch_size=1, num_workers=0)

    def epoch() -> int:
        return sum(batch["particle"]["adjacency_hit"].numel() for batch in data.test_dataloader())

    sides = {
        "NumPy": lambda: (ids[:, None] == owners).size,
        "A mask from `index`, by `to_padded`": lambda: _mask(event, _FROM_INDEX).size,
        "The same from Parquet, by a loader": epoch,
        "The same from a `cut` on all pairs": lambda: _mask(event, _FROM_CUT).size,
    }
    epoch()
    found = turns(sides, repeats)
    return [[name, ratio(rates, found["NumPy"])] for name, rates in found.items() if name != "NumPy"]


def _pair_feature_row(repeats: int) -> list[str]:
    """Three of Particle Transformer's pair features."""
    rng = np.random.default_rng(0)
    sizes = rng.poisson(55, scaled(_JETS))
    columns = {name: 0.1 + rng.random(sizes.sum(), np.float32) for name in ("pt", "eta", "phi")}
    jets = ak.Array({name: ak.unflatten(values, sizes) for name, values in columns.items()})
    define = {
        "dr": "hypot(source(eta) - target(eta), delta_phi(source(phi), target(phi))) + 1e-6",
        "softer": "minimum(source(pt), target(pt))",
    }
    edges = {"loop": True, "attr": ["log(dr)", "log(softer * dr)", "log(softer / (source(pt) + target(pt)))"]}

    def ours() -> Any:
        return to_padded(jets, list(columns), define=define, edges=edges)["edge_attr"].numpy()

    def by_broadcasting() -> Any:
        is_real = np.arange(sizes.max()) < sizes[:, None]
        pt, eta, phi = padded = np.ones((3, *is_real.shape), np.float32)
        padded[:, is_real] = list(columns.values())
        dphi = (phi[:, None, :] - phi[:, :, None] + np.pi) % (2 * np.pi) - np.pi
        dr = np.hypot(eta[:, None, :] - eta[:, :, None], dphi) + 1e-6
        softer = np.minimum(pt[:, None, :], pt[:, :, None])
        features = np.stack([dr, softer * dr, softer / (pt[:, None, :] + pt[:, :, None])], axis=-1)
        return np.log(features) * (is_real[:, None, :] & is_real[:, :, None])[..., None]

    np.testing.assert_allclose(ours(), by_broadcasting(), atol=5e-3)
    found = turns({"ours": lambda: ours().size, "NumPy": lambda: by_broadcasting().size}, repeats)
    return ["Three pair features of 512 jets", ratio(found["ours"], found["NumPy"])]
