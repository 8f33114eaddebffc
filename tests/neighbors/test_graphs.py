import math
import subprocess
import sys

import numpy as np
import pytest
import torch

from jaggraph import knn_graph, radius_graph
from tests.neighbors.reference import brute_force

PTR = [0, 0, 9, 9, 10, 30, 30]
BATCH = torch.repeat_interleave(torch.tensor(PTR).diff())
X = torch.randn(30, 3, generator=torch.Generator().manual_seed(0))


def test_row_zero_is_the_neighbour_nearest_first_and_ties_go_to_the_lower_index():
    x = torch.tensor([0.0, 1.0, 2.0, 2.5])
    assert knn_graph(x, 2).tolist() == [[1, 2, 0, 2, 3, 1, 2, 1], [0, 0, 1, 1, 2, 2, 3, 3]]


def test_a_loop_comes_first_even_among_duplicates():
    assert knn_graph(torch.zeros(3, 2), 2, loop=True)[0].tolist() == [0, 1, 1, 0, 2, 0]


@pytest.mark.parametrize(
    "events",
    [
        {"batch": BATCH},
        {"batch": BATCH.int()},
        {"batch": BATCH * 10**15},
        {"ptr": PTR},
        {"ptr": torch.tensor(PTR, dtype=torch.int32)},
        {"ptr": np.array(PTR), "batch": BATCH},
    ],
)
def test_every_way_to_give_the_events_means_the_same(events):
    assert knn_graph(X, 4, **events).T.tolist() == brute_force(X.numpy(), PTR, k=4)[0]
    assert radius_graph(X, 1.5, **events).T.tolist() == brute_force(X.numpy(), PTR, radius=1.5)[0]


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.uint8, torch.int16, torch.int64])
def test_other_dtypes_are_widened(dtype):
    x = (X.abs() * 60).to(dtype)
    wide = x.float() if x.is_floating_point() else x.double()
    assert knn_graph(x, 4, ptr=PTR).T.tolist() == brute_force(wide.numpy(), PTR, k=4)[0]


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
def test_wide_dtypes_keep_their_digits(dtype):
    assert knn_graph(torch.tensor([0, 5, 1, 7], dtype=dtype) + 10**12, 1)[0].tolist() == [2, 3, 0, 1]


def test_positions_may_be_strided_and_require_grad_and_are_left_unchanged():
    x = X.T.contiguous().T.requires_grad_()
    assert knn_graph(x, 4, period=[1, None, 2]).equal(knn_graph(X, 4, period=[1, None, 2]))
    assert x.equal(X)


@pytest.mark.parametrize("events", [{}, {"ptr": [0]}, {"ptr": [0, 0]}, {"batch": BATCH[:0]}])
def test_no_nodes_give_no_edges(events):
    assert knn_graph(X[:0], 3, loop=True, **events).shape == (2, 0)
    assert radius_graph(X[:0], 3, loop=True, **events).shape == (2, 0)


@pytest.mark.parametrize("k", [29, 10**30, np.int64(40), torch.tensor(40)])
def test_a_large_k_gives_all_pairs(k):
    assert knn_graph(X, k).shape == (2, 30 * 29)


def test_a_period_joins_the_two_ends_from_any_turn():
    phi = torch.tensor([3.1, 2.5, -3.1 + 4 * math.tau, -2.0])
    assert knn_graph(phi, 1, period=["2*pi"])[0].tolist() == [2, 0, 0, 2]


def test_a_pair_at_exactly_the_radius_is_joined_and_one_a_step_beyond_is_not():
    for point in X:
        pair = torch.stack([torch.zeros(3), point])
        distance = np.sqrt(sum(point.numpy() ** 2))
        assert radius_graph(pair, distance).shape == (2, 2)
        assert radius_graph(pair, np.nextafter(distance, np.float32(0))).shape == (2, 0)


def test_a_radius_has_no_cap_by_default_and_a_cap_keeps_the_nearest():
    x = torch.arange(50.0)
    assert radius_graph(x, 100).shape == (2, 50 * 49)
    assert radius_graph(x, 100, loop=True, max_num_neighbors=3).equal(knn_graph(x, 3, loop=True))


def test_positions_that_are_not_finite_come_last():
    x = torch.tensor([math.nan, 0.0, math.inf, 5.0])
    assert knn_graph(x, 3)[0].view(4, 3).tolist() == [[1, 2, 3], [3, 0, 2], [0, 1, 3], [1, 0, 2]]
    assert radius_graph(x, 1e30).tolist() == [[3, 1], [1, 3]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *[({"k": k}, "k must be a positive integer") for k in (0, -1, 2.5, True, None)],
        ({"batch": BATCH.flip(0)}, "batch must be sorted, but 3 follows 4 at node 20"),
        ({"batch": BATCH[1:]}, r"batch must have the shape \[30\]"),
        ({"batch": BATCH.float()}, "batch must hold integers"),
        ({"ptr": [0, 29]}, "ptr must run from 0 to the 30 nodes"),
        ({"ptr": [1, 30]}, "ptr must run from 0"),
        ({"ptr": [0, 40, 30]}, "ptr must not decrease"),
        ({"ptr": []}, "ptr must have the shape"),
        ({"ptr": [0.0, 30.0]}, "ptr must hold integers"),
        ({"period": [1.0]}, "one entry for each of the 3 columns"),
        *[({"period": [None, None, turn]}, "a period is None") for turn in (0, -1, math.nan, "pi")],
        ({"x": X[None]}, "positions must have the shape"),
        ({"x": X[:, :0]}, "positions must have the shape"),
        ({"x": X.numpy()}, "x must be a tensor"),
        ({"x": X.cfloat()}, "real numbers"),
    ],
)
def test_bad_arguments_say_what_is_wrong(arguments, message):
    with pytest.raises(ValueError, match=message):
        knn_graph(**{"x": X, "k": 2} | arguments)


@pytest.mark.parametrize("arguments", [{"r": -1}, {"r": math.nan}, {"r": "1"}, {"max_num_neighbors": 0}])
def test_a_bad_radius_or_cap_is_refused(arguments):
    with pytest.raises(ValueError, match=f"{next(iter(arguments))} must be"):
        radius_graph(**{"x": X, "r": 1.0} | arguments)


def test_the_cpu_search_imports_neither_triton_nor_the_compiler():
    code = "import sys, torch, jaggraph; jaggraph.knn_graph(torch.rand(9), 2); "
    code += "exit('triton' in sys.modules or 'torch._dynamo' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
