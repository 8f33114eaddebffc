"""Neighbour search against its peers, on synthetic events. Each side returns its own kind of result."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.spatial import cKDTree  # type: ignore[import-untyped]
from torch import Tensor

from benchmarks.timing import ratio, spread, table, turns
from jaggraph import knn_graph, radius_graph

Sides = dict[str, Callable[[], object]]


def run(folder: Path, repeats: int) -> None:
    rows = []
    for title, sides in cases().items():
        found = turns({name: partial(_thrice, side) for name, side in sides.items()}, 3 * repeats)
        ours = found.pop("jaggraph")
        ratios = ", ".join(f"{ratio(ours, rate)} x {name}" for name, rate in found.items())
        rows.append([title, spread([1000 / rate for rate in ours], ".1f"), ratios])
    table("Neighbours", ["Search", "ms", "As fast as"], rows)


def _thrice(side: Callable[[], object]) -> int:
    return len([side() is None for _ in range(3)])


def cases() -> dict[str, Sides]:
    """Each case's sides, jaggraph's first, checked to find neighbours at the same distances."""
    found = {
        "kNN, k=16, 512 jets, 2 coordinates": _knn_on_jets(2),
        "kNN, k=16, 512 jets, 64 features": _knn_on_jets(64),
        "kNN, k=8, 180,000 hits on 5,000 sensors": _knn_on_hits(),
        "radius, r=0.1, 512 jets, 2 coordinates": _radius_on_jets(),
        "radius, 100,000 hits, 50 neighbours each, 2 coordinates": _radius_on_hits(2, 0.0126),
        "radius, 100,000 hits, 50 neighbours each, 3 coordinates": _radius_on_hits(3, 0.05),
    }
    if torch.cuda.is_available():
        found["CUDA kNN, k=16, 512 jets, 2 coordinates"] = _knn_on_cuda(2)
        found["CUDA kNN, k=16, 512 jets, 64 features"] = _knn_on_cuda(64)
    return found


def _jets(width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Positions, `batch` and `ptr` of 512 jets of about 55 particles, and at least 17."""
    rng = np.random.default_rng(0)
    sizes = torch.from_numpy(rng.gamma(9, 55 / 9, 512).round().clip(17, 150).astype(np.int64))
    pos = torch.from_numpy(rng.normal(0, 0.2, (int(sizes.sum()), width)).astype(np.float32))
    return pos, torch.repeat_interleave(sizes), torch.nn.functional.pad(sizes.cumsum(0), (1, 0))


def _set_apart(pos: Tensor, batch: Tensor) -> Any:
    """Positions for one tree: events are shifted along the first axis, which beats adding an axis."""
    apart = pos.double().numpy()
    apart[:, 0] += 100 * batch.numpy()
    return apart


def _tree(points: Any, leafsize: int = 32) -> Any:
    """SciPy's tree with larger leaves and its quicker build, which beat its defaults on these inputs."""
    return cKDTree(points, leafsize, balanced_tree=False, compact_nodes=False)


def _padded_knn(pos: Tensor, batch: Tensor, ptr: Tensor, k: int) -> tuple[Callable[[], Tensor], Tensor]:
    """`cdist` + `topk` giving `[B, L, k + 1]`, and the mask of real nodes. The padding is not timed."""
    slot = torch.arange(len(pos), device=pos.device) - ptr[batch]
    # Padding that lies far away needs no masking pass.
    padded = pos.new_full((len(ptr) - 1, int(slot.max()) + 1, pos.shape[1]), 100.0)
    padded[batch, slot] = pos
    return lambda: torch.cdist(padded, padded).topk(k + 1, largest=False).indices, padded[..., 0] != 100


def _edges(neighbors: Any) -> Tensor:
    """`[N, k + 1]` neighbours, the first at distance zero, as edges `[2, N * k]`."""
    others = torch.as_tensor(neighbors)[:, 1:]
    centres = torch.arange(len(others), device=others.device).repeat_interleave(others.shape[1])
    return torch.stack([others.flatten(), centres])


def _check(name: str, pos: Tensor, ours: Any, theirs: Any, tolerance: float = 1e-6) -> None:
    """Compare each centre's sorted distances, since peers break ties in their own ways."""

    def distances(index: Tensor) -> tuple[Any, Any]:
        lengths = (pos[index[0]] - pos[index[1]]).norm(dim=1).cpu().numpy()
        centres = index[1].cpu().numpy()
        order = np.lexsort([lengths, centres])
        return centres[order], lengths[order]

    for mine, other in zip(distances(ours), distances(theirs), strict=True):
        np.testing.assert_allclose(mine, other, rtol=0, atol=tolerance, err_msg=f"{name} disagrees")


def _knn_on_jets(width: int, k: int = 16) -> Sides:
    pos, batch, ptr = _jets(width)
    sides: Sides = {"jaggraph": lambda: knn_graph(pos, k, ptr=ptr)}
    ours = sides["jaggraph"]()
    if find_spec("torch_cluster"):
        torch_cluster = import_module("torch_cluster")
        sides["torch-cluster"] = lambda: torch_cluster.knn_graph(pos, k, batch, batch_size=len(ptr) - 1)
        _check("torch-cluster", pos, ours, sides["torch-cluster"]())
    apart = _set_apart(pos, batch)
    sides["SciPy cKDTree"] = lambda: _tree(apart).query(apart, k + 1)[1]
    _check("SciPy", pos, ours, _edges(sides["SciPy cKDTree"]()))
    padded, real = _padded_knn(pos, batch, ptr, k)
    sides["cdist + topk"] = padded
    # cdist multiplies matrices, which loses digits.
    _check("cdist", pos, ours, _edges((padded() + ptr[:-1, None, None])[real]), 2e-3)
    return sides


def _knn_on_hits(k: int = 8) -> Sides:
    """One event in a cubic kilometre of strings of sensors, with most hits near a bright spot."""
    rng = np.random.default_rng(0)
    strings = rng.uniform(-500, 500, (86, 2)).repeat(60, axis=0)
    sensors = np.column_stack([strings, np.tile(np.arange(-30, 30) * 17.0, 86)]).astype(np.float32)
    light = np.exp(-np.linalg.norm(sensors, axis=1) / 200)
    points = sensors[rng.choice(len(sensors), 180_000, p=light / light.sum())]
    pos = torch.from_numpy(points)
    sides: Sides = {
        "jaggraph": lambda: knn_graph(pos, k),
        "SciPy cKDTree": lambda: _tree(points, 64).query(points, k + 1)[1],
    }
    _check("SciPy", pos, sides["jaggraph"](), _edges(sides["SciPy cKDTree"]()), 1e-4)
    return sides


def _radius_on_jets(r: float = 0.1) -> Sides:
    pos, batch, ptr = _jets(2)
    # On this grid no pair is so near the radius that a peer's rounding could move it across.
    pos = (pos * 1024).round() / 1024
    sides: Sides = {"jaggraph": lambda: radius_graph(pos, r, ptr=ptr)}
    ours = sides["jaggraph"]()
    if find_spec("torch_cluster"):
        torch_cluster = import_module("torch_cluster")
        sides["torch-cluster"] = lambda: torch_cluster.radius_graph(
            pos, r, batch, max_num_neighbors=150, batch_size=len(ptr) - 1
        )
        _check("torch-cluster", pos, ours, sides["torch-cluster"]())
    apart = _set_apart(pos, batch)
    sides["SciPy cKDTree"] = lambda: _tree(apart).query_pairs(r, output_type="ndarray")
    pairs = torch.as_tensor(sides["SciPy cKDTree"]()).T
    _check("SciPy", pos, ours, torch.cat([pairs, pairs.flip(0)], dim=1))
    return sides


def _radius_on_hits(width: int, r: float) -> Sides:
    """SciPy gives each pair once and in no order, which is less work than our sorted edges both ways."""
    points = (np.random.default_rng(0).integers(0, 2048, (100_000, width)) / 2048).astype(np.float32)
    pos = torch.from_numpy(points)
    sides: Sides = {
        "jaggraph": lambda: radius_graph(pos, r),
        "SciPy cKDTree": lambda: _tree(points).query_pairs(r, output_type="ndarray"),
    }
    pairs = torch.as_tensor(sides["SciPy cKDTree"]()).T
    _check("SciPy", pos, sides["jaggraph"](), torch.cat([pairs, pairs.flip(0)], dim=1))
    return sides


def _knn_on_cuda(width: int, k: int = 16) -> Sides:
    pos, batch, ptr = _jets(width)
    pos, starts = pos.cuda(), ptr.cuda()
    padded, real = _padded_knn(pos, batch.cuda(), starts, k)

    def finished(result: Tensor) -> Tensor:
        torch.cuda.synchronize()
        return result

    theirs = _edges((padded() + starts[:-1, None, None])[real])
    _check("cdist", pos, knn_graph(pos, k, ptr=ptr), theirs, 2e-3)
    return {
        "jaggraph": lambda: finished(knn_graph(pos, k, ptr=ptr)),
        "cdist + topk": lambda: finished(padded()),
    }
