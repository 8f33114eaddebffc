"""Exact neighbour graphs within the events of a batch, on any device."""

from jaggraph._neighbors.attributes import edge_attributes
from jaggraph._neighbors.connections import Connections, connect
from jaggraph._neighbors.graphs import knn_graph, periodic_graph, radius_graph
from jaggraph._neighbors.undirected import symmetrize

__all__ = [
    "Connections",
    "connect",
    "edge_attributes",
    "knn_graph",
    "periodic_graph",
    "radius_graph",
    "symmetrize",
]
