"""The public searches: stand-ins for PyG's `knn_graph` and `radius_graph`, and `periodic_graph`."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jaggraph._neighbors import periodic
from jaggraph._neighbors.attributes import as_matrix, needs_float64
from jaggraph._neighbors.backends import find
from jaggraph._neighbors.exportable import standard_graph
from jaggraph._neighbors.metric import Integers, Period, period_list
from jaggraph._neighbors.search import MOST_NODES, plan

Offsets = Tensor | Integers | Sequence[int] | None


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    *,
    ptr: Offsets = None,
    period: Period = None,
) -> Tensor:
    """Join every node to its `k` nearest in the same event, exactly.

    Args:
        x: Positions, `[N, D]` or `[N]`. Float64 and integers are compared in float64, the rest in
            float32. A distance that is NaN or infinite sorts last.
        k: Neighbours per node. An event of `n` nodes has `min(k, n - 1)`, or `min(k, n)` with `loop`.
        batch: Each node's event, `[N]`, sorted. Without it and `ptr`, all nodes are one event.
        loop: Whether a node is its own first neighbour.
        ptr: The events' offsets, `[B + 1]`, used in place of `batch`. If they are on the host, a search
            on CUDA does not synchronise.
        period: For each column `None`, a number or `"2*pi"`. Positions may lie outside one period.

    Returns:
        `edge_index`, int64 `[2, E]` on the device of `x`. Row 0 is the neighbour and row 1 the centre.
        Edges are grouped by centre, nearest first, with ties going to the lower index.

    It may be called in a model that is compiled, traced or exported, also to ONNX.
    """
    return _graph(x, _count("k", k), None, batch, loop, ptr, period)


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int | None = None,
    *,
    ptr: Offsets = None,
    period: Period = None,
) -> Tensor:
    """Join every node to those of the same event at a distance of at most `r`.

    Unlike PyG's, it keeps them all by default, and `max_num_neighbors` (which counts the loop) keeps the
    nearest. The other arguments and the result are as for `knn_graph`. On CUDA it synchronises once.
    """
    k = None if max_num_neighbors is None else _count("max_num_neighbors", max_num_neighbors)
    return _graph(x, k, _radius(r), batch, loop, ptr, period)


def periodic_graph(
    pos: Tensor,
    r: float,
    cell: Tensor,
    batch: Tensor | None = None,
    *,
    ptr: Offsets = None,
    pbc: Tensor | Sequence[bool] | bool = True,
    max_num_neighbors: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Join every atom to all images at a distance of at most `r`, its own images too.

    Args:
        pos: `[N, 3]`, inside the cell or not. Distances are computed from them in float64.
        r: The radius, which may be larger than the cell.
        cell: `[B, 3, 3]`, or `[3, 3]` for all events. The rows are the lattice vectors.
        batch, ptr: As for `knn_graph`.
        pbc: Which axes are periodic: `[B, 3]`, `[3]` or one boolean. An open axis may have a zero vector.
        max_num_neighbors: Keep so many of the nearest.

    Returns:
        `edge_index`, and `edge_shift`, `[E, 3]` in the type of `pos`, such that an edge's vector is
        `pos[edge_index[0]] - pos[edge_index[1]] + edge_shift @ cell`. Edges are grouped by centre. With
        `max_num_neighbors` they come nearest first, and ties go to the lower neighbour, then the lower shift.

    It searches on the CPU, and puts the results on the device of `pos`. A compiled model may call it.
    """
    k = None if max_num_neighbors is None else _count("max_num_neighbors", max_num_neighbors)
    _positions(pos)
    cell = cell.detach() if isinstance(cell, Tensor) else torch.from_numpy(np.array(cell, np.float64))
    pbc = pbc if isinstance(pbc, Tensor) else torch.as_tensor(pbc, device="cpu")
    arguments = pos.detach(), _radius(r), cell, _as_tensor(batch), _as_tensor(ptr), pbc, k
    index, shifts = (_periodic_operator if _recording(pos) else _periodic_search)(*arguments)
    return index, shifts


def _periodic_search(
    pos: Tensor, r: float, cell: Tensor, batch: Tensor | None, ptr: Tensor | None, pbc: Tensor, k: int | None
) -> tuple[Tensor, Tensor]:
    _refuse_capture(pos)
    offsets = _offsets(len(pos), batch, ptr)
    if batch is not None and ptr is None:
        # An event with no atoms has a cell too.
        events = _integers("batch", batch)
        if events.min(initial=0) < 0:
            raise ValueError("batch must not be negative")
        count = max(
            int(events.max(initial=0)) + 1, len(cell) * (cell.ndim == 3), len(pbc) if pbc.ndim == 2 else 0
        )
        offsets = events.searchsorted(np.arange(count + 1))
    size = max(len(offsets) - 1, 0)
    cell = cell.expand(size, 3, 3) if cell.shape == (3, 3) else cell
    pbc = pbc.expand(size, 3) if pbc.shape in ((), (3,)) else pbc
    edges = periodic.find(periodic.Crystals.of(pos, offsets, cell, pbc), r, pos.dtype, k)
    return torch.from_numpy(edges.index).to(pos.device), torch.from_numpy(edges.shifts).to(pos)


_periodic_operator = torch.library.custom_op(
    "jaggraph::periodic_graph",
    _periodic_search,
    mutates_args=(),
    schema="(Tensor pos, float r, Tensor cell, Tensor? batch, Tensor? ptr, Tensor pbc, SymInt? k) "
    "-> (Tensor, Tensor)",
    tags=(torch.Tag.cudagraph_unsafe,),
)


@_periodic_operator.register_fake
def _shapes_of_results(pos: Tensor, *arguments: Any, **named: Any) -> tuple[Tensor, Tensor]:
    edges = torch.library.get_ctx().new_dynamic_size()
    return pos.new_empty((2, edges), dtype=torch.int64), pos.new_empty((edges, 3))


def _radius(r: Any) -> float:
    radius = _scalar(r)
    if isinstance(radius, bool) or not isinstance(radius, Real) or not float(radius) >= 0:
        raise ValueError(f"r must be a number that is not negative, got {r!r}")
    return float(radius)


def _graph(
    x: Tensor, k: int | None, r: float | None, batch: Tensor | None, loop: bool, ptr: Offsets, period: Period
) -> Tensor:
    pos = _positions(x)
    if not _recording(pos):
        return _search(pos, k, r, batch, loop, ptr, period)
    batch, ptr = (_as_tensor(values) for values in (batch, ptr))
    turns = None if period is None else period_list(period, int(pos.shape[1]))
    search = standard_graph if torch.onnx.is_in_onnx_export() else _operator
    return search(pos, k, r, batch, bool(loop), ptr, turns)


def _recording(pos: Tensor) -> bool:
    """Whether torch may be recording. It cannot see into NumPy, and would keep the example's edges."""
    return (
        torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.overrides.has_torch_function((pos,))  # type: ignore[attr-defined, no-untyped-call]
    )


def _search(
    pos: Tensor,
    k: int | None,
    r: float | None,
    batch: Tensor | None,
    loop: bool,
    ptr: Offsets,
    period: Period,
) -> Tensor:
    _refuse_capture(pos)
    return find(plan(pos, _offsets(len(pos), batch, ptr), k=k, radius=r, loop=loop, period=period))[0]


def _is_capturing() -> bool:
    try:
        return torch.cuda.is_current_stream_capturing()
    except RuntimeError:  # in a build of torch without CUDA
        return False


def _refuse_capture(pos: Tensor) -> None:
    if pos.is_cuda and _is_capturing():
        raise RuntimeError(
            "a search for neighbours cannot be captured in a CUDA graph: it plans its work on the host, so "
            "every replay would use the first batch's offsets. Let the data module build the edges, or use "
            'torch.compile(mode="reduce-overhead"), which leaves the search out of the graph.'
        )


# The search as one step of a recorded graph. Saved programs refer to it by this name and schema. It works
# on the host too, which a CUDA graph would not replay.
_operator = torch.library.custom_op(
    "jaggraph::neighbor_graph",
    _search,
    mutates_args=(),
    schema="(Tensor pos, SymInt? k, float? r, Tensor? batch, bool loop, Tensor? ptr, "
    "float[]? period) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,),
)


@_operator.register_fake
def _shape_of_result(pos: Tensor, *arguments: Any, **named: Any) -> Tensor:
    return pos.new_empty((2, torch.library.get_ctx().new_dynamic_size()), dtype=torch.int64)


def _as_tensor(values: Offsets) -> Tensor | None:
    return values if values is None or isinstance(values, Tensor) else torch.as_tensor(values, device="cpu")


def _scalar(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor | np.ndarray) and value.ndim == 0 else value


def _count(name: str, value: Any) -> int:
    count = _scalar(value)
    if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")
    return min(int(count), MOST_NODES)


def _positions(x: Any) -> Tensor:
    if not isinstance(x, Tensor) or x.is_complex():
        raise ValueError(f"x must be a tensor of real numbers, got {getattr(x, 'dtype', '')} {type(x)}")
    return as_matrix(x.detach()).to(torch.float64 if needs_float64(x) else torch.float32)


def _offsets(nodes: int, batch: Tensor | None, ptr: Offsets) -> Integers:
    """Offsets from `ptr`, or else from `batch`, whose empty events are left out as they have no edges."""
    if batch is not None and np.shape(batch) != (nodes,):
        raise ValueError(f"batch must have the shape [{nodes}], like x, got {list(np.shape(batch))}")
    if ptr is not None:
        return _integers("ptr", ptr)
    if batch is None:
        return np.array([0, nodes])
    events = _integers("batch", batch)
    starts = np.flatnonzero(events[1:] != events[:-1]) + 1
    if len(falls := starts[events[starts] < events[starts - 1]]):
        node = falls[0]
        raise ValueError(
            f"batch must be sorted, but {events[node]} follows {events[node - 1]} at node {node}"
        )
    return np.concatenate([[0], starts, [nodes]])


def _integers(name: str, values: Any) -> Integers:
    array = values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise ValueError(f"{name} must hold integers, got {array.dtype}")
    return array.astype(np.int64, copy=False)
