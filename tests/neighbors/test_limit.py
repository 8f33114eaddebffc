"""More edges than can be held are refused before they are made."""

import subprocess
import sys
import tracemalloc

import awkward as ak
import numpy as np
import pytest
import torch

from jaggraph import Edges, knn_graph, radius_graph, to_graphs
from jaggraph._neighbors import connect, portable, problems
from jaggraph._neighbors.problems import plan

PLAIN = {"k": None, "loop": False, "undirected": False, "period": None, "attr": []}


def points(count):
    return torch.rand(count, 2, generator=torch.Generator().manual_seed(0))


def test_a_radius_that_spans_a_huge_event_is_refused_with_the_count_and_a_remedy():
    with pytest.raises(ValueError, match=r"about 3,599,940,000 edges \(53.6 GiB\).*smaller radius"):
        radius_graph(points(60_000), 10.0)


def test_a_huge_k_is_refused():
    with pytest.raises(ValueError, match="have 3,599,940,000 edges"):
        knn_graph(points(60_000), 10**9)


@pytest.mark.parametrize("edges", [{"radius": 10.0}, {}])
def test_the_loader_names_the_edges_that_are_too_many(edges):
    with pytest.raises(ValueError, match=r"edges.*3,599,940,000 edges"):
        to_graphs(ak.Array({"a": np.zeros((1, 60_000)).tolist()}), {"pos": ["a"]}, edges=Edges(**edges))


def test_other_devices_have_the_same_limit(monkeypatch):
    monkeypatch.setattr(problems, "MOST_EDGES", 89)
    with pytest.raises(ValueError, match="have 90 edges"):
        portable.find(plan(points(10), [0, 10], k=None, radius=9.0, loop=False, period=None))


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_edges_that_outgrow_a_memory_cap_are_refused_likewise():
    code = """
import resource, torch
from jaggraph import radius_graph
radius_graph(torch.rand(9, 2), 2.0)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, resource.getrlimit(resource.RLIMIT_AS)[1]))
radius_graph(torch.rand(15_000, 2), 2.0)
"""
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "224,985,000 edges (3.4 GiB), more than there is memory for" in error


@pytest.mark.parametrize("radius", [None, 10.0])
def test_with_a_cut_the_limit_and_the_memory_follow_the_edges_kept(radius, monkeypatch):
    monkeypatch.setattr(problems, "MOST_EDGES", 100_000)

    def search(keep):
        return connect(points(4000), np.array([0, 4000]), radius=radius, keep=keep, **PLAIN)

    with pytest.raises(ValueError, match="about 15,996,000 edges"):
        search(lambda block: block[0] >= 0)
    tracemalloc.start()
    try:
        assert search(lambda block: block[0] == 0).index.shape == (2, 3999)
        assert tracemalloc.get_traced_memory()[1] < 8e6  # The candidates would take 256 MB.
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("keep", [lambda block: True, lambda block: block[0], lambda block: block[0, 1:] > 0])
def test_a_cut_that_does_not_answer_for_each_edge_is_refused(keep):
    with pytest.raises(ValueError, match="true or false for each of 12 edges"):
        connect(points(4), np.array([0, 4]), radius=None, keep=keep, **PLAIN)
