from functools import partial

import numpy as np
import pytest
import torch

from jaggraph._neighbors import attributes, connect, edge_attributes, problems, symmetrize, undirected
from jaggraph._neighbors.metric import periods
from tests.neighbors.reference import both_ways, brute_force, fold, random_problem, squared_distances

DIRECTED = {"k": 1, "radius": None, "loop": False, "undirected": False, "period": None, "attr": []}


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("seed", range(48))
def test_edges_and_their_attributes_match_brute_force(seed):
    problem = random_problem(seed, largest=25)
    pos, ptr, period = problem.pop("pos"), problem.pop("ptr"), problem["period"]
    source = problem.pop("source")
    both = source is None and seed % 5 < 3
    edges, edge_ptr = brute_force(pos, ptr, source=source, **problem)
    edges, edge_ptr = both_ways(edges, edge_ptr) if both else (edges, edge_ptr)

    centres, others = torch.from_numpy(pos), torch.from_numpy(source[0] if source else pos)
    attr = ["delta", "distance"]
    found = connect(
        centres, ptr, undirected=both, attr=attr, source=source and (others, source[1]), **problem
    )
    assert (found.index.T.tolist(), found.ptr.tolist()) == (edges, edge_ptr)
    assert (found.attr.dtype, found.attr.shape) == (torch.float32, (len(edges), pos.shape[1] + 1))

    a, b = fold(pos, period), fold(others.numpy(), period)
    squares = [squared_distances(a[centre], b[[neighbor]], period)[0] for neighbor, centre in edges]
    distances = np.sqrt(squares).astype(np.float32)
    np.testing.assert_array_equal(found.attr[:, -1].nan_to_num(np.inf, np.inf), distances)
    plain = attributes.with_torch(found.index, centres, others, attr, periods(period, centres))
    torch.testing.assert_close(plain, found.attr, rtol=2e-7, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("seed", range(60))
def test_a_cut_sees_every_edge_centre_by_centre_and_gives_the_filtered_result(seed, monkeypatch):
    monkeypatch.setattr(problems, "CUT_BLOCK", 50)
    problem = random_problem(seed, largest=40)
    source = problem["source"] and (torch.from_numpy(problem["source"][0]), problem["source"][1])
    problem |= {"pos": torch.from_numpy(problem["pos"]), "source": source, "attr": ["delta"]}
    problem |= {"undirected": source is None and seed % 5 < 3, "k": problem["k"] if seed % 7 < 3 else None}
    seen = [np.empty((2, 0), np.int64)]

    def keep(block):
        seen.append(block.copy())
        return (block[0] + 2 * block[1]) % 3 < seed % 4

    whole, found = connect(**problem), connect(**problem, keep=keep)
    assert all(0 < block.shape[1] <= 50 + 40 for block in seen[1:])
    assert sorted(np.hstack(seen).T.tolist()) == sorted(whole.index.T.tolist())
    np.testing.assert_array_equal(np.hstack(seen)[1], whole.index[1])
    stays = keep(whole.index.numpy())
    assert found.index.is_contiguous()
    np.testing.assert_array_equal(found.index, whole.index[:, stays])
    np.testing.assert_array_equal(found.attr, whole.attr[stays])
    assert found.ptr.tolist() == [stays[:stop].sum() for stop in whole.ptr]


def test_float64_positions_keep_their_digits_in_the_search_and_the_attributes():
    pos = 2459000 + torch.tensor([0, 0.01, 0.05, 0.06, 0.11, 0.12], dtype=torch.float64)
    found = connect(pos, np.array([0, 6]), **DIRECTED | {"attr": ["delta"]})
    assert found.index[0].tolist() == [1, 0, 3, 2, 5, 4]
    torch.testing.assert_close(found.attr[:, 0], torch.tensor([0.01, -0.01] * 3), atol=1e-8, rtol=0)


def test_delta_is_neighbour_minus_centre_wrapped_and_columns_follow_the_list():
    pos, index = torch.tensor([[0.0, 1.0], [4.0, 28.0]]), torch.tensor([[1, 0], [0, 1]])
    assert edge_attributes(index, pos, None, ["distance", "delta"], [None, 10]).tolist() == [
        [5, 4, -3],
        [5, -4, 3],
    ]
    assert edge_attributes(index, pos, pos, ["delta", "distance"], [None, 10]).tolist() == [
        [4, -3, 5],
        [-4, 3, 5],
    ]


def test_attributes_keep_the_gradient_of_their_positions():
    pos = torch.tensor([[0.0, 1.0], [4.0, 28.0]], requires_grad=True)
    edge_attributes(torch.tensor([[1], [0]]), pos, None, ["delta"], [None, 10]).sum().backward()
    assert pos.grad.tolist() == [[-1, -1], [1, 1]]


def test_no_attributes_are_none():
    assert connect(torch.zeros(2, 2), np.array([0, 2]), **DIRECTED).attr is None


@pytest.mark.parametrize("node", [-1, 2])
def test_a_stored_edge_outside_the_nodes_is_refused(node):
    with pytest.raises(ValueError, match="an edge lies outside"):
        edge_attributes(torch.tensor([[node], [0]]), torch.zeros(2, 2), None, ["distance"], None)


def test_a_source_must_fit_the_target_and_be_directed():
    pos, ptr = torch.zeros(2, 2), np.array([0, 2])
    with pytest.raises(ValueError, match="the source has 3 coordinates"):
        connect(pos, ptr, source=(torch.zeros(2, 3), ptr), **DIRECTED)
    with pytest.raises(ValueError, match="cannot be undirected"):
        connect(pos, ptr, source=(pos, ptr), **DIRECTED | {"undirected": True})


@pytest.mark.parametrize("unite", [partial(symmetrize, origins=True), undirected.with_torch])
@pytest.mark.parametrize("nodes_apart", [0, 6])
@pytest.mark.parametrize("seed", range(5))
def test_stored_edges_in_any_order_with_repeats_and_loops_become_undirected(unite, nodes_apart, seed):
    rng = np.random.default_rng(seed)
    counts = rng.permutation([0, 0, 1, 8, 40])
    index = rng.integers(0, 6, (2, counts.sum())) + nodes_apart * np.arange(5).repeat(counts)
    edge_ptr = np.cumsum([0, *counts])
    found, found_ptr, origins = unite(torch.from_numpy(index), edge_ptr)
    assert found.is_contiguous()
    assert (found.T.tolist(), found_ptr.tolist()) == both_ways(index.T.tolist(), edge_ptr)
    for event in range(5):
        own, new = (
            index.T[edge_ptr[event] : edge_ptr[event + 1]].tolist(),
            slice(*found_ptr[event : event + 2]),
        )
        firsts = [own.index(edge if edge in own else edge[::-1]) for edge in found.T[new].tolist()]
        assert (origins[new] - edge_ptr[event]).tolist() == firsts


def test_no_edges_stay_none_when_undirected():
    index, edge_ptr = symmetrize(torch.empty((2, 0), dtype=torch.int64), np.zeros(3, np.int64))
    assert (index.shape, edge_ptr.tolist()) == ((2, 0), [0, 0, 0])
