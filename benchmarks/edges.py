"""A tracking graph with cut, featured and labelled edges, against SciPy's cKDTree with NumPy.

One event has 100,000 hits, as in TrackML. Hits that are near in eta and phi are candidates. An edge goes
outwards, and passes cuts on its slope in phi and on where it meets the beam line.
"""

from functools import partial
from pathlib import Path
from typing import Any

import awkward as ak
import numpy as np
import torch
from scipy.spatial import cKDTree  # type: ignore[import-untyped]

from benchmarks.explode import wrapped
from benchmarks.processes import peak
from benchmarks.timing import ratio, scaled, spread, table, turns
from jaggraph import to_graphs

_LAYERS = np.array([32, 72, 116, 172, 260, 360, 500, 660, 820, 1020])  # TrackML's barrel, in mm
_RADIUS = 0.1
_NEAREST, _FARTHEST, _SLOPE, _INTERCEPT = 10, 250, 0.0006, 100  # the cut on dr, dphi / dr and z0

_DR, _DZ = "(target(r) - source(r))", "(target(z) - source(z))"
_DPHI = "delta_phi(target(phi), source(phi))"
_CUT = (
    f"{_DR} > {_NEAREST} and {_DR} < {_FARTHEST} and abs({_DPHI}) < {_SLOPE} * {_DR} "
    f"and abs(source(z) - source(r) * {_DZ} / {_DR}) < {_INTERCEPT}"
)
_LABEL = "source(particle) == target(particle) and source(particle) != 0"


def run(folder: Path, repeats: int) -> None:
    tracks = scaled(10_000)
    hits = _hits(tracks)
    edges = _check(_ours(hits, _RADIUS), _scipy(hits, _RADIUS))
    sides = {"jaggraph": _ours, "cKDTree with NumPy": _scipy}
    found = turns({name: partial(_edges, side, hits, _RADIUS) for name, side in sides.items()}, 3 * repeats)
    table(
        f"One event of {len(hits['r']):,} hits: {_candidates(hits, _RADIUS):,} candidates, {edges:,} edges",
        ["Work", "ms", "As fast as cKDTree", "Peak above the start (MiB)"],
        (
            [
                name,
                spread([1000 * edges / rate for rate in found[name]], ".0f"),
                ratio(found[name], found["cKDTree with NumPy"]),
                f"{_peak(side, hits, _RADIUS)[1]:,}",
            ]
            for name, side in sides.items()
        ),
    )

    def growing(radius: float) -> list[str]:
        (kept, ours), (_, theirs) = (_peak(side, hits, radius, 0.04) for side in sides.values())
        return [str(radius), *(f"{n:,}" for n in (_candidates(hits, radius), kept, ours, theirs))]

    table(
        "Peak memory as the radius grows, with a cut that keeps the same edges",
        ["Radius", "Candidates", "Edges", "jaggraph (MiB)", "cKDTree with NumPy (MiB)"],
        map(growing, (0.07, 0.14, 0.28)),
    )


def _ours(hits: dict[str, Any], radius: float, within: float | None = None) -> Any:
    """With `within`, an edge's ends must also be that near in both eta and phi."""
    near = f" and abs(target(eta) - source(eta)) < {within} and abs({_DPHI}) < {within}" if within else ""
    return to_graphs(
        ak.Array({name: ak.unflatten(values, [len(values)]) for name, values in hits.items()}),
        {"x": ["r", "phi", "z"], "pos": ["cos(phi)", "sin(phi)", "eta"]},
        edges={
            "radius": radius,
            "cut": _CUT + near,
            "attr": [_DR, _DPHI, _DZ],
            "extra": {"edge_label": _LABEL},
        },
    )


def _scipy(hits: dict[str, Any], radius: float, within: float | None = None) -> Any:
    """Finds each pair once, and computes each cut only for the pairs that the earlier cuts leave."""
    r, phi, z, eta, particle = (hits[name] for name in ("r", "phi", "z", "eta", "particle"))
    pos = _positions(hits)
    a, b = _tree(pos).query_pairs(radius, output_type="ndarray").T
    dr = r.take(b) - r.take(a)
    size = np.abs(dr)
    left = np.flatnonzero((size > _NEAREST) & (size < _FARTHEST))
    a, b, dr = a[left], b[left], dr.take(left)
    left = np.flatnonzero(np.abs(wrapped(phi.take(b) - phi.take(a))) < _SLOPE * np.abs(dr))
    a, b, dr = a.take(left), b.take(left), dr.take(left)
    start = z.take(a)
    left = np.flatnonzero(np.abs(start - r.take(a) * (z.take(b) - start) / dr) < _INTERCEPT)
    a, b, outwards = a.take(left), b.take(left), dr.take(left) > 0
    if within:
        left = (np.abs(eta[b] - eta[a]) < within) & (np.abs(wrapped(phi[b] - phi[a])) < within)
        a, b, outwards = a[left], b[left], outwards[left]
    a, b = index = np.stack([np.where(outwards, a, b), np.where(outwards, b, a)])
    attr = [r.take(b) - r.take(a), wrapped(phi.take(b) - phi.take(a)), z.take(b) - z.take(a)]
    owner = particle.take(a)
    arrays = {"x": np.stack([r, phi, z], axis=1), "pos": pos, "edge_index": index}
    arrays |= {"edge_attr": np.stack(attr, axis=1), "edge_label": (owner == particle.take(b)) & (owner != 0)}
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _positions(hits: dict[str, Any]) -> Any:
    """On a cylinder, so that phi needs no period, which would slow cKDTree down."""
    return np.stack([np.cos(hits["phi"]), np.sin(hits["phi"]), hits["eta"]], axis=1)


def _tree(pos: Any) -> Any:
    return cKDTree(pos, balanced_tree=False)


def _candidates(hits: dict[str, Any], radius: float) -> int:
    tree = _tree(_positions(hits))
    return int(tree.count_neighbors(tree, radius)) - tree.n


def _edges(side: Any, *arguments: Any) -> int:
    return int(side(*arguments)["edge_index"].shape[1])


def _peak(side: Any, hits: dict[str, Any], *arguments: Any) -> tuple[int, int]:
    few = {name: values[:2000] for name, values in hits.items()}
    return peak(partial(_edges, side, hits, *arguments), partial(_edges, side, few, *arguments))


def _check(ours: Any, theirs: Any) -> int:
    """Gives the edges. The sides round differently, so one in 10,000 may fall on either side of a cut."""
    close = partial(torch.testing.assert_close, atol=1e-5, rtol=1e-5)
    close([ours["x"], ours["pos"]], [theirs["x"], theirs["pos"]])
    keys = [
        (side["edge_index"][0] * len(side["x"]) + side["edge_index"][1]).numpy() for side in (ours, theirs)
    ]
    common, own, other = np.intersect1d(*keys, return_indices=True)
    close([float(len(each)) for each in keys], [float(len(common))] * 2, atol=0, rtol=1e-4)
    for name in ("edge_attr", "edge_label"):
        close(ours[name][own], theirs[name][other])
    return len(keys[0])


def _hits(tracks: int) -> dict[str, Any]:
    """A hit on each layer for each curved track, layer by layer. A tenth of the tracks count as noise."""
    rng = np.random.default_rng(0)
    r = _LAYERS[:, None] + rng.normal(0, 1, (len(_LAYERS), tracks))
    phi = rng.uniform(-np.pi, np.pi, tracks) + np.arcsin(r * rng.uniform(-_SLOPE, _SLOPE, tracks))
    z = rng.normal(0, 55, tracks) + r * np.sinh(rng.uniform(-3, 3, tracks))
    particle = rng.integers(1, 2**60, tracks) * (rng.random(tracks) > 0.1)
    floats = {"r": r, "phi": wrapped(phi), "z": z, "eta": np.arcsinh(z / r)}
    hits = {name: values.astype(np.float32) for name, values in floats.items()}
    hits["particle"] = np.broadcast_to(particle, r.shape)
    # A detector lists a layer's hits by module, so hits that are near in space are near in the file.
    order = np.lexsort((hits["phi"], np.floor(hits["eta"] * 4)))
    return {name: np.take_along_axis(values, order, axis=1).ravel() for name, values in hits.items()}
