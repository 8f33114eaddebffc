"""Periodic graphs against brute force and vesin, and the cells that broke other tools."""

import math
from itertools import product

import awkward as ak
import numpy as np
import pytest
import torch

from jaggraph import DataError, EventDataModule, periodic_graph, to_graphs, to_padded


def brute_force(pos, cell, pbc, r, k=None, source=None, loop=False):
    """`(centre, neighbour, *shift)` for each edge of one event, in the stated order."""
    others, dual = pos if source is None else source, np.linalg.pinv(cell * np.array(pbc)[:, None])
    edges = []
    for i, centre in enumerate(pos):
        near = []
        for j, atom in enumerate(others):
            middle, reach = (centre - atom) @ dual, r * np.linalg.norm(dual, axis=0) + 1
            axes = [
                range(int(m - w), int(m + w) + 1) if on else [0]
                for m, w, on in zip(middle, reach, pbc, strict=True)
            ]
            shifts = np.array(list(product(*axes)))
            a, b, c = (shifts[:, [axis]] * cell[axis] for axis in range(3))
            x, y, z = ((atom - centre) + (a + b + c)).T
            for square, shift in zip(x * x + y * y + z * z, shifts.tolist(), strict=True):
                itself = source is None and i == j and not any(shift)
                near += [(-1 if itself else square, j, *shift)] * int(
                    math.sqrt(square) <= r and (loop or not itself)
                )
        edges += [(i, *each[1:]) for each in sorted(near)[:k]]
    return edges if k else sorted(edges)


def listed(index, shifts, k=None):
    """The same of a search. With no `k`, only the order of the centres is stated."""
    assert (index[1].diff() >= 0).all()
    edges = [(i, j, *shift) for (j, i), shift in zip(index.T.tolist(), shifts.long().tolist(), strict=True)]
    return edges if k else sorted(edges)


def random_crystals(rng, dtype=np.float64):
    """Skewed, left-handed, small and partly open cells, with atoms outside. Some lie on a grid, for ties."""
    events = []
    for _ in range(5):
        shear = np.eye(3) + np.triu(rng.integers(-2, 3, (3, 3)), 1) * (rng.random() < 0.4)
        cell = shear @ (np.diag(rng.uniform(1.5, 5, 3)) + rng.uniform(-0.4, 0.4, (3, 3)))[rng.permutation(3)]
        pbc = rng.random(3) < 0.75
        pos = rng.uniform(0, 1, (rng.integers(0, 5), 3)) @ cell
        pos += rng.integers(-9, 10, pos.shape) * pbc @ cell * (rng.random() < 0.5)
        cell[~pbc] *= rng.integers(2)
        if rng.random() < 0.3:
            pos, cell = pos.round(), np.diag([2.0, 2, -3])
        events.append(
            {"pos": pos.astype(dtype).astype(float), "cell": cell.astype(dtype).astype(float), "pbc": pbc}
        )
    return events


def of_batch(events, r, **more):
    edges, first = [], 0
    for each in events:
        edges += [
            (i + first, j + first, *s)
            for i, j, *s in brute_force(each["pos"], each["cell"], each["pbc"], r, **more)
        ]
        first += len(each["pos"])
    return edges


def by_vesin(pos, cell, pbc, r):
    search = pytest.importorskip("vesin").NeighborList(cutoff=r, full_list=True, n_threads=1)
    i, j, shifts = search.compute(pos, cell, pbc, "ijS")
    return np.column_stack([i.astype(int), j.astype(int), shifts])


@pytest.mark.parametrize("seed", range(24))
def test_random_cells_equal_brute_force_and_vesin(seed):
    rng, dtype = np.random.default_rng(seed), [np.float64, np.float32][seed % 2]
    events, r, k = random_crystals(rng, dtype), float(rng.choice([1, 3, 4.3])), [None, 1, 8][seed % 3]
    pos, cell, pbc = (
        torch.tensor(np.concatenate([np.reshape(e[n], (-1, 3)) for e in events]))
        for n in ("pos", "cell", "pbc")
    )
    sizes = torch.tensor([len(each["pos"]) for each in events])
    where = (
        {"batch": torch.arange(5).repeat_interleave(sizes)}
        if seed % 4 < 2
        else {"ptr": [0, *sizes.cumsum(0).tolist()]}
    )
    pos = torch.from_numpy(pos.numpy().astype(dtype))
    index, shifts = periodic_graph(pos, r, cell.view(5, 3, 3), pbc=pbc, max_num_neighbors=k, **where)
    assert listed(index, shifts, k) == of_batch(events, r, k=k)
    assert (index.dtype, shifts.dtype, index.is_contiguous()) == (torch.int64, pos.dtype, True)
    for each in (each for each in events if len(each["pos"])):
        ours = periodic_graph(torch.tensor(each["pos"]), 4.3, each["cell"], pbc=each["pbc"])
        assert sorted(listed(*ours)) == sorted(map(tuple, by_vesin(*each.values(), 4.3).tolist()))


@pytest.mark.parametrize(
    ("name", "r", "count"), [("mptrj_1k", 6, 1_940_602), ("mixed_periodic_and_open", 5, 60_368)]
)
def test_the_real_files_equal_vesin(real, name, r, count):
    edges = {"radius": r, "cell": "cell", "pbc": "pbc"}
    data = EventDataModule(
        test=real / f"crystals/{name}.xyz", nodes={"pos": "float64(positions)"}, edges=edges
    )
    total = 0
    for graph in (graph for batch in data.test_dataloader() for graph in batch.to_data_list()):
        ours = np.column_stack([graph.edge_index[1], graph.edge_index[0], graph.edge_shift.long()])
        theirs = by_vesin(graph.pos.numpy(), graph.cell[0].numpy(), graph.pbc[0].numpy(), r)
        numbers = [np.sort(each @ 1024 ** np.arange(5)) for each in (ours, theirs)]
        assert np.array_equal(*numbers)
        total += len(ours)
    assert total == count


CUBE, ORIGIN = np.eye(3), [[0, 0, 0]]


@pytest.mark.parametrize(
    ("pos", "cell", "pbc", "r", "expected"),
    [
        (ORIGIN, [[4, 0, 0], [11, 1, 0], [0, 0, 9]], True, 1.5, [(0, 0, -3, 1, 0), (0, 0, 3, -1, 0)]),
        (
            ORIGIN,
            [[4, 0, 0], [4_000_003, 1, 0], [0, 0, 9]],
            True,
            1.5,
            [(0, 0, -1_000_001, 1, 0), (0, 0, 1_000_001, -1, 0)],
        ),
        ([[0.5, 0, 0], [29.5, 0, 0]], 5 * CUBE, True, 1.5, [(0, 1, -6, 0, 0), (1, 0, 6, 0, 0)]),
        ([[-1e-20, 0, 0], [1, 0, 0]], 4 * CUBE, True, 1.5, [(0, 1, 0, 0, 0), (1, 0, 0, 0, 0)]),
        ([[0, 0, 0], [2.5, 0, 0]], 0 * CUBE, False, 3, [(0, 1, 0, 0, 0), (1, 0, 0, 0, 0)]),
        (ORIGIN, np.diag([2, 2, 0]), [True, True, False], 2.1, 4),
        ([[0, 0, 0.1], [0, 0, 4.9]], 5 * CUBE, [True, True, False], 1, 0),
        (
            [[0, 0, 0], [12, 12, 0.5]],
            [[2, 2, 0], [0] * 3, [0] * 3],
            [True, False, False],
            1,
            [(0, 1, -6, 0, 0), (1, 0, 6, 0, 0)],
        ),
        (ORIGIN, 2 * CUBE, True, 2, 6),
        (ORIGIN, 2 * CUBE, True, 3, 18),
        (ORIGIN, 2 * CUBE, True, 4.1, 32),
        (ORIGIN, [[0, 2, 2], [2, 0, 2], [2, 2, 0]], True, 3, 12),
        ([[100_000, 0, 0], [100_001.003, 0, 0]], 0 * CUBE, False, 1.002, 0),
        (ORIGIN, 0 * CUBE, False, 3, 0),
        ([[math.nan, 0, 0], [0, 0, 0]], 2 * CUBE, True, 2, 6),
        (np.empty((0, 3)), CUBE, True, 3, 0),
    ],
)
def test_the_cells_that_broke_other_tools(pos, cell, pbc, r, expected):
    index, shifts = periodic_graph(torch.tensor(pos, dtype=torch.float64), r, cell, pbc=pbc)
    assert shifts.shape == (index.shape[1], 3)
    assert (listed(index, shifts) if isinstance(expected, list) else len(shifts)) == expected


@pytest.mark.parametrize("pbc", [[1, 1, 1], [1, 0, 1], [0, 0, 1], [0, 0, 0]])
@pytest.mark.parametrize("stray", [0, 1e12])
def test_a_large_cell_equals_vesin(pbc, stray):
    """It has bins along every axis, and with an open axis more edges than its volume suggests."""
    rng, cell = np.random.default_rng(0), np.array([[20.0, 0, 0], [15, 20, 0], [-9, 14, 25]])
    pos = (rng.random((2200, 3)) + rng.integers(-1, 2, (2200, 3)) * pbc) @ cell
    expected = sorted(map(tuple, by_vesin(pos, cell, np.array(pbc, bool), 4).tolist()))
    if stray:
        far = np.cross(cell[0], cell[2]) * stray if not all(pbc) else np.full(3, np.inf)
        pos = np.vstack([pos, far / 1000])
    found = listed(*periodic_graph(torch.tensor(pos), 4, cell, pbc=pbc))
    assert found == expected


def test_stress_is_a_gradient_in_a_left_handed_cell_and_the_search_may_be_compiled():
    def energy(strain):
        cell = torch.tensor([[0.0, 2, 0], [2, 0, 0], [0, 0, 2]]) @ (torch.eye(3) + strain)
        _, shifts = periodic_graph(torch.zeros(1, 3), 2.1, cell)
        return (shifts @ cell).square().sum() / 2

    for function in (energy, torch.compile(energy, backend="eager")):
        total = function(strain := torch.zeros(3, 3, requires_grad=True))
        assert total == 12 and (torch.autograd.grad(total, strain)[0] / 8).equal(torch.eye(3))


def as_events(events):
    return ak.Array([{name: np.asarray(value).tolist() for name, value in each.items()} for each in events])


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        (0 * CUBE, "singular"),
        ([[1, 2, 3], [4, 5, 6], [7, 8, 9]], "singular"),
        ([[1, 0, 0], [math.pi, 0, 0], [0, 0, 1]], "singular"),
        (CUBE * math.nan, "NaN"),
        (CUBE * 1e-3, "edges to .* images"),
        (CUBE * 1e-150, "singular|images"),
    ],
)
def test_a_cell_that_cannot_be_searched_is_named(cell, cause):
    cells = np.array([3 * CUBE, cell], float)
    with pytest.raises(ValueError, match=f"event 1: .*({cause})"):
        periodic_graph(torch.zeros(2, 3), 5, cells, torch.arange(2))
    events = as_events({"pos": ORIGIN, "cell": each} for each in cells)
    with pytest.raises(DataError, match=f"(entry|row) 1.*({cause})"):
        to_graphs(events, {"pos": "float64(pos)"}, edges={"radius": 5, "cell": "cell"})


@pytest.mark.parametrize("seed", range(8))
def test_the_edges_of_a_batch_equal_brute_force(seed):
    rng = np.random.default_rng(seed)
    events, k, loop, undirected = random_crystals(rng), [None, 3][seed % 2], seed % 4 > 1, seed > 3
    edges = {
        "radius": 3.5,
        "k": k,
        "loop": loop,
        "undirected": undirected,
        "cell": "flatten(cell)",
        "pbc": "int(pbc)",
    }
    edges |= {"attr": ["distance", "source(pos[:, 0])", "delta"], "cut": "source(pos[:, 1]) < 9"}
    batch = to_graphs(as_events(events), {"pos": "float64(pos)"}, edges=edges)
    kept = set(of_batch(events, 3.5, k=k, loop=loop))
    kept |= {(j, i, -a, -b, -c) for i, j, a, b, c in kept if undirected}
    expected = [
        edge
        for edge in of_batch(events, 3.5, k=k and 10**6, loop=loop)
        if edge in kept and batch.pos[edge[1], 1] < 9
    ]
    assert listed(batch.edge_index, batch.edge_shift, k) == expected
    assert batch.cell.tolist() == [each["cell"].tolist() for each in events] and batch.pbc.tolist() == [
        each["pbc"].tolist() for each in events
    ]
    for graph in batch.to_data_list():
        source, target = graph.pos[graph.edge_index]
        delta = source - target + graph.edge_shift @ graph.cell[0]
        torch.testing.assert_close(
            graph.edge_attr, torch.cat([delta.norm(dim=1, keepdim=True), source[:, :1], delta], 1).float()
        )


def test_probes_get_the_images_of_another_collection_and_dense_batches_a_shift_for_each_slot():
    (event,) = events = [
        {"pos": np.array([[0.0, 0, 0], [1, 1, 0]]), "probe": np.array([[9.0, 9, 9]]), "cell": 2 * CUBE}
    ]
    nodes, edges = (
        {"atom": {"pos": "pos"}, "probe": {"pos": "probe"}},
        {"radius": 2, "cell": "cell", "pbc": [True, True, True]},
    )
    near = to_graphs(as_events(events), nodes, edges={"near": edges | {"source": "atom", "target": "probe"}})[
        "near"
    ]
    assert listed(near.edge_index, near.edge_shift) == brute_force(
        event["probe"], event["cell"], [1] * 3, 2, source=event["pos"]
    )
    dense = to_padded(as_events(events), {"pos": "pos"}, edges=edges | {"k": 5})
    found = [
        (i, dense["neighbors"][0, i, n].item(), *dense["edge_shift"][0, i, n].tolist())
        for i, n in product(range(2), range(5))
    ]
    assert found == of_batch([event | {"pbc": [1] * 3}], 2, k=5) and dense["cell"].dtype == torch.float32


@pytest.mark.parametrize(
    ("edges", "cause"),
    [
        ({"k": 3}, "cell needs radius"),
        ({"radius": 1, "period": [1, 1, 1]}, "cell cannot go with period"),
        ({"radius": 1, "on_device": True}, "cell cannot go with on_device"),
        ({"radius": 1, "cell": None, "pbc": True}, "pbc needs cell"),
        ({"radius": 1, "cell": "cell[0]"}, r"edges.cell .* 3 values does not fit the shape \[3, 3\]"),
    ],
)
def test_settings_that_cannot_go_with_a_cell_are_refused(edges, cause):
    with pytest.raises(ValueError, match=cause):
        to_graphs(
            as_events([{"pos": [[0.0, 0, 0]], "cell": CUBE}]), {"pos": "pos"}, edges={"cell": "cell"} | edges
        )
