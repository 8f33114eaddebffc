"""The slow, plain definition of a neighbour graph, and random problems to hold backends to it."""

import math

import numpy as np
import torch

from jaggraph._neighbors.problems import plan


def fold(pos, period):
    pos = pos.copy()
    for column, turn in enumerate(period or []):
        if turn is not None:
            turn = float(pos.dtype.type(turn))
            pos[:, column] = [math.remainder(x, turn) if math.isfinite(x) else x for x in pos[:, column]]
    return pos


def squared_distances(centre, others, period):
    total = np.zeros(len(others), others.dtype)
    with np.errstate(all="ignore"):
        for column, turn in enumerate(period or [None] * len(centre)):
            gap = np.abs(others[:, column] - centre[column])
            if turn is not None:
                gap = np.minimum(gap, others.dtype.type(turn) - gap)
            total += gap * gap
    return np.where(np.isnan(total), np.inf, total)


def brute_force(pos, ptr, *, k=None, radius=None, loop=False, period=None, source=None):
    """The edges as a list of [neighbour, centre], and their offsets per event."""
    others, others_ptr = source or (pos, ptr)
    pos, others = fold(pos, period), fold(others, period)
    edges, edge_ptr = [], [0]
    for event in range(len(ptr) - 1):
        first, stop = others_ptr[event], others_ptr[event + 1]
        for centre in range(ptr[event], ptr[event + 1]):
            squares = squared_distances(pos[centre], others[first:stop], period)
            order = np.argsort(squares, kind="stable")
            if radius is not None:
                order = order[np.sqrt(squares[order]) <= pos.dtype.type(radius)]
            found = first + order
            if source is None:
                found = np.concatenate([[centre] * loop, found[found != centre]])
            edges += [[int(neighbor), centre] for neighbor in found[:k]]
        edge_ptr.append(len(edges))
    return edges, edge_ptr


def both_ways(edges, edge_ptr):
    united, new_ptr = [], [0]
    for event in range(len(edge_ptr) - 1):
        own = [tuple(edge) for edge in edges[edge_ptr[event] : edge_ptr[event + 1]]]
        unique = dict.fromkeys(own + [edge[::-1] for edge in own])
        united += [list(edge) for edge in sorted(unique, key=lambda edge: edge[1])]
        new_ptr.append(len(united))
    return united, new_ptr


def random_points(rng, size, width, dtype, kind):
    pos = rng.normal(size=(size, width)) * 2
    if kind == "lattice":
        pos = pos.round()
    elif kind == "duplicates":
        pos = pos[rng.integers(0, min(size, 4) or 1, size)]
    elif kind == "last bits":
        pos = pos.round() * (1 + np.finfo(dtype).eps * rng.integers(0, 4, pos.shape))
    elif kind == "scales":
        pos *= 10.0 ** rng.integers(-30, 30, (size, 1))
    elif kind == "not finite":
        broken = rng.random(pos.shape) < 0.3 / width
        pos[broken] = rng.choice([np.nan, -np.nan, np.inf, -np.inf], broken.sum())
    return pos.astype(dtype)


def random_problem(seed, largest=70, events=5):
    """Arguments for `brute_force`. Six consecutive seeds cover the kinds of positions."""
    rng = np.random.default_rng(seed)
    kind = ["normal", "lattice", "duplicates", "last bits", "scales", "not finite"][seed % 6]
    width, dtype = rng.choice([1, 2, 3, 3, 9]), rng.choice([np.float32] * 3 + [np.float64])
    k = rng.choice([None, 1, 2, 5, 8, 9, 16, 33])

    def collection():
        sizes = [rng.integers(largest), *rng.choice([0, 1, 2, min(k or 3, largest), largest], events - 1)]
        ptr = np.cumsum([0, *rng.permutation(sizes)])
        return random_points(rng, ptr[-1], width, dtype, kind), ptr

    pos, ptr = collection()
    return {
        "pos": pos,
        "ptr": ptr,
        "k": k,
        "radius": rng.choice([None] * 5 + [0.0, 1.0, 2**0.5, 4.0, math.inf]),
        "loop": bool(rng.integers(2)),
        "period": list(rng.choice([None, 3.0, math.tau], width)) if rng.random() < 0.4 else None,
        "source": collection() if rng.random() < 0.3 else None,
    }


def check(find, pos, ptr, *, device="cpu", source=None, **settings):
    """Assert that a backend's `find` gives the reference's edges."""
    settings = {"k": None, "radius": None, "loop": False, "period": None} | settings
    edges, edge_ptr = brute_force(pos, ptr, source=source, **settings)
    source = source and (torch.from_numpy(source[0]).to(device), source[1])
    index, found_ptr = find(plan(torch.from_numpy(pos).to(device), ptr, source=source, **settings))
    assert (index.dtype, index.device.type, index.is_contiguous()) == (torch.int64, device, True)
    assert found_ptr.tolist() == edge_ptr
    np.testing.assert_array_equal(index.cpu().numpy(), np.reshape(edges, (-1, 2)).T)
