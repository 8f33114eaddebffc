import os
import platform
import subprocess
import sys
from pathlib import Path

import awkward as ak
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from jaggraph import to_graphs
from jaggraph._neighbors import connections, grid, nearest, portable, tree
from jaggraph._neighbors.problems import plan
from tests.neighbors.reference import check, random_points, random_problem


@pytest.fixture(params=["cpu", "tree", "portable"])
def find(request, monkeypatch):
    if request.param == "tree":
        monkeypatch.setattr(nearest, "_suits_tree", lambda search: np.ones(len(search.degree), bool))
    monkeypatch.setattr(portable, "PAIRS", 4096)
    return portable.find if request.param == "portable" else connections.find


@pytest.mark.parametrize("seed", range(72))
def test_random_problems_match_brute_force(find, seed):
    check(find, **random_problem(seed))


@pytest.mark.parametrize("seed", range(18))
def test_deep_trees_match_brute_force(seed, monkeypatch):
    monkeypatch.setattr(nearest, "_suits_tree", lambda search: np.ones(len(search.degree), bool))
    problem = random_problem(1000 + seed, largest=900, events=1)
    check(connections.find, **problem | {"k": problem["k"] or 100})


@pytest.mark.parametrize("seed", range(120))
def test_grids_of_many_cells_match_brute_force(seed, monkeypatch):
    monkeypatch.setattr(grid, "ONE_CELL", 3)
    radius = [0.0, 1e-25, 0.1, 0.7, 1.0, 2**0.5, 1e20][seed % 7]
    check(
        connections.find, **random_problem(2000 + seed, largest=250, events=2) | {"k": None, "radius": radius}
    )


@pytest.mark.parametrize("period", [None, [1.0, None, 1.0]])
@pytest.mark.parametrize(("dtype", "origin"), [(np.float32, 0), (np.float32, 1e5), (np.float64, 1e14)])
def test_pairs_at_the_radius_are_found_across_cell_walls_and_with_strays(dtype, origin, period):
    pos = (origin + np.random.default_rng(0).integers(0, 16, (grid.ONE_CELL + 400, 3)) / 16).astype(dtype)
    pos[:4, 1] = [-1e30, -1e30, 1e30, np.nan]
    check(connections.find, pos, [0, len(pos)], radius=1 / 16, period=period)


@pytest.mark.parametrize("loop", [False, True])
def test_identical_points_take_the_lowest_indices(find, loop):
    check(find, np.ones((20, 3), np.float32), [0, 20], k=5, loop=loop)


@pytest.mark.parametrize("loop", [False, True])
@pytest.mark.parametrize("sizes", [[], [0], [1], [0, 0, 1, 5, 0, 6, 4, 0]])
def test_events_of_no_one_and_k_nodes(find, sizes, loop):
    pos = random_points(np.random.default_rng(0), sum(sizes), 2, np.float32, "normal")
    check(find, pos, np.cumsum([0, *sizes]), k=5, loop=loop)
    check(find, pos, np.cumsum([0, *sizes]), radius=2.0, loop=loop)


@pytest.mark.parametrize("size", [9, 17, 18, 40, 256, 257])
@pytest.mark.parametrize("k", [1, 7, 8, 16, 17])
def test_distances_that_differ_only_in_their_last_bits_are_told_apart(size, k):
    # In each event just one pair, at some rank from node 0, is nearly tied, and the higher index is nearer.
    rng, events = np.random.default_rng(size + k), []
    for rank in range(1, min(k + 2, size - 1)):
        line = np.sort(rng.uniform(1, 2, size)).astype(np.float32)
        line[0], line[rank + 1] = 0, np.nextafter(line[rank], np.float32(0))
        places = rng.permutation(np.arange(1, size))
        places[rank - 1 : rank + 1].sort()
        events.append(line[np.argsort([0, *places])])
    check(connections.find, np.concatenate(events)[:, None], np.arange(len(events) + 1) * size, k=k)


@pytest.mark.parametrize("width", [64, 256])
def test_wide_features_are_summed_in_column_order(find, width):
    # The same squares in another order: only the rounding of the sum tells these distances apart.
    rng = np.random.default_rng(width)
    pos = rng.permuted(np.tile(rng.normal(size=width), (40, 1)), axis=1).astype(np.float32)
    pos[0] = 0
    check(find, pos, [0, 40], k=20)


@pytest.mark.parametrize("settings", [{"k": 8}, {"k": 8, "loop": True}, {"radius": 0.0}, {"radius": 40.0}])
def test_pulses_on_the_same_sensor_match_brute_force(find, real, settings):
    events = pq.read_table(real / "physics/oscnext_pulses.parquet")["SRTInIcePulses"].to_pylist()
    points = [np.array([event[f"dom_{axis}"] for axis in "xyz"], np.float32).T for event in events]
    assert any(len(np.unique(pos, axis=0)) < len(pos) for pos in points)
    check(find, np.concatenate(points), np.cumsum([0, *map(len, points)]), **settings)


@pytest.mark.parametrize("settings", [{"k": 8, "loop": True}, {"radius": 0.4, "period": [None, 3.0, None]}])
def test_small_and_large_events_share_a_batch(settings):
    ptr = np.cumsum([0, 30, 2500, 0, 7])
    check(
        connections.find,
        random_points(np.random.default_rng(0), ptr[-1], 3, np.float32, "normal"),
        ptr,
        **settings,
    )


def test_small_events_never_need_the_tree(monkeypatch):
    monkeypatch.delattr(tree, "search")
    check(connections.find, np.zeros((200, 2), np.float32), [0, 200], k=3)


@pytest.mark.parametrize("value", [1.0, np.nan])
def test_a_huge_pile_of_one_position_is_not_quadratic(value, monkeypatch):
    monkeypatch.delattr(nearest, "_brute_force")
    size = 300_000
    search = plan(torch.full((size, 3), value), [0, size], k=3, radius=None, loop=False, period=None)
    assert connections.find(search)[0][0].view(size, 3)[3:].eq(torch.arange(3)).all()


def test_a_new_search_is_one_function_and_one_row(monkeypatch):
    solved = []

    def sort_by_gap(problem):
        solved.append(problem)
        x, edges, edge_ptr = problem.pos[:, 0].tolist(), [], [0]
        for event, degree in enumerate(problem.degree):
            nodes = range(problem.ptr[event], problem.ptr[event + 1])
            for centre in nodes:
                others = sorted((abs(x[node] - x[centre]), node) for node in nodes if node != centre)
                edges += [(node, centre) for _, node in others[:degree]]
            edge_ptr.append(len(edges))
        return torch.tensor(edges).T.contiguous(), np.array(edge_ptr)

    toy = connections.NeighborSearch("line", lambda problem: problem.pos.shape[1] == 1, sort_by_gap)
    monkeypatch.setattr(connections, "SEARCHES", [toy, *connections.SEARCHES])
    events = ak.Array({"a": [[0.0, 1.0, 3.0, 7.0], [], [5.0, 4.0]]})

    batch = to_graphs(events, {"pos": ["a"]}, edges={"k": 2})
    assert len(solved) == 1
    assert batch.edge_index.tolist() == [[1, 2, 0, 2, 1, 0, 2, 1, 5, 4], [0, 0, 1, 1, 2, 2, 3, 3, 4, 5]]
    assert [graph.num_edges for graph in batch.to_data_list()] == [8, 0, 2]

    # A problem that it does not take goes on to the next row.
    assert to_graphs(events, {"pos": ["a", "a"]}, edges={"k": 2}).edge_index.equal(batch.edge_index)
    assert len(solved) == 1


def test_flushing_denormals_does_not_disturb_ties():
    torch.set_flush_denormal(True)
    try:
        check(connections.find, np.ones((20, 2), np.float32), [0, 20], k=12)
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")
@pytest.mark.parametrize("features", ["", "+avx2"])
def test_processors_with_fewer_vector_instructions_find_the_same_edges(features):
    code = """
import numpy as np
from jaggraph._neighbors import connections
from tests.neighbors.reference import check, random_points
pos = random_points(np.random.default_rng(0), 700, 2, np.float32, "normal")
check(connections.find, pos, [0, 30, 700], radius=0.8)
"""
    processor = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | processor, cwd=Path(__file__).parents[2], check=True
    )
