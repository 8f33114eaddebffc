"""Exact neighbour graphs within the events of a batch, on any device."""

from jaggraph._neighbors.attributes import edge_attributes
from jaggraph._neighbors.connections import Connections, connect, connect_periodic
from jaggraph._neighbors.cuts import Keep
from jaggraph._neighbors.graphs import knn_graph, periodic_graph, radius_graph
from jaggraph._neighbors.lattice import BadEvent
from jaggraph._neighbors.limit import MOST_EDGES
from jaggraph._neighbors.transfer import upload
from jaggraph._neighbors.undirected import symmetrize

__all__ = [
    "MOST_EDGES",
    "BadEvent",
    "Connections",
    "Keep",
    "connect",
    "connect_periodic",
    "edge_attributes",
    "knn_graph",
    "periodic_graph",
    "radius_graph",
    "symmetrize",
    "upload",
]
