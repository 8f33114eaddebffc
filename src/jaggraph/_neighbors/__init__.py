"""Exact neighbour graphs within the events of a batch, on any device.

The rest of jaggraph imports from this module only.

An edge runs from a *neighbour* (row 0 of the index) to a *centre* (row 1). A centre's *candidates* are the
nodes of its event among which its neighbours are chosen. `ptr` holds offsets: event `i` has the nodes, or the
edges, from `ptr[i]` to `ptr[i + 1]`. In shapes, B counts events, N centres, M candidates, D coordinates and
E edges.

Read `connections` first: it states a problem (`problems`) and gives it to one of the searches in its table.

    nearest    the nearest k on the CPU           with `tree`, `sorting` and `vectors`
    uncapped   a radius or all pairs on the CPU   with `grid`, `scan`, `sorting` and `vectors`
    cuda       NVIDIA's GPUs                      with `triton_kernel`
    portable   any other device

All of them measure as `metric` says. `undirected` and `attributes` then work on the edges. Crystals have a
search of their own in `periodic`, with `lattice` and `images`. `graphs` has the public functions, and
`exportable` their form for ONNX.
"""

from jaggraph._neighbors.attributes import edge_attributes
from jaggraph._neighbors.connections import Connections, connect, connect_periodic
from jaggraph._neighbors.graphs import knn_graph, periodic_graph, radius_graph
from jaggraph._neighbors.lattice import BadEvent
from jaggraph._neighbors.portable import upload
from jaggraph._neighbors.problems import MOST_EDGES, Keep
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
