"""The public searches: stand-ins for PyG's `knn_graph` and `radius_graph`, and `periodic_graph`."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jaggraph._hashing import Integers
from jaggraph._neighbors import periodic
from jaggraph._neighbors.connections import find
from jaggraph._neighbors.exportable import standard_graph
from jaggraph._neighbors.metric import Period, as_matrix, needs_float64, period_list
from jaggraph._neighbors.problems import MOST_NODES, plan

Offsets = Tensor | Integers | Sequence[int] | None


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    *,
    ptr: Offsets = None,
    period: Period = None,
) -> Tensor:
    """Joins every node to its `k` nearest neighbours in the same event. The search is exact.

    It takes the main arguments of PyG's `knn_graph`, but not `cosine`, `num_workers` or `batch_size`. It also
    works in a model that is compiled, traced or exported to ONNX.

    ```python
    import torch

    from jaggraph import knn_graph

    print(knn_graph(torch.tensor([[0.0], [1.0], [3.0]]), k=1).tolist())
    ```

    ```text
    [[1, 0, 1], [0, 1, 2]]
    ```

    Args:
        x: The nodes' positions, `[N, D]` or `[N]`. Float64 and integer positions are compared in float64, and
            all others in float32. A distance that is NaN or infinite counts as the largest.
        k: The number of neighbours of each node. In an event that has too few nodes, each gets all the
            others.
        batch: Each node's event, `[N]`, in ascending order. Without this or `ptr`, all nodes are one event.
        loop: Whether each node is its own first neighbour. It counts as one of the `k`.
        flow: As in PyG, `"target_to_source"` swaps the two rows of the result.
        ptr: The events' offsets, `[B + 1]`, to use in place of `batch`. If they are on the CPU, a search on a
            GPU does not have to wait for the device.
        period: For coordinates that wrap around: an item for each column of `x`, which is its period,
            `"2*pi"` or `None`. The positions need not lie within one period.

    Returns:
        `edge_index`, an int64 tensor `[2, E]` on the device of `x`. Row 0 has the neighbours, and row 1 the
        nodes that they were found for. The edges of each node are consecutive, with the nearest first. Of two
        neighbours at the same distance, the one with the lower index comes first.
    """
    return _in_flow(_graph(x, _checked_count("k", k), None, batch, loop, ptr, period), flow)


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int | None = None,
    flow: str = "source_to_target",
    *,
    ptr: Offsets = None,
    period: Period = None,
) -> Tensor:
    """Joins every node to all those in the same event that are at most `r` away.

    Unlike PyG's `radius_graph`, it keeps all of them by default. With `max_num_neighbors`, it keeps that many
    of the nearest, counting the node itself if `loop` is set. The other arguments and the result are as for
    `knn_graph`. On a GPU, it waits for the device once, to learn the number of edges.
    """
    k = _checked_max_num_neighbors(max_num_neighbors)
    return _in_flow(_graph(x, k, _checked_radius(r), batch, loop, ptr, period), flow)


def _in_flow(edge_index: Tensor, flow: str) -> Tensor:
    if flow not in ("source_to_target", "target_to_source"):
        raise ValueError(f'flow must be "source_to_target" or "target_to_source", not {flow!r}')
    return edge_index if flow == "source_to_target" else edge_index.flip(0)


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
    """Joins every atom of a crystal to all atoms within the distance `r`, in its own cell or in another.

    The copies of an atom in other cells are its images. An atom's own images are neighbours too. The search
    runs on the CPU, and its results are put on the device of `pos`. A compiled model may call it.

    Args:
        pos: The atoms' positions, `[N, 3]`, which need not lie inside the cell. Distances are computed in
            float64.
        r: The radius, which may be larger than the cell.
        cell: The cells, `[B, 3, 3]`, or one `[3, 3]` for all events. The rows are the lattice vectors.
        batch, ptr: Which atoms belong to which event, as for `knn_graph`.
        pbc: Which axes are periodic: `[B, 3]`, `[3]`, or one boolean for all. The lattice vector of an axis
            that is not periodic may be zero.
        max_num_neighbors: Keep only this many of each atom's nearest neighbours.

    Returns:
        `edge_index` and `edge_shift`. The latter is `[E, 3]`, in the type of `pos`, and says in which cell
        each neighbour lies. An edge's vector is
        `pos[edge_index[0]] - pos[edge_index[1]] + edge_shift @ cell`. The edges of each atom in
        `edge_index[1]` are consecutive. With `max_num_neighbors`, the nearest comes first, and a tie goes to
        the lower index, and then to the lower shift.
    """
    k = _checked_max_num_neighbors(max_num_neighbors)
    # Only the check is wanted: the shifts take the type of `pos` as it is.
    _checked_positions(pos)
    if not isinstance(cell, Tensor):
        cell = torch.from_numpy(np.array(cell, np.float64))
    if not isinstance(pbc, Tensor):
        pbc = torch.as_tensor(pbc, device="cpu")
    radius = _checked_radius(r)
    search = _periodic_operator if _is_recording(pos) else _periodic_search
    index, shifts = search(pos.detach(), radius, cell.detach(), _as_tensor(batch), _as_tensor(ptr), pbc, k)
    return index, shifts


# Running a search


def _graph(
    x: Tensor, k: int | None, r: float | None, batch: Tensor | None, loop: bool, ptr: Offsets, period: Period
) -> Tensor:
    """The edges of `knn_graph` or `radius_graph`, in a way that torch can record if it is recording."""
    pos = _checked_positions(x)
    if not _is_recording(pos):
        return _search(pos, k, r, batch, loop, ptr, period)

    # An operator takes only tensors and plain numbers.
    batch = _as_tensor(batch)
    ptr = _as_tensor(ptr)
    column_periods = None if period is None else period_list(period, int(pos.shape[1]))
    search = standard_graph if torch.onnx.is_in_onnx_export() else _operator
    return search(pos, k, r, batch, bool(loop), ptr, column_periods)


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
    offsets = _event_offsets(len(pos), batch, ptr)
    problem = plan(pos, offsets, k=k, radius=r, loop=loop, period=period)
    index, _ = find(problem)
    return index


def _periodic_search(
    pos: Tensor, r: float, cell: Tensor, batch: Tensor | None, ptr: Tensor | None, pbc: Tensor, k: int | None
) -> tuple[Tensor, Tensor]:
    _refuse_capture(pos)
    offsets = _event_offsets(len(pos), batch, ptr)
    if batch is not None and ptr is None:
        # An event with no atoms has a cell too.
        offsets = _offsets_with_empty_events(batch, cell, pbc)

    event_count = max(len(offsets) - 1, 0)
    if cell.shape == (3, 3):
        cell = cell.expand(event_count, 3, 3)
    if pbc.shape in ((), (3,)):
        pbc = pbc.expand(event_count, 3)
    crystals = periodic.Crystals.of(pos, offsets, cell, pbc)
    edges = periodic.find(crystals, r, pos.dtype, k)
    return torch.from_numpy(edges.index).to(pos.device), torch.from_numpy(edges.shifts).to(pos)


# Being recorded by torch.compile, torch.export or a trace


def _is_recording(pos: Tensor) -> bool:
    """Whether torch may be recording. It cannot see into NumPy, and would keep the example's edges."""
    if torch.compiler.is_compiling():
        return True
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return True
    return torch.overrides.has_torch_function((pos,))


def _is_capturing() -> bool:
    """Whether a CUDA graph is being captured."""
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


# Each search as one step of a recorded graph. Saved programs refer to them by these names and schemas. They
# work on the host too, which a CUDA graph would not replay.
_operator = torch.library.custom_op(
    "jaggraph::neighbor_graph",
    _search,
    mutates_args=(),
    schema="(Tensor pos, SymInt? k, float? r, Tensor? batch, bool loop, Tensor? ptr, "
    "float[]? period) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,),
)
_periodic_operator = torch.library.custom_op(
    "jaggraph::periodic_graph",
    _periodic_search,
    mutates_args=(),
    schema="(Tensor pos, float r, Tensor cell, Tensor? batch, Tensor? ptr, Tensor pbc, SymInt? k) "
    "-> (Tensor, Tensor)",
    tags=(torch.Tag.cudagraph_unsafe,),
)


@_operator.register_fake
def _shape_of_result(pos: Tensor, *arguments: Any, **named: Any) -> Tensor:
    edge_count = torch.library.get_ctx().new_dynamic_size()
    return pos.new_empty((2, edge_count), dtype=torch.int64)


@_periodic_operator.register_fake
def _shapes_of_periodic_results(pos: Tensor, *arguments: Any, **named: Any) -> tuple[Tensor, Tensor]:
    edge_count = torch.library.get_ctx().new_dynamic_size()
    return pos.new_empty((2, edge_count), dtype=torch.int64), pos.new_empty((edge_count, 3))


# Reading the user's arguments


def _as_tensor(values: Offsets) -> Tensor | None:
    if values is None or isinstance(values, Tensor):
        return values
    return torch.as_tensor(values, device="cpu")


def _as_scalar(value: Any) -> Any:
    """The number in a tensor or array with no axes. Any other value is returned as it is."""
    if isinstance(value, Tensor | np.ndarray) and value.ndim == 0:
        return value.item()
    return value


def _checked_count(name: str, value: Any) -> int:
    """A number of neighbours, lowered to the most that a search can give."""
    count = _as_scalar(value)
    if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")
    return min(int(count), MOST_NODES)


def _checked_max_num_neighbors(value: Any) -> int | None:
    return None if value is None else _checked_count("max_num_neighbors", value)


def _checked_radius(r: Any) -> float:
    radius = _as_scalar(r)
    if isinstance(radius, bool) or not isinstance(radius, Real) or not float(radius) >= 0:
        raise ValueError(f"r must be a number that is not negative, got {r!r}")
    return float(radius)


def _checked_positions(x: Any) -> Tensor:
    """`x` as a detached `[N, D]`, in the precision in which it is compared."""
    if not isinstance(x, Tensor) or x.is_complex():
        given = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(f"x must be a tensor of real numbers, such as batch.pos, got {given}")
    dtype = torch.float64 if needs_float64(x) else torch.float32
    return as_matrix(x.detach()).to(dtype)


def _checked_integers(name: str, values: Any) -> Integers:
    array = values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
    if array.size > 0 and array.dtype.kind not in "iu":
        raise ValueError(f"{name} must hold integers, got {array.dtype}")
    return array.astype(np.int64, copy=False)


def _event_offsets(node_count: int, batch: Tensor | None, ptr: Offsets) -> Integers:
    """Offsets from `ptr`, or else from `batch`, whose empty events are left out as they have no edges."""
    if batch is not None and hasattr(batch, "num_graphs"):
        raise ValueError("batch must be the tensor of each node's event, not a PyG batch. Pass batch.batch.")
    if batch is not None and np.shape(batch) != (node_count,):
        raise ValueError(f"batch must have the shape [{node_count}], like x, got {list(np.shape(batch))}")
    if ptr is not None:
        return _checked_integers("ptr", ptr)
    if batch is None:
        return np.array([0, node_count])

    events = _checked_integers("batch", batch)
    starts = np.flatnonzero(events[1:] != events[:-1]) + 1
    out_of_order = starts[events[starts] < events[starts - 1]]
    if len(out_of_order) > 0:
        node = out_of_order[0]
        raise ValueError(
            f"batch must be sorted, but {events[node]} follows {events[node - 1]} at node {node}"
        )
    return np.concatenate([[0], starts, [node_count]])


def _offsets_with_empty_events(batch: Tensor, cell: Tensor, pbc: Tensor) -> Integers:
    """Offsets from a sorted `batch`, for every event that it numbers or that has a row in `cell` or `pbc`."""
    events = _checked_integers("batch", batch)
    if events.min(initial=0) < 0:
        raise ValueError("batch must not be negative")
    event_count = int(events.max(initial=0)) + 1
    if cell.ndim == 3:
        event_count = max(event_count, len(cell))
    if pbc.ndim == 2:
        event_count = max(event_count, len(pbc))
    return events.searchsorted(np.arange(event_count + 1))
